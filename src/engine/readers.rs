//! Readers of one process that arrive together, and share one holder in the store.
//!
//! One member at a time asks the store for the whole group. The group closes at the store's first answer,
//! so it has the place in the line that each of its members would have had. On a grant, each member gets
//! a lease of its own, with its own token and the group's holder. The last member to leave releases that.
//!
//! Any member's future may be left unpolled for a while. So a member does not rely on an answer that has
//! gone stale, whether the asker failed to act on it or the member itself is late. It asks alone instead.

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
    /// The store has answered, or the member that was asking has stopped.
    pub(super) changed: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Those that wait or hold. Once this has fallen to zero, nobody joins.
    members: u32,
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

/// What a member does next.
pub(super) enum Next<'a> {
    /// It has the grant with this number.
    Enter(u64, Confirmation),
    Ask(Asking<'a>),
    /// Another member is asking. This is the last refusal that it got, if any.
    Wait(Option<Error>),
    /// It leaves the group, and asks for itself.
    Leave,
}

/// Dropping it lets another member ask, under the same holder and so from the same place.
pub(super) struct Asking<'a>(&'a ReadGroup);

impl ReadGroup {
    /// A group with one member, whose position is 0.
    pub(super) fn new(holder: Holder) -> Arc<Self> {
        let state = State {
            members: 1,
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
        if state.is_closed || state.members == 0 || state.joined == STREAK_HOLDERS {
            return None;
        }
        state.members += 1;
        state.joined += 1;
        Some(state.joined - 1)
    }

    /// Returns whether it was the last, which must release the holder.
    pub(super) fn leave(&self) -> bool {
        let mut state = self.state.lock();
        state.members -= 1;
        state.members == 0
    }

    pub(super) fn has_members(&self) -> bool {
        self.state.lock().members > 0
    }

    pub(super) fn next(&self) -> Next<'_> {
        let mut state = self.state.lock();
        if state.grant.is_none() && !state.has_asker {
            state.has_asker = true;
            return Next::Ask(Asking(self));
        }
        let is_stale = state.answered.is_some_and(|at| at.elapsed() > STALE_AFTER);
        match &state.grant {
            _ if is_stale => Next::Leave,
            Some((number, confirmation)) => Next::Enter(*number, confirmation.clone()),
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
    /// The members are woken as this drops `self`.
    pub(super) fn granted(self, number: u64, confirmation: Confirmation) {
        self.0.state.lock().grant = Some((number, confirmation));
    }
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        self.0.state.lock().has_asker = false;
        self.0.changed.notify_waiters();
    }
}
