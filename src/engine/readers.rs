//! Readers of one process that arrive together, and share one holder in the store.
//!
//! One member at a time asks the store for the whole group. The group closes at the store's first answer,
//! so it has the place in the line that each of its members would have had. On a grant, each member gets
//! a lease of its own, with its own token and the group's holder. The last member to leave releases that.
//!
//! Any member's future may be left unpolled for a while. So a member does not rely on an answer that has
//! gone stale, whether the asker failed to act on it or the member itself is late. It asks alone instead.
//! Once the asker has entered, members that do not follow are expelled, so that they do not keep the holder.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::fairness::STREAK_HOLDERS;
use super::validity::Confirmation;
use crate::error::Error;
use crate::platform::Mutex;
use crate::store::Holder;

/// An asker that is being polled asks again sooner than this after each answer.
pub(super) const STALE_AFTER: Duration = Duration::from_secs(1);

pub(super) struct ReadGroup {
    pub(super) holder: Holder,
    /// The store has answered, the member that was asking has stopped, or the last member has entered.
    pub(super) changed: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The members that have yet to enter. Once this and `holding` are both zero, nobody joins.
    waiting: u32,
    /// The members that have entered, and whose leases have not ended.
    holding: u32,
    /// Set once the members that were late for the grant have been expelled.
    has_expelled: bool,
    /// How many have ever joined.
    joined: i64,
    has_asker: bool,
    /// The store has answered at least once, so nobody joins.
    is_closed: bool,
    /// When the store last answered, unless it has been asked again since.
    answered: Option<Instant>,
    refusal: Option<Error>,
    grant: Option<(u64, Confirmation)>,
}

impl State {
    fn has_members(&self) -> bool {
        self.waiting > 0 || self.holding > 0
    }

    fn enter(&mut self) {
        self.waiting -= 1;
        self.holding += 1;
    }
}

/// What a member does next.
pub(super) enum Next<'a> {
    /// It has the grant with this number.
    Enter(u64, Confirmation),
    Ask(Asking<'a>),
    /// Another member is asking. This is the last refusal that it got, if any.
    Wait(Option<Error>),
    /// The asker is overdue in acting on the store's answer.
    Stalled,
    /// It is late for the grant, so it leaves the group and asks for itself.
    Leave,
}

/// Dropping it lets another member ask, under the same holder and so from the same place.
pub(super) struct Asking<'a>(&'a ReadGroup);

impl ReadGroup {
    /// A group with one member, whose position is 0.
    pub(super) fn new(holder: Holder) -> Arc<Self> {
        let state = State {
            waiting: 1,
            joined: 1,
            ..State::default()
        };
        Arc::new(Self {
            holder,
            changed: Notify::new(),
            state: Mutex::new(state),
        })
    }

    /// Returns the new member's position, which tells its token from the others', unless the group is closed.
    pub(super) fn join(&self) -> Option<i64> {
        let mut state = self.state.lock();
        if state.is_closed || !state.has_members() || state.joined == STREAK_HOLDERS {
            return None;
        }
        state.waiting += 1;
        state.joined += 1;
        Some(state.joined - 1)
    }

    /// Removes a member that has entered. Returns whether it was the last, which must release the holder.
    pub(super) fn leave(&self) -> bool {
        let mut state = self.state.lock();
        state.holding -= 1;
        !state.has_members()
    }

    /// Removes a member that has not entered, and returns the same as [`Self::leave`].
    pub(super) fn give_up(&self) -> bool {
        let mut state = self.state.lock();
        if state.has_expelled {
            return false;
        }
        state.waiting -= 1;
        !state.has_members()
    }

    /// Removes all that have not entered, and returns the same as [`Self::leave`]. It is only for a group
    /// that has its grant.
    pub(super) fn expel_waiting(&self) -> bool {
        let mut state = self.state.lock();
        state.has_expelled = true;
        std::mem::take(&mut state.waiting) > 0 && state.holding == 0
    }

    pub(super) fn has_members(&self) -> bool {
        self.state.lock().has_members()
    }

    pub(super) fn has_waiting(&self) -> bool {
        self.state.lock().waiting > 0
    }

    pub(super) fn next(&self) -> Next<'_> {
        let mut state = self.state.lock();
        if state.grant.is_none() && !state.has_asker {
            state.has_asker = true;
            return Next::Ask(Asking(self));
        }
        let is_stale = state.answered.is_some_and(|at| at.elapsed() > STALE_AFTER);
        match state.grant.clone() {
            Some(_) if is_stale || state.has_expelled => Next::Leave,
            Some((number, confirmation)) => {
                state.enter();
                if state.waiting == 0 {
                    drop(state);
                    self.changed.notify_waiters();
                }
                Next::Enter(number, confirmation)
            }
            None if is_stale => Next::Stalled,
            None => Next::Wait(state.refusal.clone()),
        }
    }

    pub(super) fn asked(&self) {
        self.state.lock().answered = None;
    }

    /// This is called on the store's task, so it happens even if the asker is not being polled.
    pub(super) fn answered(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.answered = Some(Instant::now());
    }

    pub(super) fn refusal(&self) -> Option<Error> {
        self.state.lock().refusal.clone()
    }

    /// The members are woken only if it is news, since the asker polls.
    pub(super) fn refused(&self, refusal: &Error) {
        let before = self.state.lock().refusal.replace(refusal.clone());
        if !matches!((before, refusal), (Some(Error::Busy), Error::Busy)) {
            self.changed.notify_waiters();
        }
    }
}

impl Asking<'_> {
    /// The asker enters. The other members are woken as this drops `self`.
    pub(super) fn granted(self, number: u64, confirmation: Confirmation) {
        let mut state = self.0.state.lock();
        state.grant = Some((number, confirmation));
        state.enter();
    }
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        self.0.state.lock().has_asker = false;
        self.0.changed.notify_waiters();
    }
}
