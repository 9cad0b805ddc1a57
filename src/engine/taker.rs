//! Who has a lease or waits for one, as far as the engine knows.

use std::panic::Location;
use std::sync::Weak;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::kind::Kind;

/// What the engine needs of an owner.
pub(crate) trait OwnerLink: Send + Sync {
    fn lease_lost(&self);

    /// `None` for a job.
    fn request(&self) -> Option<&dyn RequestLabel>;
}

/// Says what a request is. It is asked only when somebody looks.
pub(crate) trait RequestLabel: Send + Sync {
    fn route(&self) -> String;

    fn id(&self) -> Option<String>;
}

/// Why a caller takes a lock.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    /// A request, or a call of `Locks::lock` or `Locks::once`.
    Caller,
    Leader,
    Tick,
}

#[derive(Clone)]
pub(crate) struct Taker {
    pub(crate) owner: Weak<dyn OwnerLink>,
    pub(crate) call_site: &'static Location<'static>,
    /// The same for everything that one request or one task holds and awaits. A task's guards may each
    /// have an owner of their own.
    pub(crate) party: u64,
    pub(crate) role: Role,
}

/// One hold, or one wait.
#[derive(Clone)]
pub(crate) struct Presence {
    pub(crate) taker: Taker,
    pub(crate) kind: Kind,
    pub(crate) since: Instant,
}

impl Taker {
    /// `since` is when its wait began, if that was earlier than now.
    pub(super) fn starts_waiting(&self, kind: Kind, since: Option<Instant>) -> Presence {
        Presence {
            taker: self.clone(),
            kind,
            since: since.unwrap_or_else(Instant::now),
        }
    }
}

/// Identifies the task, or outside any task the thread, that this code runs on.
pub(crate) fn current_task() -> u64 {
    let hasher = ahash::RandomState::with_seeds(1, 2, 3, 4);
    match tokio::task::try_id() {
        Some(task) => hasher.hash_one((true, task)),
        None => hasher.hash_one((false, std::thread::current().id())),
    }
}
