//! What a store tells the processes that wait for a name. Any signal may be lost, late or repeated.

use smallvec::SmallVec;
use uuid::Uuid;

use super::command::Holder;

/// What one command gives rise to.
pub(crate) type Signals = SmallVec<Signal, 1>;

pub(crate) trait Listener: Send + Sync {
    /// It may be called under the store's own mutexes, so it must be brief and must not call back.
    fn hear(&self, signal: Signal);

    /// The client whose offers it must hear, if it listens for waiters.
    fn client(&self) -> Option<Uuid> {
        None
    }

    /// Takes what a process has [broadcast](super::Backend::broadcast), under the same terms.
    fn receive(&self, _message: &[u8]) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// The subscription is in place. Anything before it was missed.
    Listening,
    /// The subscription is gone, and a new one is needed.
    Closed,
    /// The lock was freed, or was opened to readers, and was not passed to anyone.
    Released,
    Offered(Offer),
    /// The readers whose places are below this number may enter.
    ReadersMayEnter {
        below: u64,
    },
}

/// The lock has been passed to the head of the line, until that place would have lapsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) holder: Holder,
    /// The number of the place that it had.
    pub(crate) place: u64,
    pub(crate) grant: u64,
}
