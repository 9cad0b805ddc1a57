//! Wakes the task that samples the waits, so that it can sleep while nobody waits.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::sync::Notify;

/// It also rings when the engine is dropped.
#[derive(Default)]
pub(crate) struct WaitAlarm {
    is_armed: AtomicBool,
    rang: Notify,
}

impl WaitAlarm {
    /// The next wait that begins rings it.
    pub(crate) fn arm(&self) {
        self.is_armed.store(true, SeqCst);
    }

    pub(super) fn ring(&self) {
        if self.is_armed.load(SeqCst) && self.is_armed.swap(false, SeqCst) {
            self.rang.notify_one();
        }
    }

    pub(crate) async fn rung(&self) {
        self.rang.notified().await;
    }
}
