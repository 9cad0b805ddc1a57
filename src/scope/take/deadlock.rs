//! Ending an endless wait that is part of a deadlock within its own task or owner.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;

use futures_util::future::BoxFuture;
use tokio::time::sleep;

use super::taking::{Taking, Wait};
use crate::engine::{AcquireError, Purpose};
use crate::error::Error;
use crate::name::LockName;
use crate::scope::guard::Guard;

impl Taking<'_> {
    /// Takes one name on the terms of `taking`. If the wait of `self` is endless, this also watches for a
    /// deadlock, and gives up at one. The two differ only for the later names of a set.
    pub(super) async fn take_unless_deadlocked(
        &self,
        name: &LockName,
        taking: &Self,
    ) -> Result<Guard, AcquireError> {
        let mut taking = pin!(taking.take_one(name));
        let mut deadlock = None;
        let mut needs_watching = matches!(self.wait, Wait::Endless);
        poll_fn(|cx| {
            if let Poll::Ready(result) = taking.as_mut().poll(cx) {
                return Poll::Ready(result);
            }
            if std::mem::take(&mut needs_watching) {
                deadlock = self.detect_deadlock(name);
            }
            match &mut deadlock {
                Some(deadlock) => deadlock.as_mut().poll(cx).map(|error| Err(error.into())),
                None => Poll::Pending,
            }
        })
        .await
    }

    /// A future that completes at a deadlock, unless there can be none.
    fn detect_deadlock<'b>(&'b self, name: &'b LockName) -> Option<BoxFuture<'b, Error>> {
        if self.asker.names_owner {
            return Some(Box::pin(self.outwait_other_branch()));
        }
        // Another branch of this task may have a claim or one of several permits for any time.
        if self.request.purpose == Purpose::Claim || self.request.kind.permit_limit() > Some(1) {
            return None;
        }
        let engine = self.engine();
        // A guard further up the call stack was taken before this wait began.
        let holder = engine.held_by_this_task(name)?;
        Some(Box::pin(async move {
            sleep(engine.settings.wait).await;
            if engine.held_by_this_task(name) != Some(holder) {
                pending::<()>().await;
            }
            Error::SelfBlocked {
                held_at: holder.1,
                asked_at: self.request.call_site,
            }
        }))
    }

    /// Completes once another branch of the owner has held a lock for the default wait.
    async fn outwait_other_branch(&self) -> Error {
        let (owner, engine) = (self.asker.owner, self.engine());
        loop {
            owner.wait_for(|| owner.is_holding()).await;
            sleep(engine.settings.wait).await;
            if owner.is_holding() {
                return engine
                    .store
                    .backend()
                    .health()
                    .map_or_else(Error::Unavailable, |()| Error::Busy);
            }
        }
    }
}
