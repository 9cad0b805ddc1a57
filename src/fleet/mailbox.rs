//! The two channels that a process listens to: one for the whole fleet, and one of its own for answers.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{Notify, mpsc};

use crate::name::{LockName, RESERVED};
use crate::store::{Backend, Listener, Signal};

/// Messages past this many are dropped until the process has caught up.
const CAPACITY: usize = 1024;

pub(super) struct Mailbox {
    sender: mpsc::Sender<Bytes>,
    /// A subscription is gone, and new ones are needed.
    pub(super) closed: Notify,
}

/// Pub/sub ignores databases, so the channel names the one in use. Its hash tag keeps all of these
/// channels on one node of a cluster.
pub(super) fn fleet_channel(store: &dyn Backend) -> LockName {
    format!("{RESERVED}{{fleet}}:{}", store.database()).into()
}

pub(super) fn own_channel(store: &dyn Backend, client: &str) -> LockName {
    format!("{}:{client}", fleet_channel(store)).into()
}

impl Mailbox {
    pub(super) fn new() -> (Arc<Self>, mpsc::Receiver<Bytes>) {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        let closed = Notify::new();
        (Arc::new(Self { sender, closed }), receiver)
    }

    pub(super) fn listen(self: &Arc<Self>, store: &dyn Backend, client: &str) {
        store.watch(&own_channel(store, client), self.clone());
        store.watch(&fleet_channel(store), self.clone());
    }
}

impl Listener for Mailbox {
    fn hear(&self, signal: Signal) {
        if signal == Signal::Closed {
            self.closed.notify_one();
        }
    }

    fn receive(&self, message: &[u8]) {
        _ = self.sender.try_send(Bytes::copy_from_slice(message));
    }
}
