//! Who re-enters a lock, and who is another holder.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request};
use axum::middleware::{Next, from_fn};
use axum::routing::post;
use axum_lock::{Error, Guard, Kind, LockLayer, Locked, Locks, Owner, Pass};
use futures_util::future::join_all;
use futures_util::{join, stream};
use tokio::time::{Instant, sleep};

use crate::support::*;

/// A balance that loses an update unless its lock works.
#[derive(Clone)]
struct Account {
    locks: Locks,
    balance: Arc<AtomicU32>,
}

impl Account {
    fn new() -> Self {
        Self {
            locks: Locks::in_memory(),
            balance: Arc::default(),
        }
    }

    async fn add_one(&self, work: Duration) {
        let seen = self.balance.load(SeqCst);
        sleep(work).await;
        self.balance.store(seen + 1, SeqCst);
    }

    async fn credit(&self) -> i64 {
        let guard = self.locks.lock("res:7").await.unwrap();
        self.add_one(secs(4)).await;
        guard.fence()
    }

    /// Together they take longer than the wait. Returns how many different tokens they had.
    async fn five_credits(&self) -> String {
        let mut fences = join_all((0..5).map(|_| self.credit())).await;
        fences.dedup();
        fences.len().to_string()
    }

    fn balance(&self) -> u32 {
        self.balance.load(SeqCst)
    }
}

#[tokio::test(start_paused = true)]
async fn without_the_lock_the_branches_lose_updates() {
    let account = Account::new();
    join_all((0..5).map(|_| account.add_one(secs(4)))).await;
    assert_eq!(account.balance(), 1);
}

#[tokio::test(start_paused = true)]
async fn branches_enter_one_at_a_time_wherever_they_run() {
    let account = Account::new();
    let (locks, first, second) = (&account.locks, account.clone(), account.clone());
    let credits = post(async move || first.five_credits().await);
    let app = Router::new()
        .route("/scope", credits.clone())
        .route(
            "/layer",
            credits.route_layer(LockLayer::new(locks, "res:7")),
        )
        .route(
            "/extractor/{id}",
            post(async move |_: Locked<Path<Id>>| second.five_credits().await),
        )
        .layer(LockLayer::scope(locks));
    assert_eq!(app.ask("POST /scope").await.text(), "5");
    assert_eq!(app.ask("POST /layer").await.text(), "1");
    assert_eq!(app.ask("POST /extractor/7").await.text(), "1");
    assert_eq!(account.five_credits().await, "5");
    assert_eq!(
        locks
            .lock("res:7")
            .run(|_| account.five_credits())
            .await
            .unwrap(),
        "1"
    );
    assert_eq!(account.balance(), 25);
    until_status(locks, 0, 0).await;
}

#[tokio::test(start_paused = true)]
async fn branches_that_run_may_nest_further() {
    let account = Account::new();
    let branch = || account.locks.lock("res:7").run(|_| account.five_credits());
    let branches = account
        .locks
        .lock("res:7")
        .run(|_| join_all([branch(), branch()]));
    for tokens in branches.await.unwrap() {
        assert_eq!(tokens.unwrap(), "1");
    }
    assert_eq!(account.balance(), 10);
}

#[tokio::test(start_paused = true)]
async fn branches_that_only_read_overlap() {
    let (locks, start) = (Locks::in_memory(), Instant::now());
    let read = async || {
        let _guard = locks.lock("a").kind(Kind::Read).await.unwrap();
        sleep(secs(1)).await;
    };
    locks
        .lock("a")
        .run(|_| join_all([read(), read(), read()]))
        .await
        .unwrap();
    assert!(start.elapsed() < secs(2));
}

async fn nest_two_guards(locks: &Locks) -> Result<(), Error> {
    let (_outer, line) = (locks.lock("a").await?, line!());
    let start = Instant::now();
    let error = locks.lock("a").await.unwrap_err();
    assert!((secs(10)..secs(11)).contains(&start.elapsed()));
    let text = error.to_string();
    for expected in [
        format!("reentry.rs:{line}:"),
        format!("reentry.rs:{}:", line + 2),
        ".run(".to_owned(),
    ] {
        assert!(text.contains(&expected), "{text}");
    }
    assert!(matches!(locks.lock("a").no_wait().await, Err(Error::Busy)));
    Err(error)
}

#[tokio::test(start_paused = true)]
async fn a_guard_inside_a_guard_is_an_error_that_names_both() {
    let locks = Locks::in_memory();
    let (for_task, for_handler) = (locks.clone(), locks.clone());
    assert!(matches!(
        nest_two_guards(&locks).await,
        Err(Error::SelfBlocked { .. })
    ));
    assert!(
        tokio::spawn(async move { nest_two_guards(&for_task).await })
            .await
            .unwrap()
            .is_err()
    );
    assert!(
        locks
            .lock("a")
            .run(|_| nest_two_guards(&locks))
            .await
            .unwrap()
            .is_err()
    );

    let handler = post(async move || nest_two_guards(&for_handler).await);
    let reply = Router::new()
        .route("/", handler)
        .layer(LockLayer::scope(&locks))
        .ask("POST /")
        .await;
    reply.assert_problem(500, ".run(");
    assert!(!reply.text().contains("reentry.rs"));
}

