//! Which leases an owner has, and who may re-enter them. This is plain data under the owner's mutex.

use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::engine::{Lease, LockRequest, Purpose};
use crate::error::Error;
use crate::kind::Kind;
use crate::name::LockName;

/// What a request does about a name that its owner holds already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reentry {
    /// It named the owner, or is a layer or an extractor, so it re-enters.
    Always,
    /// It runs inside the scope with this id, which holds the name. It re-enters when no sibling,
    /// meaning another guard taken straight inside that scope, excludes it.
    Inside(u64),
    /// It is another holder. It waits until the owner has let go, unless both only read.
    Never,
}

/// One guard's share of one lease.
#[derive(Clone)]
pub(super) struct HeldLock {
    pub(super) lease: Arc<Lease>,
    pub(super) fence: i64,
    pub(super) entrant: Entrant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Entrant {
    pub(super) is_exclusive: bool,
    reentry: Reentry,
    call_site: &'static Location<'static>,
}

impl Entrant {
    pub(super) fn new(request: &LockRequest, reentry: Reentry) -> Self {
        Self {
            is_exclusive: request.kind.is_exclusive(),
            reentry,
            call_site: request.call_site,
        }
    }
}

/// Sorted by name.
#[derive(Default)]
pub(super) struct Holds(SmallVec<Hold, 1>);

struct Hold {
    name: LockName,
    /// `None` while one of the owner's branches is taking the name.
    lease: Option<Arc<Lease>>,
    /// Where it was taken.
    call_site: &'static Location<'static>,
    /// The branch that is taking it tries only once.
    tries_once: bool,
    /// A branch waits for one of its guards to be dropped.
    is_awaited: bool,
    guards: u32,
    exclusive_guards: u32,
    /// How many guards have been dropped, which is how a waiter sees progress.
    departures: u32,
    /// Each guard that entered with [`Reentry::Inside`].
    siblings: Vec<Entrant>,
}

pub(super) enum Entry {
    Entered(HeldLock),
    /// The caller must take the name, and then call [`Holds::fill`] or [`Holds::cancel`]. If a lost
    /// lease was in the way, it must release that.
    Reserved {
        lost: Option<Arc<Lease>>,
    },
    /// Another branch is taking the name.
    BeingTaken {
        tries_once: bool,
    },
    Blocked(Blocker),
}

/// The guard that is in the way. It compares equal for as long as nothing has moved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Blocker {
    pub(super) call_site: &'static Location<'static>,
    progress: (i64, u32),
}

/// What follows from a guard being dropped.
pub(super) struct Departure {
    pub(super) was_last: bool,
    pub(super) was_last_exclusive: bool,
    pub(super) is_awaited: bool,
}

impl Hold {
    fn reserved(name: &LockName, entrant: Entrant, tries_once: bool) -> Self {
        Self {
            name: name.clone(),
            lease: None,
            call_site: entrant.call_site,
            tries_once,
            is_awaited: false,
            guards: 0,
            exclusive_guards: 0,
            departures: 0,
            siblings: Vec::new(),
        }
    }

    fn add_guard(&mut self, entrant: Entrant) {
        self.guards += 1;
        self.exclusive_guards += u32::from(entrant.is_exclusive);
        if matches!(entrant.reentry, Reentry::Inside(_)) {
            self.siblings.push(entrant);
        }
    }

    /// Where the guard was taken that keeps `entrant` out, if there is one.
    fn obstacle(&self, entrant: Entrant, held_as: Kind) -> Option<&'static Location<'static>> {
        match entrant.reentry {
            Reentry::Always => None,
            Reentry::Never => {
                (entrant.is_exclusive || held_as.is_exclusive()).then_some(self.call_site)
            }
            Reentry::Inside(_) => self
                .siblings
                .iter()
                .find(|sibling| {
                    sibling.reentry == entrant.reentry
                        && (sibling.is_exclusive || entrant.is_exclusive)
                })
                .map(|sibling| sibling.call_site),
        }
    }
}

impl Holds {
    fn position(&self, name: &LockName) -> Result<usize, usize> {
        self.0.binary_search_by(|hold| hold.name.cmp(name))
    }

    /// `None` if the lease was lost and its name has been taken afresh.
    fn position_of(&self, lease: &Arc<Lease>) -> Option<usize> {
        let at = self.position(&lease.name).ok()?;
        Arc::ptr_eq(self.0[at].lease.as_ref()?, lease).then_some(at)
    }

