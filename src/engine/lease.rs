//! One grant from the store, from the moment that it is made until it is released.
//!
//! ```text
//!         runs out, or the store no longer has it
//!   Live ─────────────────────────────────────────▶ Lost
//!    │ released                                      │ released, or evicted a moment later
//!    └────────────────────▶ Ended ◀──────────────────┘
//! ```
//!
//! A live lease whose deadline has passed is lost too, though the watchdog has yet to say so.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use super::fairness::Streak;
use super::policy::{Policy, Purpose};
use super::queue::Permit;
use super::readers::ReadGroup;
use super::taker::{Presence, Taker};
use super::validity::{Confirmation, Validity, margin};
use crate::backoff::Backoff;
use crate::kind::Kind;
use crate::name::LockName;
use crate::platform::Mutex;
use crate::store::{Holder, LeaseSpec};

/// The longest pause after a renewal has failed. A short lease has a shorter one.
const MAX_RENEWAL_PAUSE: Duration = Duration::from_millis(500);

/// What a lease is made from.
pub(super) struct Grant {
    pub(super) spec: LeaseSpec,
    pub(super) purpose: Purpose,
    pub(super) policy: Policy,
    pub(super) is_fixed: bool,
    pub(super) streak: Streak,
    pub(super) confirmation: Confirmation,
    pub(super) group: Option<Arc<ReadGroup>>,
}

pub(crate) struct Lease {
    pub(crate) name: LockName,
    pub(crate) purpose: Purpose,
    pub(super) serial: u64,
    pub(super) ttl: Duration,
    pub(super) policy: Policy,
    /// It is never extended.
    pub(super) is_fixed: bool,
    /// The readers with which it shares its serial.
    pub(super) group: Option<Arc<ReadGroup>>,
    /// Its taker's [party](Taker::party), or 0. It is outside the mutex so that one lease
    /// is found quickly among many readers'.
    party: AtomicU64,
    state: Mutex<State>,
}

struct State {
    phase: Phase,
    kind: Kind,
    streak: Streak,
    validity: Validity,
    /// The end of a request's longest hold.
    hold_until: Option<Instant>,
    is_renewing: bool,
    /// It is a claim whose work is done. Even once it is lost, the store may still have it, and a
    /// release would let a duplicate in ahead of the record.
    awaits_record: bool,
    /// Whoever has it at present, and since when.
    taker: Option<(Taker, Instant)>,
    /// The queue lists the lease until `end` takes this. So dropping a lease releases nothing.
    permit: Option<Permit<Lease>>,
    /// Most leases never need this part.
    extras: Option<Box<Extras>>,
}

#[derive(Default)]
struct Extras {
    /// Set while the last renewal has failed.
    retry: Option<Retry>,
    pass: Option<IssuedPass>,
    /// A guest's turn among the guests of its pass. The guest is lost if this is.
    seat: Option<Arc<Lease>>,
}

struct Retry {
    backoff: Backoff,
    at: Instant,
    /// The reconnect epoch at the failure. A new one ends the pause.
    epoch: u32,
}

/// One name's entry in a pass, and the holder that stands for it in the store.
#[derive(Clone)]
pub(super) struct IssuedPass {
    pub(super) holder: Holder,
    pub(super) text: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Live,
    /// The owner has been told, and has a moment to stop.
    Lost,
    Ended,
}

/// What the watchdog must do about a lease.
pub(super) enum Chore {
    Renew,
    Lose(&'static str),
    Evict,
    /// End it in this process, and send no release.
    EndLocally,
}

/// What is needed to release a lease.
pub(super) struct Remains {
    pub(super) kind: Kind,
    pub(super) permit: Permit<Lease>,
    pub(super) pass: Option<Holder>,
    pub(super) seat: Option<Arc<Lease>>,
}

impl State {
    fn deadline(&self) -> Instant {
        let safe_until = self.validity.safe_until();
        self.hold_until
            .map_or(safe_until, |end| end.min(safe_until))
    }

