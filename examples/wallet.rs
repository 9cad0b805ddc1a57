//! A wallet service for several tenants: authentication, its own error type, idempotent payments,
//! and a fenced SQL transaction.
//!
//! ```sh
//! cargo run --example wallet
//! curl -i 127.0.0.1:3000/payments -H 'Authorization: Bearer acme-token' -H 'Idempotency-Key: 1' \
//!   --json '{"from": 1, "to": 2, "cents": 250}'
//! ```
//!
//! To run several replicas, give each its own `PORT`, and all the same `REDIS_URL` and `DATABASE` file.

use std::env;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use axum_lock::{
    DoNotRecord, Idempotency, IdempotencyLayer, LockName, Lockable, Locked, Locks, Rejection,
};
use rusqlite::{Connection, OptionalExtension, Transaction, TransactionBehavior, params};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS wallets (tenant TEXT, id INTEGER, cents INTEGER, fence INTEGER, PRIMARY KEY (tenant, id));
    CREATE TABLE IF NOT EXISTS payments (request TEXT PRIMARY KEY, balance INTEGER);
    INSERT OR IGNORE INTO wallets VALUES ('acme', 1, 1000, 0), ('acme', 2, 0, 0), ('globex', 1, 1000, 0), ('globex', 2, 0, 0);";

type Database = Arc<Mutex<Connection>>;

#[derive(Clone, Copy)]
struct Tenant(&'static str);

#[derive(Deserialize)]
struct Payment {
    from: u32,
    to: u32,
    cents: u32,
}

impl Lockable for Payment {
    fn lock_names_in(&self, request: &Parts) -> impl IntoIterator<Item: Into<LockName>> {
        let tenant = request.extensions.get::<Tenant>();
        let wallets = |tenant: &Tenant| [self.from, self.to].map(|id| ("wallet", tenant.0, id));
        tenant.into_iter().flat_map(wallets)
    }
}

enum AppError {
    Unauthorized,
    NoSuchWallet,
    NotEnoughMoney,
    /// A later holder of the lock has already written to one of the wallets.
    Stale,
    Database(rusqlite::Error),
    Refused(Rejection),
}

impl From<rusqlite::Error> for AppError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Database(error)
    }
}

impl IntoResponse for AppError {
    fn into_response(self) -> Response {
        let (status, code) = match self {
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::NoSuchWallet => (StatusCode::NOT_FOUND, "no_such_wallet"),
            Self::NotEnoughMoney => (StatusCode::PAYMENT_REQUIRED, "not_enough_money"),
            Self::Stale => (StatusCode::SERVICE_UNAVAILABLE, "try_again"),
            Self::Database(error) => {
                eprintln!("the database failed: {error}");
                (StatusCode::INTERNAL_SERVER_ERROR, "try_again")
            }
            Self::Refused(rejection) => (rejection.status(), rejection.code()),
        };
        // After these the transaction has been rolled back, so a retry should run.
        let retry = status.is_server_error().then_some(DoNotRecord);
        (status, retry, Json(json!({ "error": code }))).into_response()
    }
}

async fn authenticate(mut request: Request, next: Next) -> Result<Response, AppError> {
    let token = request.headers().get(header::AUTHORIZATION);
    let tenant = match token.map(|token| token.as_bytes()) {
        Some(b"Bearer acme-token") => Tenant("acme"),
        Some(b"Bearer globex-token") => Tenant("globex"),
        _ => return Err(AppError::Unauthorized),
    };
    request.extensions_mut().insert(tenant);
    Ok(next.run(request).await)
}

