//! One name's queue, as plain data. `T` is the lease.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use smallvec::SmallVec;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::engine::fairness::Courtesy;
use crate::engine::readers::ReadGroup;
use crate::engine::request::AcquireError;
use crate::engine::subscription::Subscription;
use crate::engine::taker::Presence;
use crate::error::Error;

/// What ends a wait in the queue.
pub(super) enum Admission<T> {
    Turn,
    HandedOver(Arc<T>),
    Refused(AcquireError),
}

pub(in crate::engine) struct Queue<T> {
    /// Each permit is counted in exactly one of these three.
    pub(super) asking: u32,
    pub(super) leases: SmallVec<Arc<T>, 1>,
    pub(super) releasing: u32,
    /// One permit has the turn. Nobody is queued unless this is set.
    pub(super) is_turn_taken: bool,
    /// The permit with the turn belongs to a lease.
    pub(super) is_turn_holding: bool,
    /// Another process is thought to want the name.
    pub(super) is_contended: bool,
    /// Most names never need this part.
    pub(super) contest: Option<Box<Contest<T>>>,
}

pub(super) struct Contest<T> {
    waiting: BTreeMap<u64, Queued<T>>,
    /// Those who stay only until the name is known to be held.
    trying_once: BTreeSet<u64>,
    next_ticket: u64,
    /// The permits that the store has refused, by a number of their own.
    pub(super) refused: BTreeMap<u32, Presence>,
    next_refused: u32,
    /// The store's last word to a permit with the turn, unless that was a grant.
    pub(super) refusal: Option<Error>,
    /// Counts the times that the name was seen to be held.
    sightings: u32,
    pub(super) subscription: Option<Subscription>,
    /// The latest group of readers, which may still be open.
    pub(super) readers: Option<Arc<ReadGroup>>,
    pub(super) courtesy: Option<Courtesy>,
    /// When the queue was last found idle. It is set while the queue is on its shard's idle list.
    pub(super) idle_since: Option<Instant>,
}

struct Queued<T> {
    takes_hand_over: bool,
    presence: Presence,
    sender: oneshot::Sender<Admission<T>>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            asking: 0,
            leases: SmallVec::new(),
            releasing: 0,
            is_turn_taken: false,
            is_turn_holding: false,
            is_contended: false,
            contest: None,
        }
    }
}

impl<T> Queue<T> {
    pub(super) fn contest(&mut self) -> &mut Contest<T> {
        self.contest.get_or_insert_with(|| {
            Box::new(Contest {
                waiting: BTreeMap::new(),
                trying_once: BTreeSet::new(),
                next_ticket: 0,
                refused: BTreeMap::new(),
                next_refused: 0,
                refusal: None,
                sightings: 0,
                subscription: None,
                readers: None,
                courtesy: None,
                idle_since: None,
            })
        })
    }

    pub(in crate::engine) fn leases(&self) -> impl Iterator<Item = &Arc<T>> {
        self.leases.iter()
    }

    /// Those who are queued, and those whom the store has refused.
    pub(in crate::engine) fn waits(&self) -> impl Iterator<Item = &Presence> {
        self.contest.iter().flat_map(|contest| {
            let queued = contest.waiting.values().map(|queued| &queued.presence);
            contest.refused.values().chain(queued)
        })
    }

    /// Returns its number in [`Contest::refused`].
    pub(super) fn list_refused(&mut self, presence: Presence) -> u32 {
        let contest = self.contest();
        contest.next_refused = contest.next_refused.wrapping_add(1);
        contest.refused.insert(contest.next_refused, presence);
        contest.next_refused
    }

    pub(super) fn queued(&self) -> usize {
        self.contest
            .as_ref()
            .map_or(0, |contest| contest.waiting.len())
    }

    pub(super) fn waiters(&self) -> usize {
        self.queued() + self.asking as usize
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.waiters() > 0 || !self.leases.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.is_in_use() && self.releasing == 0 && !self.is_turn_taken
    }

