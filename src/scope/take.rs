//! Taking a request's names for an owner: the limits, the deadline, re-entry, and all or nothing.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use smallvec::SmallVec;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Instrument;

use super::budget::{Budget, Spending};
use super::chain::{Raised, Scope};
use super::guard::Guard;
use super::holds::{Blocker, Entrant, Entry, HeldLock, Reentry};
use super::owner::{Owner, Reservation};
use crate::backoff::Backoff;
use crate::config::{LEASE_TOO_SHORT, MIN_LEASE};
use crate::engine::{
    AcquireError, Deadline, Engine, LockRequest, MAX_ASK_PAUSE, Purpose, WaitMeter, within,
};
use crate::error::Error;
use crate::kind::Kind;
use crate::name::LockName;

/// A try that failed may have been granted all the same. Its release is retried in the background, and
/// until this long after the failure, a busy name may be waiting only for that.
const OWN_RELEASE_TIME: Duration = Duration::from_secs(1);

/// Who asks.
#[derive(Clone, Copy)]
pub(crate) struct Asker<'a> {
    pub(crate) owner: &'a Owner,
    /// The innermost scope around the asker, if it is this owner's.
    pub(crate) scope: Option<&'a Scope>,
    /// The asker chose the owner, and so re-enters whatever that holds.
    pub(crate) names_owner: bool,
}

/// Takes all of a [`LockRequest`]'s names, or none.
pub(crate) async fn take(request: &LockRequest, asker: Asker<'_>) -> Result<Guard, AcquireError> {
    let meter = WaitMeter::start(&request.label);
    let names = &request.names;
    let span = tracing::debug_span!("lock", ?names, kind = %request.kind);
    let taking = Taking::new(request, asker);
    let mut result = taking.take_all().instrument(span).await;
    if let (Err(AcquireError::Refused(error @ Error::Busy)), Kind::Permits(_)) =
        (&mut result, request.kind)
    {
        *error = Error::NoPermit;
    }
    match &mut result {
        Ok(guard) => guard.meter = meter.granted(names, guard.fence()),
        Err(AcquireError::Recorded(_)) => meter.replayed(),
        Err(AcquireError::Refused(error)) => meter.refused(names, error),
    }
    result
}

impl Scope {
    pub(super) async fn take_for_layer(
        &self,
        request: &LockRequest,
    ) -> Result<Guard, AcquireError> {
        let _acquiring = Raised::new(&self.request_state().acquiring);
        let _unfinished = Raised::new(&self.owner.engine().unfinished);
        let guard = take(
            request,
            Asker {
                owner: &self.owner,
                scope: Some(self),
                names_owner: true,
            },
        )
        .await?;
        if self.is_persistent()
            && let Some(longest_hold) = self.longest_hold
        {
            self.owner.restart_claims(longest_hold);
        }
        Ok(guard)
    }

    /// Takes locks for a layer or an extractor, and keeps them until [`Self::remove_guards`]. Returns
    /// what `look` makes of the guard.
    pub(crate) async fn take_and_keep<T>(
        &self,
        request: &LockRequest,
        look: fn(&Guard) -> T,
    ) -> Result<T, Error> {
        let guard = self.take_for_layer(request).await?;
        let seen = look(&guard);
        self.keep(guard);
        Ok(seen)
    }
}

/// Where a wait's end comes from.
#[derive(Clone, Copy)]
enum Wait<'a> {
    /// The caller's own, which counts from the call.
    Chosen(Instant, Duration),
    /// What is left of the HTTP request's wait.
    Budget(&'a Budget),
    /// A job that holds a lock may be half of a deadlock, so its wait is the default one.
    Default(Instant),
    Endless,
}

#[derive(Clone, Copy)]
struct Taking<'a> {
    request: &'a LockRequest,
    asker: Asker<'a>,
    wait: Wait<'a>,
    outlasts_shutdown: bool,
}

impl<'a> Taking<'a> {
    fn new(request: &'a LockRequest, asker: Asker<'a>) -> Self {
        let is_holding = asker.owner.is_at_work();
        let wait = match (request.wait, asker.scope.and_then(Scope::budget)) {
            (Some(wait), _) => Wait::Chosen(Instant::now(), wait),
            (None, Some(budget)) => Wait::Budget(budget),
            // Another caller's run may rightly take long, and a dead one's claim lasts for a lease.
            (None, None) if is_holding && request.purpose == Purpose::Claim => {
                Wait::Chosen(Instant::now(), asker.owner.engine().settings.longest_hold)
            }
            (None, None) if is_holding => Wait::Default(Instant::now()),
            (None, None) => Wait::Endless,
        };
        let outlasts_shutdown = is_holding || asker.scope.is_some_and(Scope::is_persistent);
        Self {
            request,
            asker,
            wait,
            outlasts_shutdown,
        }
    }