async fn pay(
    State(database): State<Database>,
    Extension(tenant): Extension<Tenant>,
    request: Idempotency,
    Locked(Json(payment), guard): Locked<Json<Payment>>,
) -> Result<Json<Value>, AppError> {
    let mut database = database.lock().await;
    let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;

    // If a replica crashed between its commit and its record in Redis, the payment is here already.
    let earlier = "SELECT balance FROM payments WHERE request = ?1";
    let earlier: Option<i64> = transaction
        .query_row(earlier, [request.id()], |row| row.get(0))
        .optional()?;
    if let Some(balance) = earlier {
        return Ok(Json(json!({ "balance": balance })));
    }

    let cents = i64::from(payment.cents);
    add(&transaction, tenant, payment.to, cents, guard.fence())?;
    let balance = add(&transaction, tenant, payment.from, -cents, guard.fence())?;
    if balance < 0 {
        return Err(AppError::NotEnoughMoney);
    }
    transaction.execute(
        "INSERT INTO payments VALUES (?1, ?2)",
        params![request.id(), balance],
    )?;
    transaction.commit()?;
    Ok(Json(json!({ "balance": balance })))
}

/// Changes a wallet's balance and returns it, unless the wallet has seen a greater token.
fn add(
    transaction: &Transaction<'_>,
    tenant: Tenant,
    id: u32,
    cents: i64,
    fence: i64,
) -> Result<i64, AppError> {
    let update = "UPDATE wallets SET cents = cents + ?3, fence = max(fence, ?4)
                  WHERE tenant = ?1 AND id = ?2 RETURNING cents, fence = ?4";
    let row = transaction.query_row(update, params![tenant.0, id, cents, fence], |row| {
        Ok((row.get(0)?, row.get(1)?))
    });
    match row.optional()? {
        Some((balance, true)) => Ok(balance),
        Some((_, false)) => Err(AppError::Stale),
        None => Err(AppError::NoSuchWallet),
    }
}

fn app(locks: &Locks, database: Connection) -> rusqlite::Result<Router> {
    database.execute_batch(SCHEMA)?;
    let idempotent =
        IdempotencyLayer::api(locks, |parts| Some(parts.extensions.get::<Tenant>()?.0))
            .on_rejection(AppError::Refused);
    Ok(Router::new()
        .route("/payments", post(pay).route_layer(idempotent))
        .layer(middleware::from_fn(authenticate))
        .with_state(Arc::new(Mutex::new(database))))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let locks = match env::var("REDIS_URL") {
        Ok(url) => Locks::connect(url).await?,
        Err(_) => Locks::in_memory(),
    };
    let database = Connection::open(env::var("DATABASE").unwrap_or(":memory:".to_owned()))?;
    let address = format!(
        "127.0.0.1:{}",
        env::var("PORT").unwrap_or("3000".to_owned())
    );
    let listener = tokio::net::TcpListener::bind(&address).await?;
    println!("serving on {address}");
    axum::serve(listener, app(&locks, database)?)
        .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
        .await?;
    locks.shutdown().await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, to_bytes};
    use tower::ServiceExt;

    use super::*;

    async fn send(app: &Router, tenant: &str, cents: u32) -> Value {
        let request = Request::post("/payments")
            .header("authorization", format!("Bearer {tenant}-token"))
            .header("idempotency-key", cents)
            .header("content-type", "application/json");
        let body = Body::from(json!({ "from": 1, "to": 2, "cents": cents }).to_string());
        let response = app
            .clone()
            .oneshot(request.body(body).unwrap())
            .await
            .unwrap();
        serde_json::from_slice(&to_bytes(response.into_body(), 1024).await.unwrap()).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn each_tenants_payment_is_made_once() {
        let locks = Locks::in_memory();
        let app = app(&locks, Connection::open_in_memory().unwrap()).unwrap();

        let held = locks.lock(("wallet", "acme", 2)).await.unwrap();
        assert_eq!(send(&app, "acme", 250).await["error"], "busy");
        assert_eq!(send(&app, "globex", 250).await["balance"], 750);
        drop(held);
        for _ in 0..2 {
            assert_eq!(send(&app, "acme", 250).await["balance"], 750);
        }
        assert_eq!(send(&app, "acme", 751).await["error"], "not_enough_money");
        assert_eq!(send(&app, "acme", 750).await["balance"], 0);
        assert_eq!(send(&app, "nobody", 1).await["error"], "unauthorized");
    }
}