    /// Its subscription, unless it has none that works.
    pub(super) fn subscription(&self) -> Option<&Subscription> {
        self.contest
            .as_ref()?
            .subscription
            .as_ref()
            .filter(|subscription| !subscription.is_closed())
    }

    pub(super) fn sightings(&self) -> u32 {
        self.contest.as_ref().map_or(0, |contest| contest.sightings)
    }

    /// What a waiter behind the turn would be told now, if that is known.
    pub(super) fn known_refusal(&self) -> Option<Error> {
        if self.is_turn_holding {
            return Some(Error::Busy);
        }
        self.contest.as_ref()?.refusal.clone()
    }

    /// Returns the waiter's number, and where it will be answered.
    pub(super) fn enqueue(
        &mut self,
        takes_hand_over: bool,
        tries_once: bool,
        presence: Presence,
    ) -> (u64, oneshot::Receiver<Admission<T>>) {
        let (sender, receiver) = oneshot::channel();
        let contest = self.contest();
        let number = contest.next_ticket;
        contest.next_ticket += 1;
        contest.waiting.insert(
            number,
            Queued {
                takes_hand_over,
                presence,
                sender,
            },
        );
        if tries_once {
            contest.trying_once.insert(number);
        }
        (number, receiver)
    }

    /// Has a waiter answered as soon as the store next answers.
    pub(super) fn stop_waiting(&mut self, number: u64) {
        let contest = self.contest();
        if contest.waiting.contains_key(&number) {
            contest.trying_once.insert(number);
        }
    }

    pub(super) fn withdraw(&mut self, number: u64) -> Option<oneshot::Sender<Admission<T>>> {
        let contest = self.contest.as_mut()?;
        contest.trying_once.remove(&number);
        Some(contest.waiting.remove(&number)?.sender)
    }

    /// A ticket withdraws before it drops its receiver, so every answer arrives.
    fn answer(&mut self, number: u64, admission: Admission<T>) {
        if let Some(sender) = self.withdraw(number) {
            _ = sender.send(admission);
        }
    }

    fn front(&self) -> Option<(u64, &Queued<T>)> {
        let (number, queued) = self.contest.as_ref()?.waiting.first_key_value()?;
        Some((*number, queued))
    }

    /// Gives the turn to the next waiter, or frees it.
    pub(super) fn end_turn(&mut self) {
        if let Some((number, _)) = self.front() {
            self.asking += 1;
            return self.answer(number, Admission::Turn);
        }
        self.is_turn_taken = false;
        if let Some(contest) = &mut self.contest {
            contest.refusal = None;
        }
    }

    /// Notes what the store told the permit with the turn, and passes it to those who try once.
    pub(super) fn report(&mut self, refusal: Option<Error>) {
        if self.contest.is_none() && refusal.is_none() {
            return;
        }
        let contest = self.contest();
        if !matches!(refusal, Some(Error::Unavailable(_))) {
            contest.sightings = contest.sightings.wrapping_add(1);
        }
        contest.refusal = refusal;
        while let Some(&number) = self.contest().trying_once.first()
            && let Some(refusal) = self.known_refusal()
        {
            self.answer(number, Admission::Refused(refusal.into()));
        }
    }

    pub(super) fn refuse_all(&mut self, error: &AcquireError) {
        while let Some((number, _)) = self.front() {
            self.answer(number, Admission::Refused(error.clone()));
        }
    }

    /// Gives the lease to the next waiter, if that one can take it and `prepare` agrees.
    pub(super) fn hand_over(&mut self, lease: &Arc<T>, prepare: impl FnOnce() -> bool) -> bool {
        let Some((number, heir)) = self.front() else {
            return false;
        };
        if !heir.takes_hand_over || !prepare() {
            return false;
        }
        self.answer(number, Admission::HandedOver(lease.clone()));
        true
    }
}
