//! Loses money on unlocked routes, and none on the same routes under locks.
//!
//!     cargo run --example bank               # in memory
//!     REDIS_URL=redis://127.0.0.1 cargo run --example bank
//!     cargo run --example bank -- --serve    # stays up, on PORT or 3000

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{Request, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use axum_lock::{LockLayer, LockName, Lockable, Locked, Locks};
use futures_util::future::try_join_all;
use serde::Deserialize;
use tower::ServiceExt;

const OPENING_BALANCE: i64 = 1000;
const WITHDRAWAL: i64 = 10;

/// Two accounts in a stand-in for a database, where a read and a write are separate steps.
#[derive(Clone)]
struct Bank(Arc<[AtomicI64; 2]>);

impl Bank {
    fn open() -> Self {
        Self(Arc::new([OPENING_BALANCE; 2].map(AtomicI64::new)))
    }

    async fn add(&self, id: usize, amount: i64) -> Result<(), StatusCode> {
        let account = self.0.get(id).ok_or(StatusCode::NOT_FOUND)?;
        let balance = account
            .load(SeqCst)
            .checked_add(amount)
            .filter(|balance| *balance >= 0);
        tokio::time::sleep(Duration::from_millis(2)).await;
        account.store(balance.ok_or(StatusCode::PAYMENT_REQUIRED)?, SeqCst);
        Ok(())
    }

    async fn transfer(&self, transfer: &Transfer) -> Result<(), StatusCode> {
        self.0.get(transfer.to).ok_or(StatusCode::NOT_FOUND)?;
        self.add(transfer.from, -i64::from(transfer.amount)).await?;
        self.add(transfer.to, transfer.amount.into()).await
    }

    fn balances(&self) -> [i64; 2] {
        self.0.each_ref().map(|account| account.load(SeqCst))
    }
}

#[derive(Deserialize)]
struct Transfer {
    from: usize,
    to: usize,
    amount: u32,
}

impl Lockable for Transfer {
    fn lock_names(&self) -> impl IntoIterator<Item: Into<LockName>> {
        [("account", self.from), ("account", self.to)]
    }
}

async fn withdraw(State(bank): State<Bank>, Path(id): Path<usize>) -> Result<(), StatusCode> {
    bank.add(id, -WITHDRAWAL).await
}

async fn unlocked_transfer(
    State(bank): State<Bank>,
    transfer: Json<Transfer>,
) -> Result<(), StatusCode> {
    bank.transfer(&transfer).await
}

async fn locked_transfer(
    State(bank): State<Bank>,
    transfer: Locked<Json<Transfer>>,
) -> Result<(), StatusCode> {
    bank.transfer(&transfer).await
}

async fn balances(State(bank): State<Bank>) -> Json<[i64; 2]> {
    Json(bank.balances())
}

/// Sends 40 withdrawals and 40 transfers at once, and returns how much money the bank has lost.
async fn rush(app: &Router, side: &str, bank: &Bank) -> Result<i64, Box<dyn Error>> {
    let mut requests = Vec::new();
    for from in (0..40).map(|index| index % 2) {
        requests
            .push(Request::post(format!("/{side}/accounts/{from}/withdraw")).body(Body::empty())?);
        let transfer = format!(r#"{{"from": {from}, "to": {}, "amount": 5}}"#, 1 - from);
        requests.push(
            Request::post(format!("/{side}/transfers"))
                .header("content-type", "application/json")
                .body(transfer.into())?,
        );
    }
    let responses = try_join_all(
        requests
            .into_iter()
            .map(|request| app.clone().oneshot(request)),
    )
    .await?;
    let withdrawals = responses
        .iter()
        .step_by(2)
        .filter(|response| response.status().is_success());
    let (paid, owed) = (
        withdrawals.count() as i64 * WITHDRAWAL,
        bank.balances().iter().sum::<i64>(),
    );
    let lost = paid + owed - 2 * OPENING_BALANCE;
    println!(
        "{side:>8}: paid out {paid} of {}, and the accounts still show {owed}: lost {lost}",
        2 * OPENING_BALANCE
    );
    Ok(lost)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let locks = match std::env::var("REDIS_URL") {
        Ok(url) => Locks::connect(url).await?,
        Err(_) => {
            println!(
                "Using the in-memory store, which covers one process. Set REDIS_URL to lock across replicas."
            );
            Locks::in_memory()
        }
    };
    let (careless, careful) = (Bank::open(), Bank::open());
    let unlocked = Router::new()
        .route("/accounts", get(balances))
        .route("/accounts/{id}/withdraw", post(withdraw))
        .route("/transfers", post(unlocked_transfer))
        .with_state(careless.clone());
    let locked = Router::new()
        .route("/accounts", get(balances))
        .route(
            "/accounts/{id}/withdraw",
            post(withdraw).route_layer(LockLayer::new(&locks, "account:{id}")),
        )
        .route("/transfers", post(locked_transfer))
        .layer(LockLayer::scope(&locks))
        .with_state(careful.clone());
    let app = Router::new()
        .nest("/unlocked", unlocked)
        .nest("/locked", locked);

    rush(&app, "unlocked", &careless).await?;
    assert_eq!(rush(&app, "locked", &careful).await?, 0);

    if std::env::args().any(|argument| argument == "--serve") {
        let port = std::env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
        let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
        let base = format!("http://{}", listener.local_addr()?);
        println!("\nTry these, and again with /unlocked for /locked:");
        println!("  curl {base}/locked/accounts");
        println!(
            "  curl -s -X POST -Z --parallel-immediate '{base}/locked/accounts/0/withdraw?[1-20]'"
        );
        println!(
            r#"  curl -H 'content-type: application/json' -d '{{"from":0,"to":1,"amount":5}}' {base}/locked/transfers"#
        );
        axum::serve(listener, app)
            .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
            .await?;
    }
    locks.shutdown().await;
    Ok(())
}
