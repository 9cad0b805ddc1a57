use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum_lock::{Acquire, Error, Guard, Locks};
use integration::history::Hold;
use integration::proxy::Proxy;
use integration::replica::Replica;
use integration::server::Server;
use integration::{eventually, ms, unix_micros};
use tokio::task::JoinHandle;

/// Long enough to be renewed in time on a busy machine.
pub const LEASE: Duration = ms(1500);
/// How long a handler runs, in milliseconds, if a test on a busy machine must act meanwhile.
pub const WINDOW_MS: u64 = 3000;
/// For what must happen well within the default lease of 30 s.
pub const SOON: Duration = ms(10_000);

pub async fn connect(url: impl AsRef<str>) -> Locks {
    Locks::connect(url.as_ref()).await.unwrap()
}

pub async fn connect_short(url: impl AsRef<str>) -> Locks {
    Locks::builder()
        .lease(LEASE)
        .connect(url.as_ref())
        .await
        .unwrap()
}

pub async fn proxied() -> (Server, Proxy) {
    let server = Server::start("").await;
    let proxy = Proxy::start(server.port);
    (server, proxy)
}

pub async fn replicas(count: usize, url: &str, variables: &[(&str, u64)]) -> Vec<Replica> {
    let start = |_| Replica::start(env!("CARGO_BIN_EXE_replica"), url, variables);
    futures_util::future::join_all((0..count).map(start)).await
}

/// Starts a waiter, and returns once it is in the queue.
pub async fn queue(locks: &Locks, acquire: Acquire) -> JoinHandle<Result<Guard, Error>> {
    let mut future = acquire.into_future();
    let first = futures_util::poll!(&mut future);
    assert!(
        first.is_pending() && locks.status().waiting > 0,
        "{first:?}"
    );
    tokio::spawn(future)
}

pub async fn until_no_keys(server: &Server) {
    eventually("no key is left", async || server.lock_keys().is_empty()).await;
}

pub async fn until_idle(locks: &Locks) {
    eventually("nothing is held or awaited", async || {
        let status = locks.status();
        (status.held, status.waiting, status.names) == (0, 0, 0)
    })
    .await;
}

#[track_caller]
pub fn assert_busy(result: Result<Guard, Error>) {
    assert!(matches!(result, Err(Error::Busy)), "{result:?}");
}

#[track_caller]
pub fn assert_unavailable(result: Result<Guard, Error>) {
    assert!(matches!(result, Err(Error::Unavailable(_))), "{result:?}");
}

/// Why `locks` is not ready, or nothing if it is.
pub fn reason(locks: &Locks) -> String {
    match locks.status().ready {
        Ok(()) => String::new(),
        Err(Error::Unavailable(cause)) => cause.to_string(),
        Err(error) => error.to_string(),
    }
}

/// Collects holds from many tasks.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<Hold>>>);

impl Log {
    /// Records a hold that lasts for `work`, unless the lock was lost by its end.
    pub async fn hold(&self, guard: &Guard, shared: bool, work: impl Future) {
        let start = unix_micros();
        work.await;
        let hold = Hold {
            start,
            end: unix_micros(),
            fence: Some(guard.fence()),
            shared,
            paused: false,
        };
        if !guard.is_lost() {
            self.0.lock().unwrap().push(hold);
        }
    }

    pub fn holds(&self) -> Vec<Hold> {
        self.0.lock().unwrap().clone()
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

/// The promise for a return to service and for the status, with a second for a busy machine.
pub const FIVE_SECONDS: Duration = ms(6000);

/// Allowed on top of a promised bound, for a machine that is running other tests.
pub const SLACK_MICROS: u64 = 1_000_000;

/// After subscribing, a waiter tries once more. Nothing outside shows when it has, so this is
/// waited for; if it were too short, a test would prove less but not fail.
pub const SETTLE: Duration = ms(30);

pub async fn until_asleep(server: &Server, key: &str) {
    eventually("the waiter has subscribed", async || {
        server.listeners(key) > 0
    })
    .await;
    tokio::time::sleep(SETTLE).await;
}

pub async fn timed(future: impl Future) -> Duration {
    let start = std::time::Instant::now();
    future.await;
    start.elapsed()
}

/// `round` returns how long a waiter that had just gone to sleep took to get the lock. It would
/// not poll for 500 ms, so a round under 250 ms is a message's doing. Three rounds must be.
pub async fn assert_woken_by_message(mut round: impl AsyncFnMut() -> Duration) {
    let mut times = Vec::new();
    while times.iter().filter(|time| **time < ms(250)).count() < 3 {
        assert!(times.len() < 10, "the waiter was left to poll: {times:?}");
        times.push(round().await);
    }
}