    fn engine(&self) -> &'a Arc<Engine> {
        self.asker.owner.engine()
    }

    fn deadline(&self) -> Deadline {
        let settings = &self.engine().settings;
        let mut deadline = match self.wait {
            Wait::Chosen(since, wait) => {
                Deadline::after(wait.saturating_sub(since.elapsed()), settings)
            }
            Wait::Budget(budget) => Deadline::after(budget.left(), settings),
            Wait::Default(since) => {
                Deadline::after(settings.wait.saturating_sub(since.elapsed()), settings)
            }
            Wait::Endless => Deadline::NEVER,
        };
        // A claim's wait may be long so as to outlast the first run, which is no reason to sit out
        // a long outage.
        if self.request.purpose == Purpose::Claim && deadline.end.is_some() {
            deadline.long_outage = deadline
                .long_outage
                .max(Instant::now().checked_sub(settings.wait));
        }
        deadline.outlasts_shutdown = self.outlasts_shutdown;
        deadline
    }

    fn spend_budget(&self) -> Option<Spending<'a>> {
        self.asker.scope?.budget().map(Budget::spend)
    }

    fn check(&self) -> Result<(), Error> {
        let (engine, request) = (self.engine(), self.request);
        if request.lease.ttl(&engine.settings) < MIN_LEASE {
            return Err(Error::Unsupported(LEASE_TOO_SHORT));
        }
        if request.purpose == Purpose::Claim {
            return Ok(());
        }
        engine.check_kind(request.kind)?;
        let mut count = request.names.len();
        if self.asker.scope.and_then(Scope::budget).is_some() {
            count += self.asker.owner.count_besides(&request.names);
        }
        if count > engine.settings.max_names {
            return Err(Error::TooManyNames(engine.settings.max_names));
        }
        if request.names.is_empty() {
            return Err(Error::EmptyName);
        }
        request
            .given_names()
            .try_for_each(|name| engine.check_name(name))?;
        if request.kind == Kind::Permits(0) {
            return Err(Error::NoPermit);
        }
        Ok(())
    }

    async fn take_all(&self) -> Result<Guard, AcquireError> {
        self.check()?;
        match &self.request.names[..] {
            [name] if self.request.waits_out_outage => self.take_despite_outage(name).await,
            [name] => self.take_unless_deadlocked(name, self).await,
            _ => Box::pin(self.take_set()).await,
        }
    }

    /// Tries again while the store is unavailable, for the default wait or until the request's budget is
    /// spent. Each try waits for other holders only for what is left of the caller's own wait.
    async fn take_despite_outage(&self, name: &LockName) -> Result<Guard, AcquireError> {
        let (engine, budget) = (self.engine(), self.asker.scope.and_then(Scope::budget));
        // A webhook's budget is minutes long, which is too long to wait out an outage.
        let patience = budget.map_or(Duration::ZERO, |budget| {
            budget.left().min(engine.settings.wait)
        });
        let deadline = Deadline::after(patience, &engine.settings);
        let mut backoff = Backoff::default();
        let mut failed_at: Option<Instant> = None;
        loop {
            let result = self.take_one(name).await;
            let tries_again = match &result {
                Err(AcquireError::Refused(Error::Unavailable(_))) => {
                    engine.check_outage(name, &deadline)?;
                    failed_at = Some(Instant::now());
                    !engine.store.backend().has_stopped()
                }
                Err(AcquireError::Refused(Error::Busy)) => {
                    failed_at.is_some_and(|at| at.elapsed() < OWN_RELEASE_TIME)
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

    async fn take_set(&self) -> Result<Guard, AcquireError> {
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
            let once = Self {
                wait: Wait::Chosen(Instant::now(), Duration::ZERO),
                ..*self
            };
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

    /// Gives an endless wait an end.
    fn bounded_if(&mut self, is_holding: bool) -> &Self {
        if is_holding && matches!(self.wait, Wait::Endless) {
            let settings = &self.engine().settings;
            // A little longer than it takes to see that the task waits for itself.
            let wait = settings.wait.max(settings.store_timeout()) + Duration::from_millis(50);
            self.wait = Wait::Chosen(Instant::now(), wait);
        }
        self
    }

    /// Takes one name as `taking` says, and gives up if this wait is endless and turns out to be
    /// part of a deadlock.
    async fn take_unless_deadlocked(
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

    async fn take_one(&self, name: &LockName) -> Result<Guard, AcquireError> {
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
            Wait::Chosen(since, wait) => return (since + wait, Error::Busy),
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