    fn is_live(&self, now: Instant) -> bool {
        self.phase == Phase::Live
            && now < self.deadline()
            && self.seat().is_none_or(|seat| !seat.is_lost(now))
    }

    fn seat(&self) -> Option<&Arc<Lease>> {
        self.extras.as_ref()?.seat.as_ref()
    }

    fn pass(&self) -> Option<Holder> {
        Some(self.extras.as_ref()?.pass.as_ref()?.holder)
    }
}

impl Lease {
    /// Makes the lease and lists it in its queue.
    pub(super) fn new(grant: Grant, mut permit: Permit<Self>) -> Arc<Self> {
        let state = State {
            phase: Phase::Live,
            kind: grant.spec.kind,
            streak: grant.streak,
            validity: Validity::new(grant.confirmation),
            hold_until: None,
            is_renewing: false,
            awaits_record: false,
            taker: None,
            permit: None,
            extras: None,
        };
        let lease = Arc::new(Self {
            name: grant.spec.name,
            purpose: grant.purpose,
            serial: grant.spec.holder.serial,
            ttl: grant.spec.ttl,
            policy: grant.policy,
            is_fixed: grant.is_fixed,
            group: grant.group,
            party: AtomicU64::new(0),
            state: Mutex::new(state),
        });
        permit.start_holding(&lease);
        lease.state.lock().permit = Some(permit);
        lease
    }

    pub(crate) fn is_lost(&self, now: Instant) -> bool {
        !self.state.lock().is_live(now)
    }

    pub(super) fn is_renewing(&self) -> bool {
        self.state.lock().is_renewing
    }

    /// Whether it has ended, and neither a record nor another reader relies on `holder`, which is its
    /// own or its pass's.
    pub(super) fn is_done_with(&self, holder: Holder) -> bool {
        let is_shared = |group: &Arc<ReadGroup>| group.holder == holder && group.has_members();
        let state = self.state.lock();
        state.phase == Phase::Ended
            && !state.awaits_record
            && !self.group.as_ref().is_some_and(is_shared)
    }

    pub(crate) fn set_awaits_record(&self, awaits_record: bool) {
        self.state.lock().awaits_record = awaits_record;
    }

    /// Whether a request holds it, rather than a job.
    pub(super) fn is_held_by_request(&self) -> bool {
        self.state.lock().hold_until.is_some()
    }

    /// Its kind and token, unless it is lost.
    pub(crate) fn current(&self) -> Option<(Kind, i64)> {
        let state = self.state.lock();
        state
            .is_live(Instant::now())
            .then_some((state.kind, state.streak.fence))
    }

    /// Its token and where it was taken, if `task` took it as a job. A request's hold ends by itself.
    pub(super) fn taken_by(&self, task: u64) -> Option<(i64, &'static Location<'static>)> {
        if self.party.load(Relaxed) != task {
            return None;
        }
        let state = self.state.lock();
        Some((state.streak.fence, state.taker.as_ref()?.0.call_site))
    }

    pub(super) fn party(&self) -> u64 {
        self.party.load(Relaxed)
    }

    pub(super) fn held_since(&self) -> Option<Instant> {
        Some(self.state.lock().taker.as_ref()?.1)
    }

    /// Its holder, and when the lease ends unless it is renewed.
    pub(super) fn presence(&self) -> Option<(Presence, Instant)> {
        let state = self.state.lock();
        let (taker, since) = state.taker.clone()?;
        let kind = state.kind;
        Some((Presence { taker, kind, since }, state.validity.end))
    }

    /// The time to ask the store for in a renewal. A fixed lease asks only for what it has left.
    pub(super) fn renewal_ttl(&self) -> Duration {
        if !self.is_fixed {
            return self.ttl;
        }
        let end = self.state.lock().validity.end;
        end.saturating_duration_since(Instant::now()) + margin(self.ttl)
    }