    pub(super) fn has(&self, name: &LockName) -> bool {
        self.position(name).is_ok()
    }

    pub(super) fn enter(
        &mut self,
        name: &LockName,
        entrant: Entrant,
        tries_once: bool,
    ) -> Result<Entry, Error> {
        let hold = match self.position(name) {
            Ok(at) => &mut self.0[at],
            Err(at) => {
                self.0.insert(at, Hold::reserved(name, entrant, tries_once));
                return Ok(Entry::Reserved { lost: None });
            }
        };
        let Some(lease) = hold.lease.clone() else {
            return Ok(Entry::BeingTaken {
                tries_once: hold.tries_once,
            });
        };
        let Some((held_as, fence)) = lease.current() else {
            // The guards on a lost lease stay lost, and the name is taken afresh.
            *hold = Hold::reserved(name, entrant, tries_once);
            return Ok(Entry::Reserved { lost: Some(lease) });
        };
        if lease.purpose == Purpose::Claim {
            return Err(Error::Unsupported(
                "this call would wait for itself: it is inside a `once` with the same key, or under the same IdempotencyLayer twice",
            ));
        }
        if entrant.is_exclusive && !held_as.is_exclusive() && entrant.reentry != Reentry::Never {
            return Err(Error::Upgrade);
        }
        if let Some(call_site) = hold.obstacle(entrant, held_as) {
            hold.is_awaited = true;
            return Ok(Entry::Blocked(Blocker {
                call_site,
                progress: (fence, hold.departures),
            }));
        }
        hold.add_guard(entrant);
        Ok(Entry::Entered(HeldLock {
            lease,
            fence,
            entrant,
        }))
    }

    pub(super) fn fill(&mut self, held: &HeldLock) {
        if let Ok(at) = self.position(&held.lease.name) {
            self.0[at].lease = Some(held.lease.clone());
            self.0[at].add_guard(held.entrant);
        }
    }

    pub(super) fn cancel(&mut self, name: &LockName) {
        if let Ok(at) = self.position(name) {
            self.0.remove(at);
        }
    }

    /// Counts a guard's clone.
    pub(super) fn share(&mut self, held: &HeldLock) {
        if let Some(at) = self.position_of(&held.lease) {
            self.0[at].add_guard(held.entrant);
        }
    }

    /// One more share of everything that is held.
    pub(super) fn share_all(&mut self) -> SmallVec<HeldLock, 1> {
        let share = |hold: &mut Hold| {
            let lease = hold.lease.clone()?;
            let is_exclusive = hold.exclusive_guards > 0;
            let entrant = Entrant {
                is_exclusive,
                reentry: Reentry::Always,
                call_site: hold.call_site,
            };
            hold.add_guard(entrant);
            // This share only keeps the lease held. Nobody reads its token.
            Some(HeldLock {
                lease,
                fence: 0,
                entrant,
            })
        };
        self.0.iter_mut().filter_map(share).collect()
    }

    pub(super) fn leave(&mut self, held: &HeldLock) -> Option<Departure> {
        let at = self.position_of(&held.lease)?;
        let hold = &mut self.0[at];
        hold.guards -= 1;
        hold.exclusive_guards -= u32::from(held.entrant.is_exclusive);
        if let Some(sibling) = hold
            .siblings
            .iter()
            .position(|sibling| *sibling == held.entrant)
        {
            hold.siblings.swap_remove(sibling);
        }
        // The comings and goings inside a guard are no progress for whoever waits for that guard.
        if held.entrant.reentry != Reentry::Always {
            hold.departures = hold.departures.wrapping_add(1);
        }
        let departure = Departure {
            was_last: hold.guards == 0,
            was_last_exclusive: held.entrant.is_exclusive && hold.exclusive_guards == 0,
            is_awaited: std::mem::take(&mut hold.is_awaited),
        };
        if departure.was_last {
            self.0.remove(at);
        }
        Some(departure)
    }

    pub(super) fn remove(&mut self, lease: &Arc<Lease>) {
        if let Some(at) = self.position_of(lease) {
            self.0.remove(at);
        }
    }

    pub(super) fn guards_on(&self, lease: &Arc<Lease>) -> u32 {
        self.position_of(lease).map_or(0, |at| self.0[at].guards)
    }

    pub(super) fn leases(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.0.iter().filter_map(|hold| hold.lease.as_ref())
    }
}
