//! An owner: its holds behind a mutex, and the notice that wakes its branches when they change.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::Instant;

use super::holds::{Entrant, Entry, HeldLock, Holds};
use crate::engine::{
    Engine, Lease, LockRequest, OwnerLink, Purpose, Report, RequestLabel, Taker, current_task,
};
use crate::error::Error;
use crate::name::LockName;
use crate::platform::Mutex;

/// The request or job on whose behalf locks are held.
///
/// An owner can take a lock that it already holds, at once, and the lock is released when the last of its
/// guards is dropped. Clones are the same owner, so two tasks with one owner do not exclude each other.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), axum_lock::Error> {
/// # let locks = axum_lock::Locks::in_memory();
/// let job = axum_lock::Owner::new(&locks);
/// let outer = job.lock("report").await?;
/// let inner = job.lock("report").await?;
/// assert_eq!((inner.hold_count(), inner.fence()), (2, outer.fence()));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Owner(Arc<Inner>);

struct Inner {
    engine: Arc<Engine>,
    /// `None` for a job.
    request: Option<Arc<dyn RequestLabel>>,
    /// The owner that this one takes a second permit or claim for. Its losses are that owner's too.
    principal: Option<Owner>,
    deputies: AtomicU32,
    holds: Mutex<Holds>,
    /// A lease was taken or lost, a branch gave up taking one, or an awaited guard was dropped.
    changed: Notify,
    /// It has lost a lease that is not in `holds`: one that was replaced there, or a deputy's.
    has_lost_elsewhere: AtomicBool,
}

impl OwnerLink for Inner {
    fn request(&self) -> Option<&dyn RequestLabel> {
        self.request.as_deref()
    }

    fn lease_lost(&self) {
        self.changed.notify_waiters();
        if let Some(Owner(principal)) = &self.principal {
            principal.has_lost_elsewhere.store(true, Relaxed);
            principal.lease_lost();
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(Owner(principal)) = &self.principal {
            principal.deputies.fetch_sub(1, Relaxed);
        }
    }
}

/// Keeps the owner's other branches from queueing behind the one that is taking a name.
pub(super) struct Reservation<'a> {
    owner: &'a Owner,
    name: &'a LockName,
    is_filled: bool,
}

impl Owner {
    pub(crate) fn of(engine: Arc<Engine>) -> Self {
        Self::build(engine, None, None)
    }

    pub(super) fn for_request(engine: Arc<Engine>, label: Arc<dyn RequestLabel>) -> Self {
        Self::build(engine, Some(label), None)
    }

    pub(super) fn has_deputies(&self) -> bool {
        self.0.deputies.load(Relaxed) > 0
    }

    /// Another owner for the same request or job.
    pub(super) fn deputy(&self) -> Self {
        self.0.deputies.fetch_add(1, Relaxed);
        Self::build(
            self.0.engine.clone(),
            self.0.request.clone(),
            Some(self.clone()),
        )
    }

    /// Whether its work is under way: it or its principal holds something.
    pub(super) fn is_at_work(&self) -> bool {
        self.0.principal.as_ref().is_some_and(Self::is_at_work) || self.is_holding()
    }

    fn build(
        engine: Arc<Engine>,
        request: Option<Arc<dyn RequestLabel>>,
        principal: Option<Self>,
    ) -> Self {
        Self(Arc::new(Inner {
            engine,
            request,
            principal,
            deputies: AtomicU32::new(0),
            holds: Mutex::default(),
            changed: Notify::new(),
            has_lost_elsewhere: AtomicBool::new(false),
        }))
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.engine
    }