    /// Starts a holder's hold, unless the lease is lost. Returns its token, and when the watchdog
    /// must next look.
    pub(super) fn adopt(
        &self,
        taker: Taker,
        longest_hold: Option<Duration>,
    ) -> Option<(i64, Instant)> {
        let mut state = self.state.lock();
        let now = Instant::now();
        if !state.is_live(now) {
            return None;
        }
        let seat_review = match state.seat() {
            Some(seat) => Some(seat.adopt(taker.clone(), longest_hold)?.1),
            None => None,
        };
        self.party.store(taker.party, Relaxed);
        state.taker = Some((taker, now));
        state.hold_until = longest_hold.map(|longest| now + longest);
        let review = self.next_review(&state);
        Some((
            state.streak.fence,
            seat_review.map_or(review, |seat| seat.min(review)),
        ))
    }

    /// Gives its holder the whole of the longest hold again.
    pub(crate) fn restart_hold(&self, longest_hold: Duration) {
        let mut state = self.state.lock();
        let now = Instant::now();
        if state.is_live(now) {
            state.hold_until = Some(now + longest_hold);
        }
    }

    /// Moves on to the next holder's token, if the lease may be handed over.
    pub(super) fn prepare_hand_over(&self) -> bool {
        let mut state = self.state.lock();
        let now = Instant::now();
        // A guest may still be inside a lease that has issued a pass.
        if state.pass().is_some() || !state.is_live(now) || !state.streak.advance(now) {
            return false;
        }
        state.taker = None;
        true
    }

    /// Gives the holder a greater token, from which any hand-overs count on.
    pub(crate) fn raise_fence(&self, fence: i64) {
        self.state.lock().streak.fence = fence;
    }

    /// Sees to it that the next holder gets its token from the store.
    pub(crate) fn end_streak(&self) {
        self.state.lock().streak.end();
    }

    /// Makes a write lease a read lease, unless a pass may have let in other writers.
    pub(super) fn downgrade(&self) -> bool {
        let mut state = self.state.lock();
        let is_sole_writer =
            self.policy.downgrades && state.kind.is_exclusive() && state.pass().is_none();
        if !is_sole_writer || !state.is_live(Instant::now()) {
            return false;
        }
        state.kind = Kind::Read;
        true
    }

    /// The lease's kind and its one pass, made on first use, unless the lease is lost.
    pub(super) fn pass(&self, make: impl FnOnce(Kind) -> IssuedPass) -> Option<(Kind, IssuedPass)> {
        let mut state = self.state.lock();
        if !state.is_live(Instant::now()) {
            return None;
        }
        let kind = state.kind;
        let pass = state
            .extras
            .get_or_insert_default()
            .pass
            .get_or_insert_with(|| make(kind));
        Some((kind, pass.clone()))
    }

    /// Returns the seat if the lease has ended, and so cannot release it.
    pub(super) fn attach_seat(&self, seat: Arc<Self>) -> Option<Arc<Self>> {
        let mut state = self.state.lock();
        if state.phase == Phase::Ended {
            return Some(seat);
        }
        state.extras.get_or_insert_default().seat = Some(seat);
        None
    }

    /// Returns the kind and the pass to renew, unless the lease has been lost or has ended.
    pub(super) fn start_renewal(&self) -> Option<(Kind, Option<Holder>)> {
        let mut state = self.state.lock();
        state.is_renewing = true;
        (state.phase == Phase::Live).then(|| (state.kind, state.pass()))
    }

    /// Ends a renewal that got no answer. `epoch` is the one in which it was sent.
    pub(super) fn renewal_failed(&self, epoch: u32) {
        let mut state = self.state.lock();
        state.is_renewing = false;
        let retry = &mut state.extras.get_or_insert_default().retry;
        let mut backoff = retry
            .as_ref()
            .map_or_else(Backoff::default, |retry| retry.backoff);
        let at = Instant::now() + backoff.next(MAX_RENEWAL_PAUSE.min(self.ttl / 12));
        *retry = Some(Retry { backoff, at, epoch });
    }

