//! Readers of one process that arrive together, and share one holder in the store.
//!
//! One member at a time asks the store for the whole group. The group closes at the store's first answer,
//! so it has the place in the line that each of its members would have had. On a grant, each member gets
//! a lease of its own, with its own token and the group's holder. The last member to leave releases that.

use std::sync::Arc;

use tokio::sync::Notify;

use super::fairness::STREAK_HOLDERS;
use super::validity::Confirmation;
use crate::error::Error;
use crate::platform::Mutex;
use crate::store::Holder;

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
    refusal: Option<Error>,
    grant: Option<(u64, Confirmation)>,
}

/// What a member does next.
pub(super) enum Next<'a> {
    /// It has the grant with this number.
    Enter(u64, Confirmation),
    Ask(Asking<'a>),
    /// Another member is asking, and has been told this if it has been told anything.
    Wait(Option<Error>),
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
        let is_answered = state.grant.is_some() || state.refusal.is_some();
        if is_answered || state.members == 0 || state.joined == STREAK_HOLDERS {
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
        if let Some((number, confirmation)) = &state.grant {
            Next::Enter(*number, confirmation.clone())
        } else if std::mem::replace(&mut state.has_asker, true) {
            Next::Wait(state.refusal.clone())
        } else {
            Next::Ask(Asking(self))
        }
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
