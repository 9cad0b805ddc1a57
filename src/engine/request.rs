//! What a job, a layer or an extractor asks for, and how long it will wait.

use std::panic::Location;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::time::{Instant, timeout_at};

use super::policy::Purpose;
use super::taker::Role;
use super::telemetry::Label;
use crate::config::{LeaseChoice, Settings};
use crate::error::Error;
use crate::kind::Kind;
use crate::name::{LockName, Space};

/// The longest pause after the store has failed a waiter.
pub(crate) const MAX_ASK_PAUSE: Duration = Duration::from_millis(250);
/// Even the shortest wait gives the store this long for an answer.
const MIN_ANSWER_TIME: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct LockRequest {
    /// Distinct and in key order, which is what keeps overlapping sets from deadlocking.
    pub(crate) names: SmallVec<LockName, 1>,
    /// Where the name that was given first is.
    pub(crate) first: usize,
    pub(crate) kind: Kind,
    pub(crate) purpose: Purpose,
    /// Set if the caller chose a wait of its own.
    pub(crate) wait: Option<Duration>,
    /// An outage is waited out as for a lock, even if `wait` is shorter.
    pub(crate) waits_out_outage: bool,
    pub(crate) lease: LeaseChoice,
    pub(crate) label: Label,
    pub(crate) role: Role,
    pub(crate) call_site: &'static Location<'static>,
}

impl LockRequest {
    /// A request for plain locks. It stops reading `names` one past the limit.
    #[track_caller]
    pub(crate) fn new(
        settings: &Settings,
        names: impl IntoIterator<Item: Into<LockName>>,
        label: Label,
    ) -> Self {
        let mut sorted: SmallVec<LockName, 1> = SmallVec::new();
        let mut first = 0;
        for name in names.into_iter().map(Into::into) {
            if let Err(at) = sorted.binary_search(&name) {
                if at <= first && !sorted.is_empty() {
                    first += 1;
                }
                sorted.insert(at, name);
            }
            if sorted.len() > settings.max_names {
                break;
            }
        }
        Self {
            names: sorted,
            first,
            kind: Kind::Plain,
            purpose: Purpose::Lock,
            wait: None,
            waits_out_outage: false,
            lease: LeaseChoice::Usual,
            label,
            role: Role::Caller,
            call_site: Location::caller(),
        }
    }

    /// Sets the kind, once. The names of permits all get one prefix, so they stay sorted.
    pub(crate) fn set_kind(&mut self, kind: Kind) {
        self.kind = kind;
        if kind.permit_limit().is_some() {
            for name in &mut self.names {
                *name = Space::Permits.name_for(name);
            }
        }
    }

    /// The names as the caller gave them.
    pub(crate) fn given_names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(|name| match self.kind {
            Kind::Permits(_) => Space::of(name).1,
            _ => name.as_str(),
        })
    }
}

/// Why a wait ended without a lease.
#[derive(Clone, Debug)]
pub(crate) enum AcquireError {
    Refused(Error),
    /// The request was a claim, and its work is done.
    Recorded(Bytes),
}

impl From<Error> for AcquireError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<AcquireError> for Error {
    fn from(error: AcquireError) -> Self {
        match error {
            AcquireError::Refused(error) => error,
            AcquireError::Recorded(_) => Self::NotALock,
        }
    }
}

/// What ends a wait.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    /// When to stop waiting for other holders.
    pub(crate) end: Option<Instant>,
    /// When to stop waiting for the store's answer.
    pub(crate) answer_end: Option<Instant>,
    /// The first answer is final.
    pub(crate) tries_once: bool,
    /// An outage that began before this has already outlasted the wait, so it is not waited out.
    pub(crate) long_outage: Option<Instant>,
    /// The caller's work is under way, so a shutdown lets it go on.
    pub(crate) outlasts_shutdown: bool,
}

impl Deadline {
    pub(crate) const NEVER: Self = Self {
        end: None,
        answer_end: None,
        tries_once: false,
        long_outage: None,
        outlasts_shutdown: false,
    };

    /// A wait of zero tries once.
    pub(crate) fn after(wait: Duration, settings: &Settings) -> Self {
        let (start, tries_once) = (Instant::now(), wait.is_zero());
        let wait = if tries_once {
            settings.store_timeout()
        } else {
            wait
        };
        Self {
            end: Some(start + wait),
            answer_end: Some(start + wait.max(MIN_ANSWER_TIME)),
            tries_once,
            long_outage: start.checked_sub(wait),
            outlasts_shutdown: false,
        }
    }

    pub(crate) fn allows_another_try(&self) -> bool {
        !self.tries_once && self.end.is_none_or(|end| Instant::now() < end)
    }

    /// The time `delay` from now, or the end of the wait if that is sooner.
    pub(crate) fn cap(&self, delay: Duration) -> Instant {
        let time = Instant::now() + delay;
        self.end.map_or(time, |end| end.min(time))
    }
}

/// Returns `None` if `end` comes first.
pub(crate) async fn within<F: Future>(end: Option<Instant>, future: F) -> Option<F::Output> {
    match end {
        Some(end) => timeout_at(end, future).await.ok(),
        None => Some(future.await),
    }
}
