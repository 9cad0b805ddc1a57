//! Waiting out an outage, for a caller that waits for other holders only briefly, or not at all.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::taking::Taking;
use crate::backoff::Backoff;
use crate::engine::{AcquireError, Deadline, MAX_ASK_PAUSE};
use crate::error::Error;
use crate::name::LockName;
use crate::scope::chain::Scope;
use crate::scope::guard::Guard;

/// A try that failed may have been granted all the same. Its release is retried in the background, and
/// a try that is sent within this time of the failure may find the name busy only because of it.
const OWN_RELEASE_TIME: Duration = Duration::from_secs(1);

impl Taking<'_> {
    /// Tries again while the store is unavailable, for the default wait or until the request's budget is
    /// spent. Each try waits for other holders only for what is left of the caller's own wait.
    pub(super) async fn take_despite_outage(&self, name: &LockName) -> Result<Guard, AcquireError> {
        let (engine, budget) = (self.engine(), self.asker.scope.and_then(Scope::budget));
        // A webhook's budget is minutes long, but it is refused at once if the outage is already older than
        // the default wait. One that came earlier spends its whole `wait` in the first try.
        let patience = budget.map_or(Duration::ZERO, |budget| {
            budget.left().min(engine.settings.wait)
        });
        let deadline = Deadline::after(patience, &engine.settings);
        let mut backoff = Backoff::default();
        let mut failed_at: Option<Instant> = None;
        loop {
            let sent = Instant::now();
            let result = self.take_one(name).await;
            let tries_again = match &result {
                Err(AcquireError::Refused(Error::Unavailable(_))) => {
                    engine.check_outage(name, &deadline)?;
                    failed_at = Some(Instant::now());
                    !engine.store.backend().has_stopped()
                }
                Err(AcquireError::Refused(Error::Busy)) => {
                    failed_at.is_some_and(|at| sent - at < OWN_RELEASE_TIME)
                }
                _ => false,
            };
            if !tries_again || !deadline.allows_another_try() {
                return result;
            }
            let _spending = self.spend_budget();
            Box::pin(sleep_until(deadline.cap(backoff.next(MAX_ASK_PAUSE)))).await;
        }
    }
}
