//! Taking one name: by re-entry, after the owner's other branches, or with a new lease.

use smallvec::SmallVec;
use tokio::time::Instant;

use super::taking::{Taking, Wait};
use crate::engine::{AcquireError, Deadline, within};
use crate::error::Error;
use crate::name::LockName;
use crate::scope::chain::Scope;
use crate::scope::guard::Guard;
use crate::scope::holds::{Blocker, Entrant, Entry, HeldLock, Reentry};
use crate::scope::owner::Reservation;

impl Taking<'_> {
    pub(super) async fn take_one(&self, name: &LockName) -> Result<Guard, AcquireError> {
        let owner = self.asker.owner;
        let reentry = match self.asker.scope {
            Some(scope) if !self.asker.names_owner => scope.reentry(name, self.request.kind)?,
            _ => Reentry::Always,
        };
        let entrant = Entrant::new(self.request, reentry);
        let mut deadline = self.deadline();
        let mut entry = owner.enter(name, entrant, deadline.tries_once)?;
        let held = loop {
            match entry {
                Entry::Entered(held) => break held,
                Entry::Reserved { .. } => {
                    let reservation = Reservation::new(owner, name);
                    let held = self.take_new_lease(name, entrant, &deadline).await?;
                    reservation.fill(&held);
                    break held;
                }
                Entry::BeingTaken { .. } | Entry::Blocked(_) => {
                    (entry, deadline) = Box::pin(self.wait_for_branches(name, entrant)).await?;
                }
            }
        };
        Ok(Guard::new(owner, SmallVec::from([held])))
    }

    /// Waits until no other branch of the owner is in the way.
    async fn wait_for_branches(
        mut self,
        name: &LockName,
        entrant: Entrant,
    ) -> Result<(Entry, Deadline), Error> {
        let owner = self.asker.owner;
        let mut blocked = None;
        loop {
            let (changed, deadline) = (owner.changed(), self.deadline());
            match owner.enter(name, entrant, deadline.tries_once)? {
                entry @ (Entry::Entered(_) | Entry::Reserved { .. }) => {
                    return Ok((entry, deadline));
                }
                Entry::BeingTaken { tries_once: false } if deadline.tries_once => {
                    return Err(Error::Busy);
                }
                Entry::BeingTaken { .. } => {
                    let _spending = self.spend_budget();
                    within(deadline.end, changed).await.ok_or(Error::Busy)?;
                }
                Entry::Blocked(blocker) => {
                    let (end, error) = self.end_of_wait_for(blocker, &mut blocked);
                    within(Some(end), changed).await.ok_or(error)?;
                    if let Wait::Default(since) = &mut self.wait {
                        *since = Instant::now();
                    }
                }
            }
        }
    }

    /// How long to wait for another guard of the same owner, and what to say after that.
    ///
    /// That guard's work is the request's own, so the wait is not charged to the budget, and it
    /// starts again whenever the lock moves on. `blocked` has the last blocker and when it was seen.
    fn end_of_wait_for(
        &self,
        blocker: Blocker,
        blocked: &mut Option<(Blocker, Instant)>,
    ) -> (Instant, Error) {
        let default = self.engine().settings.wait;
        let wait = match self.wait {
            Wait::Fixed(since, wait) => return (since + wait, Error::Busy),
            Wait::Budget(budget) => budget.total.max(default),
            Wait::Default(_) | Wait::Endless => default,
        };
        let since = match *blocked {
            Some((earlier, since)) if earlier == blocker => since,
            _ => Instant::now(),
        };
        *blocked = Some((blocker, since));
        (
            since + wait,
            Error::SelfBlocked {
                held_at: blocker.call_site,
                asked_at: self.request.call_site,
            },
        )
    }

    /// Gets a lease on a name that the owner does not hold.
    async fn take_new_lease(
        &self,
        name: &LockName,
        entrant: Entrant,
        deadline: &Deadline,
    ) -> Result<HeldLock, AcquireError> {
        let (engine, request, scope) = (self.engine(), self.request, self.asker.scope);
        let passes = scope.map_or(&[][..], Scope::passes);
        let longest_hold = scope.and_then(|scope| scope.longest_hold);
        let _spending = self.spend_budget();
        loop {
            let (mut lease, taker) = (None, self.asker.owner.taker(request));
            if !passes.is_empty() {
                lease =
                    Box::pin(engine.join_as_guest(request, name, deadline, passes, &taker)).await?;
            }
            let lease = match lease {
                Some(lease) => lease,
                None => engine.acquire(request, name, deadline, &taker).await?,
            };
            if let Some(fence) = engine.adopt(&lease, taker, longest_hold) {
                return Ok(HeldLock {
                    lease,
                    fence,
                    entrant,
                });
            }
        }
    }
}
