//! Who holds and awaits what in this process. It is read from the queues when somebody asks, so no
//! table of it is kept.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use tokio::time::Instant;

use super::lease::Lease;
use super::policy::Purpose;
use super::queue::Queue;
use super::shared::Engine;
use super::taker::Presence;
use crate::name::LockName;
use crate::store::{Capabilities, Holder};

pub(crate) struct Holding {
    pub(crate) presence: Presence,
    pub(crate) holder: Holder,
    /// When its lease ends unless it is renewed.
    pub(crate) ends: Instant,
}

/// One name's holders and waiters, the oldest first.
pub(crate) struct NameActivity {
    pub(crate) holdings: Vec<Holding>,
    pub(crate) waiters: Vec<Presence>,
}

/// Leaves out the lock that a caller with a pass takes besides the one that it asked for.
fn leases(queue: &Queue<Lease>) -> impl Iterator<Item = &Arc<Lease>> {
    queue
        .leases()
        .filter(|lease| lease.purpose != Purpose::Seat)
}

impl Engine {
    pub(crate) fn activity(&self, name: &LockName) -> Option<NameActivity> {
        let holding = |lease: &Arc<Lease>| {
            let (presence, ends) = lease.presence()?;
            let holder = self.spec(lease, presence.kind).holder;
            Some(Holding {
                presence,
                holder,
                ends,
            })
        };
        let mut activity = self.queues.read(name, |queue| NameActivity {
            holdings: leases(queue).filter_map(holding).collect(),
            waiters: queue.waits().cloned().collect(),
        })?;
        activity
            .holdings
            .sort_by_key(|holding| holding.presence.since);
        activity.waiters.sort_by_key(|waiter| waiter.since);
        Some(activity)
    }

    /// Up to `count` of the names that are in use and that `is_wanted` accepts. Those with waiters come
    /// first, and then those that have been held longest.
    pub(crate) fn busiest_names(
        &self,
        count: usize,
        is_wanted: impl Fn(&LockName) -> bool,
    ) -> Vec<LockName> {
        // The top of the heap is the first to be left out.
        let mut chosen = BinaryHeap::with_capacity(count + 1);
        self.queues.for_each(|name, queue| {
            let waits_since = queue.waits().map(|waiter| waiter.since).min();
            let held_since = || leases(queue).filter_map(|lease| lease.held_since()).min();
            let Some(since) = waits_since.or_else(held_since) else {
                return;
            };
            let rank = (Reverse(waits_since.is_some()), since);
            let is_better =
                chosen.len() < count || chosen.peek().is_some_and(|(last, _)| rank < *last);
            if is_better && is_wanted(name) {
                chosen.push((rank, name.clone()));
                if chosen.len() > count {
                    chosen.pop();
                }
            }
        });
        chosen
            .into_sorted_vec()
            .into_iter()
            .map(|(_, name)| name)
            .collect()
    }

    /// Visits each wait, and returns how many names there were to look at. `visit` must be brief.
    pub(crate) fn for_each_wait(&self, mut visit: impl FnMut(&LockName, &Presence)) -> usize {
        let mut names = 0;
        self.queues.for_each(|name, queue| {
            names += 1;
            queue.waits().for_each(|waiter| visit(name, waiter));
        });
        names
    }

    /// The holds of the parties that `is_wanted` accepts.
    pub(crate) fn holds_of(&self, is_wanted: impl Fn(u64) -> bool) -> Vec<(LockName, Presence)> {
        let mut holds = Vec::new();
        self.queues.for_each(|name, queue| {
            let wanted = leases(queue).filter(|lease| is_wanted(lease.party()));
            holds.extend(wanted.filter_map(|lease| Some((name.clone(), lease.presence()?.0))));
        });
        holds
    }

    /// Acts on the news that a lock was released by force. `holders` are some of those that had it, and
    /// the store is asked about any others.
    pub(crate) fn forced_release(self: &Arc<Self>, name: &LockName, holders: &[Holder]) {
        // On a quorum the news is one member's, and the holder may still have a majority.
        if self.capabilities == Capabilities::Full {
            self.revoke_holders(name, holders);
        }
        for lease in self.leases_on(name) {
            self.renew(lease, None);
        }
    }

    pub(crate) fn revoke_holders(&self, name: &LockName, holders: &[Holder]) {
        let is_listed = |lease: &Arc<Lease>| {
            holders.contains(&Holder {
                client: self.client,
                serial: lease.serial,
            })
        };
        for lease in self.leases_on(name).into_iter().filter(is_listed) {
            lease.lose("it was released by force");
        }
        self.schedule.scan_now();
    }

    fn leases_on(&self, name: &LockName) -> Vec<Arc<Lease>> {
        self.queues
            .read(name, |queue| queue.leases().cloned().collect())
            .unwrap_or_default()
    }
}
