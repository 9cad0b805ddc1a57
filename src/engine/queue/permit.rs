//! A place in a name's queue that lets its holder deal with the store.

use std::sync::Arc;

use super::state::Queue;
use super::table::Queues;
use crate::engine::fairness::Courtesy;
use crate::engine::readers::ReadGroup;
use crate::engine::request::AcquireError;
use crate::engine::subscription::{Inbox, Subscription};
use crate::engine::taker::Presence;
use crate::error::Error;
use crate::name::LockName;
use crate::store::{Holder, Store};

/// It is counted as asking, then as holding, and then as releasing. Dropping it frees the place.
pub(in crate::engine) struct Permit<T> {
    queues: Arc<Queues<T>>,
    name: LockName,
    stage: Stage,
    has_turn: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// With its number among the refused, once it is one of them.
    Asking(Option<u32>),
    /// The address of its lease in the queue's list.
    Holding(usize),
    Releasing,
}

/// How a name stood when its holder stopped holding.
pub(in crate::engine) struct Demand {
    /// Others in this process wait for it.
    pub(in crate::engine) is_wanted_here: bool,
    pub(in crate::engine) is_contended: bool,
    /// How many releases this process has heard, if it listens.
    pub(in crate::engine) releases_heard: Option<u64>,
}

impl<T> Permit<T> {
    /// The queue must already count it as asking.
    pub(super) fn new(queues: &Arc<Queues<T>>, name: &LockName, has_turn: bool) -> Self {
        Self {
            queues: queues.clone(),
            name: name.clone(),
            stage: Stage::Asking(None),
            has_turn,
        }
    }

    /// An inbox, if this process listens for the name already.
    pub(in crate::engine) fn inbox(&self, holder: Holder, is_exclusive: bool) -> Option<Inbox> {
        self.queues.with(&self.name, |queue| {
            Some(queue.subscription()?.inbox(holder, is_exclusive))
        })
    }

    /// An inbox, on a new subscription if need be.
    pub(in crate::engine) fn listen(
        &self,
        store: &Store,
        holder: Holder,
        is_exclusive: bool,
    ) -> Inbox {
        self.queues.with(&self.name, |queue| {
            if let Some(subscription) = queue.subscription() {
                return subscription.inbox(holder, is_exclusive);
            }
            // The old subscription must leave the store before the new one enters.
            let subscription = &mut queue.contest().subscription;
            *subscription = None;
            subscription
                .insert(Subscription::new(store, &self.name, holder.client))
                .inbox(holder, is_exclusive)
        })
    }

    /// Joins the group of readers that is open, or starts one. Returns it, and the member's position.
    pub(in crate::engine) fn join_readers(
        &self,
        new_holder: impl FnOnce() -> Holder,
    ) -> (Arc<ReadGroup>, i64) {
        self.queues.with(&self.name, |queue| {
            let latest = &mut queue.contest().readers;
            if let Some(group) = latest
                && let Some(position) = group.join()
            {
                return (group.clone(), position);
            }
            (latest.insert(ReadGroup::new(new_holder())).clone(), 0)
        })
    }

    pub(in crate::engine) fn take_courtesy(&self) -> Option<Courtesy> {
        self.queues
            .with(&self.name, |queue| queue.contest.as_mut()?.courtesy.take())
    }

    /// Tells the queue why the store gave no lease, and who waits because of that.
    pub(in crate::engine) fn report_refusal(
        &mut self,
        refusal: &Error,
        presence: impl FnOnce() -> Presence,
    ) {
        self.queues.with(&self.name, |queue| {
            if let Stage::Asking(number @ None) = &mut self.stage {
                *number = Some(queue.list_refused(presence()));
            }
            if matches!(refusal, Error::Busy) {
                queue.is_contended = true;
            }
            if self.has_turn {
                queue.report(Some(refusal.clone()));
            }
        });
    }

    /// Gives everyone in the queue the same answer.
    pub(in crate::engine) fn refuse_all(&self, error: &AcquireError) {
        self.queues
            .with(&self.name, |queue| queue.refuse_all(error));
    }

    /// Lists the lease, which is how the watchdog finds it.
    pub(in crate::engine) fn start_holding(&mut self, lease: &Arc<T>) {
        self.queues.with(&self.name, |queue| {
            self.stage.leave(queue, self.has_turn);
            queue.leases.push(lease.clone());
            if self.has_turn {
                queue.is_turn_holding = true;
                queue.report(None);
            }
        });
        self.stage = Stage::Holding(Arc::as_ptr(lease).addr());
    }

    pub(in crate::engine) fn stop_holding(&mut self) -> Demand {
        let demand = self.queues.with(&self.name, |queue| {
            self.stage.leave(queue, self.has_turn);
            queue.releasing += 1;
            Demand {
                is_wanted_here: queue.waiters() > 0,
                is_contended: queue.is_contended,
                releases_heard: queue.subscription().map(Subscription::releases),
            }
        });
        self.stage = Stage::Releasing;
        demand
    }

    /// Parts the turn from the permit, so that it can end first. `queues` and `name` must be its own.
    pub(in crate::engine) fn split_turn<'a>(
        &mut self,
        queues: &'a Queues<T>,
        name: &'a LockName,
    ) -> Option<Turn<'a, T>> {
        std::mem::take(&mut self.has_turn).then(|| Turn { queues, name })
    }

    /// Notes what a release has shown of other processes.
    pub(in crate::engine) fn report_rivals(&self, has_rivals: bool, courtesy: Option<Courtesy>) {
        self.queues.with(&self.name, |queue| {
            queue.is_contended = has_rivals;
            if courtesy.is_some() {
                queue.contest().courtesy = courtesy;
            }
        });
    }
}

/// Dropping it lets the next in the queue ask the store.
pub(in crate::engine) struct Turn<'a, T> {
    queues: &'a Queues<T>,
    name: &'a LockName,
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        self.queues.with(self.name, Queue::end_turn);
    }
}

impl Stage {
    /// Takes a permit out of this stage's count.
    fn leave<T>(self, queue: &mut Queue<T>, has_turn: bool) {
        match self {
            Self::Asking(refused) => {
                queue.asking -= 1;
                if let Some(number) = refused {
                    queue.contest().refused.remove(&number);
                }
            }
            Self::Releasing => queue.releasing -= 1,
            Self::Holding(address) => {
                let is_ours = |lease: &Arc<T>| Arc::as_ptr(lease).addr() == address;
                if let Some(at) = queue.leases.iter().position(is_ours) {
                    queue.leases.swap_remove(at);
                }
                if has_turn {
                    queue.is_turn_holding = false;
                    queue.report(None);
                }
            }
        }
    }
}

impl<T> Drop for Permit<T> {
    fn drop(&mut self) {
        self.queues.with(&self.name, |queue| {
            self.stage.leave(queue, self.has_turn);
            if self.has_turn {
                queue.end_turn();
            }
        });
    }
}
