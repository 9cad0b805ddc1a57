//! Taking several names. They are taken in key order, so overlapping sets cannot deadlock.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use smallvec::SmallVec;
use tokio::time::sleep;

use super::taking::{Taking, Wait};
use crate::backoff::Backoff;
use crate::engine::{AcquireError, MAX_ASK_PAUSE, within};
use crate::error::Error;
use crate::scope::guard::Guard;

impl Taking<'_> {
    pub(super) async fn take_set(&self) -> Result<Guard, AcquireError> {
        let mut backoff = Backoff::default();
        loop {
            match self.try_set().await {
                // An endless wait starts over, so that it never sits on some of the names for ever.
                Err(AcquireError::Refused(Error::Busy | Error::Unavailable(_) | Error::Lost))
                    if matches!(self.wait, Wait::Endless)
                        && !self.asker.owner.is_holding()
                        && !self.engine().store.backend().has_stopped() =>
                {
                    sleep(backoff.next(MAX_ASK_PAUSE)).await;
                }
                Err(error) => return Err(error),
                Ok(mut guard) => {
                    guard.locks.swap(0, self.request.first);
                    return Ok(guard);
                }
            }
        }
    }

    /// Tries all the names in one round trip, keeps them up to the first that is refused, and
    /// waits for the rest one by one.
    async fn try_set(&self) -> Result<Guard, AcquireError> {
        let (names, deadline) = (&self.request.names, self.deadline());
        let mut guard = Guard::new(self.asker.owner, SmallVec::new());
        // Callers that will not wait go name by name. Otherwise each might get a part, and none all.
        if !deadline.tries_once {
            let once = self.with_wait(Duration::ZERO);
            let mut tries: FuturesOrdered<_> =
                names.iter().map(|name| once.take_one(name)).collect();
            while let Some(Some(Ok(one))) = within(deadline.answer_end, tries.next()).await {
                guard.absorb(one);
            }
        }
        let has_waited = guard.locks.len() < names.len();
        let mut rest = *self;
        for name in &names[guard.locks.len()..] {
            let taking = rest.bounded_if(!guard.locks.is_empty());
            // A named owner is holding by now, so its bounded wait is all that it needs.
            let watcher = if self.asker.names_owner { taking } else { self };
            guard.absorb(watcher.take_unless_deadlocked(name, taking).await?);
        }
        guard.unify_tokens(has_waited).await?;
        if guard.is_lost() {
            Err(Error::Lost.into())
        } else {
            Ok(guard)
        }
    }

    /// Gives an endless wait an end, once a part of the set is held.
    fn bounded_if(&mut self, holds_part: bool) -> &Self {
        if holds_part && matches!(self.wait, Wait::Endless) {
            let settings = &self.engine().settings;
            // A little longer than it takes to see that the task waits for itself.
            let wait = settings.wait.max(settings.store_timeout()) + Duration::from_millis(50);
            *self = self.with_wait(wait);
        }
        self
    }
}
