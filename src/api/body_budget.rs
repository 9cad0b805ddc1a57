//! One limit on the memory of all the request bodies that an application's layers have buffered.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A body of up to this size is not counted, since its connection's own buffers are larger. So
/// ordinary calls are still served while large bodies have used the budget up.
const UNCOUNTED: usize = 8 * 1024;

pub(crate) struct BodyBudget {
    limit: usize,
    used: AtomicUsize,
}

/// One request's share of the budget, which is given back on drop.
pub(crate) struct Charge {
    budget: Arc<BodyBudget>,
    bytes: usize,
}

impl BodyBudget {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: AtomicUsize::new(0),
        })
    }

    pub(crate) fn charge(self: &Arc<Self>) -> Charge {
        Charge {
            budget: self.clone(),
            bytes: 0,
        }
    }
}

impl Charge {
    fn covers(&self, bytes: usize) -> bool {
        bytes <= self.bytes.max(UNCOUNTED)
    }

    /// What would be used in all if this share were `bytes`, unless that is too much. A body that is
    /// alone always fits, so that the budget does not act as a second limit on its size.
    fn total_with(&self, bytes: usize, used: usize) -> Option<usize> {
        let others = used - self.bytes;
        let total = others.checked_add(bytes)?;
        (others == 0 || total <= self.budget.limit).then_some(total)
    }

    /// Whether a body of this size fits now. Nothing is set aside for it, or a client could use the
    /// budget up with lengths that it never sends.
    pub(crate) fn has_room_for(&self, bytes: usize) -> bool {
        let used = || self.budget.used.load(Relaxed);
        self.covers(bytes) || self.total_with(bytes, used()).is_some()
    }

    /// Makes the share at least `bytes`, and returns false if there is no room.
    pub(crate) fn raise_to(&mut self, bytes: usize) -> bool {
        if self.covers(bytes) {
            return true;
        }
        let raise = |used: usize| self.total_with(bytes, used);
        let fits = self.budget.used.try_update(Relaxed, Relaxed, raise).is_ok();
        if fits {
            self.bytes = bytes;
        }
        fits
    }

    pub(crate) fn budget_limit(&self) -> usize {
        self.budget.limit
    }

    pub(crate) fn is_counted(&self) -> bool {
        self.bytes > 0
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.is_counted() {
            self.budget.used.fetch_sub(self.bytes, Relaxed);
        }
    }
}
