//! The terms of one call: who asks, how long it may wait, and the limits on what it asks for.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::config::{LEASE_TOO_SHORT, MIN_LEASE};
use crate::engine::{Deadline, Engine, LockRequest, Purpose};
use crate::error::Error;
use crate::kind::Kind;
use crate::scope::budget::{Budget, Spending};
use crate::scope::chain::Scope;
use crate::scope::owner::Owner;

/// Who asks.
#[derive(Clone, Copy)]
pub(crate) struct Asker<'a> {
    pub(crate) owner: &'a Owner,
    /// The innermost scope around the asker, if it is this owner's.
    pub(crate) scope: Option<&'a Scope>,
    /// The asker chose the owner, and so re-enters whatever that holds.
    pub(crate) names_owner: bool,
}

/// Where a wait's end comes from.
#[derive(Clone, Copy)]
pub(super) enum Wait<'a> {
    /// A start and a length, which the caller or one of the steps chose.
    Fixed(Instant, Duration),
    /// What is left of the HTTP request's wait.
    Budget(&'a Budget),
    /// A job that holds a lock may be half of a deadlock, so its wait is the default one.
    Default(Instant),
    Endless,
}

/// One call's way to its names. The other files of this module add the steps.
#[derive(Clone, Copy)]
pub(super) struct Taking<'a> {
    pub(super) request: &'a LockRequest,
    pub(super) asker: Asker<'a>,
    pub(super) wait: Wait<'a>,
    outlasts_shutdown: bool,
}

impl<'a> Taking<'a> {
    pub(super) fn new(request: &'a LockRequest, asker: Asker<'a>) -> Self {
        let is_at_work = asker.owner.is_at_work();
        let wait = match (request.wait, asker.scope.and_then(Scope::budget)) {
            (Some(wait), _) => Wait::Fixed(Instant::now(), wait),
            (None, Some(budget)) => Wait::Budget(budget),
            // Another caller's run may rightly take long, and a dead one's claim lasts for a lease.
            (None, None) if is_at_work && request.purpose == Purpose::Claim => {
                Wait::Fixed(Instant::now(), asker.owner.engine().settings.longest_hold)
            }
            (None, None) if is_at_work => Wait::Default(Instant::now()),
            (None, None) => Wait::Endless,
        };
        let outlasts_shutdown = is_at_work || asker.scope.is_some_and(Scope::is_persistent);
        Self {
            request,
            asker,
            wait,
            outlasts_shutdown,
        }
    }

    /// The same call, with a wait that counts from now.
    pub(super) fn with_wait(self, wait: Duration) -> Self {
        Self {
            wait: Wait::Fixed(Instant::now(), wait),
            ..self
        }
    }

    pub(super) fn engine(&self) -> &'a Arc<Engine> {
        self.asker.owner.engine()
    }

    pub(super) fn deadline(&self) -> Deadline {
        let settings = &self.engine().settings;
        let mut deadline = match self.wait {
            Wait::Fixed(since, wait) => {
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

    pub(super) fn spend_budget(&self) -> Option<Spending<'a>> {
        self.asker.scope?.budget().map(Budget::spend)
    }

    pub(super) fn check(&self) -> Result<(), Error> {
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
}