    /// Ends a renewal that worked.
    pub(super) fn renewed(&self, confirmation: Confirmation) {
        let mut state = self.state.lock();
        state.is_renewing = false;
        if let Some(extras) = &mut state.extras {
            extras.retry = None;
        }
        // A lease that anyone may have seen as lost stays lost.
        if !state.is_live(Instant::now()) {
            return;
        }
        let end = state.validity.end;
        state.validity.extend(confirmation);
        if self.is_fixed {
            state.validity.end = end;
        }
    }

    pub(crate) fn lose(&self, why: &'static str) {
        let mut state = self.state.lock();
        if state.phase != Phase::Live {
            return;
        }
        state.phase = Phase::Lost;
        state.validity.end = Instant::now();
        let taker = state.taker.take();
        drop(state);
        if let Some(owner) = taker.and_then(|(taker, _)| taker.owner.upgrade()) {
            owner.lease_lost();
        }
        tracing::warn!(name = ?self.name, why, "lost a lock");
    }

    /// Returns something for exactly one caller, who must then release the lease.
    pub(super) fn end(&self) -> Option<Remains> {
        let mut state = self.state.lock();
        let permit = state.permit.take()?;
        state.phase = Phase::Ended;
        Some(Remains {
            kind: state.kind,
            permit,
            pass: state.pass(),
            seat: state.extras.take().and_then(|extras| extras.seat),
        })
    }

    /// A lease is renewed when two thirds of it are left, or sooner.
    fn renewal_due(&self, state: &State) -> Option<Instant> {
        if self.is_fixed {
            return None;
        }
        let due = state
            .validity
            .end
            .checked_sub(self.ttl * 2 / 3 - margin(self.ttl));
        Some(due.unwrap_or_else(Instant::now))
    }

    /// How often a lease is looked at while its renewal is under way, and how long its holder has
    /// to stop after a loss.
    fn pause(&self) -> Duration {
        margin(self.ttl).min(Duration::from_millis(100))
    }

    fn next_review(&self, state: &State) -> Instant {
        let deadline = state.deadline();
        match self.renewal_due(state) {
            _ if state.is_renewing => deadline.min(Instant::now() + self.pause()),
            Some(due) => deadline.min(due),
            None => deadline,
        }
    }

    /// What to do now, and when to look again. What falls due soon is done early, so that leases
    /// gather into rounds.
    pub(super) fn review(&self, now: Instant, epoch: u32) -> (Option<Chore>, Option<Instant>) {
        let mut state = self.state.lock();
        let (deadline, pause) = (state.deadline(), self.pause());
        match state.phase {
            Phase::Ended => (None, None),
            Phase::Lost if now >= state.validity.end + pause => {
                let chore = if state.awaits_record {
                    Chore::EndLocally
                } else {
                    Chore::Evict
                };
                (Some(chore), Some(now + pause))
            }
            Phase::Lost => (None, Some(state.validity.end + pause)),
            Phase::Live if now + pause / 16 >= deadline => (
                Some(Chore::Lose(self.reason_for_loss(&state))),
                Some(now + pause),
            ),
            Phase::Live => {
                let is_due = state.validity.epoch != epoch
                    || self
                        .renewal_due(&state)
                        .is_some_and(|due| now + self.ttl / 12 >= due);
                if !is_due || state.is_renewing {
                    return (None, Some(self.next_review(&state)));
                }
                let retry = state
                    .extras
                    .as_ref()
                    .and_then(|extras| extras.retry.as_ref());
                let is_pausing = retry.is_some_and(|retry| now < retry.at && retry.epoch == epoch);
                state.is_renewing = !is_pausing;
                (
                    state.is_renewing.then_some(Chore::Renew),
                    Some(deadline.min(now + pause)),
                )
            }
        }
    }

    fn reason_for_loss(&self, state: &State) -> &'static str {
        let deadline = state.deadline();
        if state.hold_until == Some(deadline) {
            "it was held for longer than the maximum hold time, `longest_hold`"
        } else if deadline < state.validity.end {
            "a replica of Redis lacks it, and the master could not be confirmed for 3 s"
        } else if self.is_fixed {
            "its fixed lease ended"
        } else {
            "it could not be renewed in time"
        }
    }
}
