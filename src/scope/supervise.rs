//! Supervision: work that runs under a lock is stopped when the lock is lost.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use super::chain::Scope;
use super::guard::Guard;
use super::owner::Owner;
use crate::error::Error;

/// Polls `work` until it is done, or until `must_stop`, which is checked before each poll and
/// whenever `owner` loses a lease. `work` is pinned by the caller so that it is not copied.
pub(crate) async fn supervise<F: Future>(
    owner: &Owner,
    must_stop: impl Fn() -> bool,
    mut work: Pin<&mut F>,
) -> Result<F::Output, Error> {
    let mut stopped = pin!(owner.wait_for(&must_stop));
    poll_fn(|cx| {
        // A process that was paused wakes with both due, and the loss must come first.
        if must_stop() {
            return Poll::Ready(Err(Error::Lost));
        }
        match work.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => stopped.as_mut().poll(cx).map(|()| Err(Error::Lost)),
        }
    })
    .await
}

/// Runs `work` in a scope that holds `guard`'s locks. It is dropped if one of them is lost.
pub(crate) async fn inside<F: Future>(
    guard: &Guard,
    work: impl FnOnce() -> F,
) -> Result<F::Output, Error> {
    let scope = Scope::for_run(guard);
    let work = pin!(scope.around(async { work().await }));
    supervise(
        guard.owner(),
        || guard.is_lost() && !scope.is_tolerant(),
        work,
    )
    .await
}

/// Runs `work` [`inside`] `guard`'s locks, and then releases them.
pub(crate) async fn run<F: Future>(
    guard: Guard,
    work: impl FnOnce(Guard) -> F,
) -> Result<F::Output, Error> {
    // The work is dropped before the guard, here and if this future is dropped.
    let output = inside(&guard, || work(guard.clone())).await?;
    // A job's process may exit as soon as this returns, and must not leave its lock behind.
    let scope = Scope::current(guard.owner().engine());
    if scope.is_none_or(|scope| scope.budget().is_none()) {
        guard.release().await;
    }
    Ok(output)
}