#[tokio::test(start_paused = true)]
async fn run_stops_its_work_when_the_lock_is_lost() {
    let locks = Locks::in_memory();
    let result = locks
        .lock("a")
        .fixed_lease(secs(1))
        .run(|_| sleep(secs(5)))
        .await;
    assert!(matches!(result, Err(Error::Lost)));
    assert!(!locks.is_locked("a").await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn calls_with_one_pass_enter_one_at_a_time() {
    let account = Account::new();
    let inner = account.clone();
    let handler = post(async move |_: Guard| inner.add_one(secs(1)).await);
    let app = Router::new()
        .route("/", handler)
        .layer(LockLayer::new(&account.locks, "res:7").accept_passes());
    let guard = account.locks.lock("res:7").await.unwrap();
    let pass = guard.pass().await.unwrap();
    let call = |_| app.send(request("POST /", &[(Pass::HEADER, pass.as_str())], ()));
    assert!(
        join_all((0..3).map(call))
            .await
            .iter()
            .all(|reply| reply.status == 200)
    );
    assert_eq!(account.balance(), 3);
    until_status(&account.locks, 1, 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_stream_takes_locks_as_its_handler_does() {
    let locks = Locks::in_memory();
    let _held = locks.lock("a").await.unwrap();
    let inner = locks.clone();
    let handler = post(async move || {
        Body::from_stream(stream::once(async move {
            sleep(secs(1)).await;
            let refusal = inner.lock("a").await.unwrap_err();
            let guard = inner.lock("b").await?;
            assert_eq!(*guard.owner(), inner.owner());
            Ok::<_, Error>(format!("{refusal:?}"))
        }))
    });
    let app = Router::new()
        .route("/", handler)
        .layer(LockLayer::scope(&locks));
    assert_eq!(app.ask("POST /").await.text(), "Busy");
}

#[tokio::test(start_paused = true)]
async fn branches_that_wait_side_by_side_spend_the_wait_once() {
    let locks = Locks::in_memory();
    for (name, time) in [("a", 5), ("b", 5), ("c", 9)] {
        let guard = locks.lock(name).await.unwrap();
        tokio::spawn(async move {
            sleep(secs(time)).await;
            drop(guard);
        });
    }
    let inner = locks.clone();
    let handler = post(async move || {
        let impatient = async {
            let start = Instant::now();
            assert!(matches!(inner.lock("a").no_wait().await, Err(Error::Busy)));
            assert!(matches!(
                inner.owner().lock("a").no_wait().await,
                Err(Error::Busy)
            ));
            assert_eq!(start.elapsed(), Duration::ZERO);
        };
        let (a, b, ()) = join!(
            inner.lock("a").into_future(),
            inner.lock("b").into_future(),
            impatient
        );
        let _held = (a?, b?, inner.lock("c").await?);
        Ok::<_, Error>(())
    });
    let app = Router::new()
        .route("/", handler)
        .layer(LockLayer::scope(&locks));
    assert_eq!(app.ask("POST /").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_set_that_waits_for_its_own_task_is_an_error_too() {
    let locks = Locks::in_memory();
    let _held = locks.lock("b").await.unwrap();
    assert!(matches!(
        locks.lock_all(["a", "b"]).await,
        Err(Error::SelfBlocked { .. })
    ));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_reads_cannot_write_even_inside_one_that_writes() {
    let locks = Locks::in_memory();
    let read = || {
        locks
            .lock("a")
            .kind(Kind::Read)
            .run(|_| locks.lock("a").into_future())
    };
    let result = locks.lock("a").run(|_| read()).await;
    assert!(matches!(result, Ok(Ok(Err(Error::Upgrade)))));
}

#[tokio::test(start_paused = true)]
async fn neither_a_layer_nor_another_owner_hides_a_run() {
    let account = Account::new();
    let (locks, inner) = (account.locks.clone(), account.clone());
    let handler = post(async move || {
        let other = Owner::new(&inner.locks);
        other.lock("b").run(|_| inner.five_credits()).await
    });
    let middleware =
        from_fn(move |request: Request, next: Next| locks.lock("res:7").run(|_| next.run(request)));
    let app = Router::new()
        .route(
            "/",
            handler.route_layer(LockLayer::new(&account.locks, "c")),
        )
        .layer(middleware)
        .layer(LockLayer::scope(&account.locks));
    assert_eq!(app.ask("POST /").await.text(), "1");
    assert_eq!(account.balance(), 5);
}
