//! Real servers, processes and faults on loopback, for the tests, the campaign and the benchmarks.

pub mod browser;
pub mod deployment;
mod events;
pub mod history;
pub mod host;
pub mod java;
pub mod jobs;
pub mod links;
pub mod process;
pub mod proxy;
pub mod replica;
pub mod server;

use std::time::{Duration, Instant, SystemTime};

pub use deadpool_redis::redis;

/// Shorthand for durations.
pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The wall clock, which all the processes on this machine share.
pub fn unix_micros() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .expect("the clock is after 1970")
        .as_micros() as u64
}

/// Waits for a condition, and panics if it has not come true within 30 s.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(
            start.elapsed() < ms(30_000),
            "timed out waiting until {what}"
        );
        tokio::time::sleep(ms(5)).await;
    }
}

/// Awaits a future, and panics if it takes longer than `limit`.
pub async fn within<F: IntoFuture>(limit: Duration, what: &str, future: F) -> F::Output {
    tokio::time::timeout(limit, future)
        .await
        .unwrap_or_else(|_| panic!("{what} took over {limit:?}"))
}
