//! Faults on demand, for an application's own tests.

use std::fmt;
use std::sync::Arc;

use super::locks::Locks;
use crate::name::{LockName, Space};
use crate::store::memory::MemoryStore;

/// Makes an in-memory store fail, so that a test can see what the application does then.
///
/// ```
/// use axum_lock::{Error, Locks};
///
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// let (locks, faults) = Locks::builder().in_memory_with_faults();
///
/// let guard = locks.lock(("account", 7)).await?;
/// faults.lose(("account", 7));
/// assert!(guard.is_lost());
///
/// faults.set_down(true);
/// let refused = locks.lock(("account", 8)).no_wait().await;
/// assert!(matches!(refused, Err(Error::Unavailable(_))));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Faults {
    pub(super) locks: Locks,
    pub(super) store: Arc<MemoryStore>,
}

impl Faults {
    /// Starts or ends an outage. As with Redis, the status is not ready, a request gets 503 once its
    /// wait is over, and a lock that is held is lost when its lease runs out.
    pub fn set_down(&self, is_down: bool) {
        self.store.set_down(is_down);
    }

    /// Makes whoever holds the lock, or a permit or a `once` of this name, lose it now. A handler or a `run`
    /// under it is stopped, and the lock is free a moment later.
    pub fn lose(&self, name: impl Into<LockName>) {
        let name = name.into();
        let engine = &self.locks.engine;
        engine.revoke("a test made it so", |lease| {
            Space::of(&lease.name).1 == name.as_str()
        });
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").finish_non_exhaustive()
    }
}