    /// Completes at the first change after this call.
    pub(super) fn changed(&self) -> Notified<'_> {
        self.0.changed.notified()
    }

    /// Waits for a condition, which is checked again after each change.
    pub(super) async fn wait_for(&self, condition: impl Fn() -> bool) {
        loop {
            let changed = self.changed();
            if condition() {
                return;
            }
            changed.await;
        }
    }

    /// After [`Entry::Reserved`], the caller must make a [`Reservation`].
    pub(super) fn enter(
        &self,
        name: &LockName,
        entrant: Entrant,
        tries_once: bool,
    ) -> Result<Entry, Error> {
        let mut holds = self.0.holds.lock();
        let entry = holds.enter(name, entrant, tries_once)?;
        if let Entry::Reserved { lost: Some(lease) } = &entry {
            self.0.has_lost_elsewhere.store(true, Relaxed);
            lease.lose("it ran out");
            self.engine().release(lease, None);
        }
        Ok(entry)
    }

    /// How the engine knows this owner while it takes `request` on the current task.
    pub(crate) fn taker(&self, request: &LockRequest) -> Taker {
        Taker {
            owner: Arc::<Inner>::downgrade(&self.0),
            call_site: request.call_site,
            party: match &self.0.request {
                Some(label) => Arc::as_ptr(label).addr() as u64,
                None => current_task(),
            },
            role: request.role,
        }
    }

    pub(super) fn share(&self, held: &HeldLock) {
        self.0.holds.lock().share(held);
    }

    pub(super) fn share_all(&self) -> SmallVec<HeldLock, 1> {
        self.0.holds.lock().share_all()
    }

    pub(super) fn guards_on(&self, held: &HeldLock) -> u32 {
        self.0.holds.lock().guards_on(&held.lease)
    }

    /// Takes one guard off a lease. If it was the last, `report` hears how the release went.
    pub(super) fn leave(&self, held: &HeldLock, report: Option<Report>) {
        // The mutex is kept, so that no branch enters between the count and what follows from it.
        let mut holds = self.0.holds.lock();
        let Some(departure) = holds.leave(held) else {
            return;
        };
        if departure.was_last {
            self.engine().hand_over_or_release(&held.lease, report);
        } else if departure.was_last_exclusive {
            self.engine().downgrade(&held.lease);
        }
        drop(holds);
        if departure.is_awaited {
            self.0.changed.notify_waiters();
        }
    }

    /// Ends a claim that the store no longer has, so that there is nothing to release.
    pub(super) fn end_claim(&self, held: &HeldLock) {
        self.0.holds.lock().remove(&held.lease);
        self.engine().end_locally(&held.lease);
    }

    /// Whether it holds the name, or one of its branches is taking it.
    pub(super) fn has(&self, name: &LockName) -> bool {
        self.0.holds.lock().has(name)
    }

    pub(crate) fn is_holding(&self) -> bool {
        self.0.holds.lock().leases().next().is_some()
    }

    /// Gives its claims the whole of the longest hold again, now that their work can start.
    pub(super) fn restart_claims(&self, longest_hold: Duration) {
        let holds = self.0.holds.lock();
        for claim in holds
            .leases()
            .filter(|lease| lease.purpose == Purpose::Claim)
        {
            claim.restart_hold(longest_hold);
        }
    }

    /// How many locks it holds that are not among `names`, which are sorted.
    pub(super) fn count_besides(&self, names: &[LockName]) -> usize {
        let is_other = |lease: &&Arc<Lease>| {
            lease.purpose != Purpose::Claim && names.binary_search(&lease.name).is_err()
        };
        self.0.holds.lock().leases().filter(is_other).count()
    }

    pub(super) fn has_lost_any(&self) -> bool {
        let holds = self.0.holds.lock();
        self.0.has_lost_elsewhere.load(Relaxed)
            || holds.leases().any(|lease| lease.is_lost(Instant::now()))
    }
}

impl<'a> Reservation<'a> {
    pub(super) fn new(owner: &'a Owner, name: &'a LockName) -> Self {
        Self {
            owner,
            name,
            is_filled: false,
        }
    }

    pub(super) fn fill(mut self, held: &HeldLock) {
        self.owner.0.holds.lock().fill(held);
        self.is_filled = true;
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if !self.is_filled {
            self.owner.0.holds.lock().cancel(self.name);
        }
        self.owner.0.changed.notify_waiters();
    }
}

impl PartialEq for Owner {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Owner {}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self
            .0
            .holds
            .lock()
            .leases()
            .map(|lease| lease.name.clone())
            .collect();
        f.debug_struct("Owner").field("names", &names).finish()
    }
}
