//! What a periodic job and a leader have in common: a lock that they take again and again, and work
//! whose failure must not end them.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::time::sleep;

use crate::backoff::Backoff;
use crate::engine::{Engine, LockRequest, MAX_ASK_PAUSE};
use crate::error::Error;
use crate::scope::{self, Asker, Guard, Owner};

/// What the work of [`Every`](crate::Every) or [`Leader`](crate::Leader) may return: `()`, or a `Result`
/// whose error can be logged.
pub trait JobOutcome {
    /// The text to log, if the work failed.
    fn failure(self) -> Option<String>;
}

impl JobOutcome for () {
    fn failure(self) -> Option<String> {
        None
    }
}

/// Names the type `!`, which stable Rust allows only as a function's result.
pub trait Returns {
    type Output;
}

impl<T> Returns for fn() -> T {
    type Output = T;
}

/// This type is `!`, which is what an endless loop returns.
impl JobOutcome for <fn() -> ! as Returns>::Output {
    fn failure(self) -> Option<String> {
        self
    }
}

impl<E: Display> JobOutcome for Result<(), E> {
    fn failure(self) -> Option<String> {
        self.err().map(|error| format!("{error:#}"))
    }
}

/// Calls `work`, and returns why it failed, if it did. A panic is a failure like any other, or else
/// one bad input would end the job on each replica in turn.
///
/// The job's closure is cloned for each call. If it were called by reference, the compiler could not
/// prove the job `Send` whenever the closure borrows.
pub(super) async fn attempt<T, R: JobOutcome>(
    work: impl AsyncFnOnce(T) -> R,
    argument: T,
) -> Option<String> {
    match AssertUnwindSafe(async { work(argument).await })
        .catch_unwind()
        .await
    {
        Ok(outcome) => outcome.failure(),
        Err(_) => Some("it panicked".to_owned()),
    }
}

/// Waits for the job's lock, through any outage. It is never re-entered, wherever the job was started.
pub(super) async fn take(engine: &Arc<Engine>, request: &LockRequest) -> Result<Guard, Error> {
    let asker = Asker {
        owner: &Owner::of(engine.clone()),
        scope: None,
        names_owner: true,
    };
    let mut backoff = Backoff::default();
    loop {
        match unless_closing(engine, scope::take(request, asker))
            .await?
            .map_err(Error::from)
        {
            // A route may share the job's lock.
            Err(Error::TooManyWaiters) => sleep(backoff.next(MAX_ASK_PAUSE)).await,
            result => return result,
        }
    }
}

/// Drops `future` when the shutdown begins.
pub(super) async fn unless_closing<F: Future>(
    engine: &Engine,
    future: F,
) -> Result<F::Output, Error> {
    tokio::select! {
        biased;
        () = engine.closing() => Err(Error::ShuttingDown),
        output = future => Ok(output),
    }
}

/// The result of a job that `error` has ended. It is logged too, since a spawned job's result is seldom read.
pub(super) fn ended_by(error: Error) -> Result<(), Error> {
    match error {
        Error::ShuttingDown => Ok(()),
        error => {
            tracing::error!(%error, "a job cannot run");
            Err(error)
        }
    }
}
