//! Joining a name's queue, and waiting in it.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::permit::Permit;
use super::state::{Admission, Queue};
use super::table::Queues;
use crate::engine::policy::Policy;
use crate::engine::request::AcquireError;
use crate::engine::taker::Presence;
use crate::error::{Cause, Error};
use crate::name::LockName;

pub(in crate::engine) enum Joined<'a, T> {
    Admitted {
        permit: Permit<T>,
        /// Nobody else is thought to want the name, here or elsewhere.
        is_quiet: bool,
    },
    Queued {
        ticket: Ticket<'a, T>,
        /// The store has failed the one whose turn it is.
        is_store_failing: bool,
    },
}

/// What a ticket's wait ends with.
pub(in crate::engine) enum Served<T> {
    Turn(Permit<T>),
    HandedOver(Arc<T>),
    Refused(AcquireError),
}

/// A place behind the permit that has the turn. Its holder must call [`Self::leave`] before
/// dropping it, since it may have been handed a lease.
pub(in crate::engine) struct Ticket<'a, T> {
    queues: &'a Arc<Queues<T>>,
    name: &'a LockName,
    number: u64,
    /// `None` once it has been served or has left.
    receiver: Option<oneshot::Receiver<Admission<T>>>,
    /// The queue's count when it joined.
    sightings: u32,
}

impl<T> Queues<T> {
    pub(in crate::engine) fn join<'a>(
        self: &'a Arc<Self>,
        name: &'a LockName,
        policy: Policy,
        tries_once: bool,
        max_waiters: usize,
        presence: impl FnOnce() -> Presence,
    ) -> Result<Joined<'a, T>, Error> {
        self.with(name, |queue| {
            let must_queue = policy.takes_turns && queue.is_turn_taken;
            let refusal = if must_queue {
                queue.known_refusal()
            } else {
                None
            };
            if tries_once && let Some(refusal) = refusal {
                return Err(refusal);
            }
            if queue.is_in_use() && queue.waiters() >= max_waiters {
                return Err(Error::TooManyWaiters);
            }
            if must_queue {
                let (number, receiver) = queue.enqueue(policy.hands_over, tries_once, presence());
                let (receiver, sightings) = (Some(receiver), queue.sightings());
                return Ok(Joined::Queued {
                    ticket: Ticket {
                        queues: self,
                        name,
                        number,
                        receiver,
                        sightings,
                    },
                    is_store_failing: matches!(refusal, Some(Error::Unavailable(_))),
                });
            }
            // Until a release is answered, it is not known whether others wait.
            let is_quiet = !queue.is_contended && queue.is_idle();
            queue.asking += 1;
            queue.is_turn_taken |= policy.takes_turns;
            let permit = Permit::new(self, name, policy.takes_turns);
            Ok(Joined::Admitted { permit, is_quiet })
        })
    }
}

impl<T> Ticket<'_, T> {
    /// It can be cancelled.
    pub(in crate::engine) async fn served(&mut self) -> Option<Served<T>> {
        let admission = self.receiver.as_mut()?.await;
        self.receiver = None;
        Some(self.open(admission.ok()?))
    }

    /// Leaves the queue, and returns what it had been given, if anything.
    pub(in crate::engine) fn leave(&mut self) -> Option<Served<T>> {
        let mut receiver = self.receiver.take()?;
        self.queues
            .with(self.name, |queue| queue.withdraw(self.number));
        Some(self.open(receiver.try_recv().ok()?))
    }

    fn open(&self, admission: Admission<T>) -> Served<T> {
        match admission {
            Admission::Turn => Served::Turn(Permit::new(self.queues, self.name, true)),
            Admission::HandedOver(lease) => Served::HandedOver(lease),
            Admission::Refused(error) => Served::Refused(error),
        }
    }

    /// Why it has waited so far, if that is known: the name is busy, or the store is unavailable.
    pub(in crate::engine) fn reason(&self) -> Option<Error> {
        self.queues.with(self.name, |queue| self.reason_in(queue))
    }

    /// Returns the reason. If none is known yet, the ticket is served at the store's next answer.
    pub(in crate::engine) fn stop_waiting(&self) -> Option<Error> {
        self.queues.with(self.name, |queue| {
            let reason = self.reason_in(queue);
            if reason.is_none() {
                queue.stop_waiting(self.number);
            }
            reason
        })
    }

    fn reason_in(&self, queue: &Queue<T>) -> Option<Error> {
        let was_seen_held = queue.sightings() != self.sightings;
        queue
            .known_refusal()
            .or(was_seen_held.then_some(Error::Busy))
    }
}

pub(in crate::engine) fn no_answer() -> Error {
    Error::Unavailable(Cause::new("Redis did not answer within the wait"))
}
