//! How fast a client must send a request's body, so that it cannot hold a lock or memory by stalling.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

const WINDOW: Duration = Duration::from_secs(10);
/// What must arrive in each window while the body costs others something.
pub(super) const LEAST_BYTES: usize = 32 * 1024;

#[derive(Default)]
pub(super) struct Pace {
    /// Runs from when the reader first had to wait, until enough has arrived.
    window: Option<Pin<Box<Sleep>>>,
    arrived: usize,
}

impl Pace {
    /// Counts bytes that have arrived. Once there are `least` of them, the window is over.
    pub(super) fn count(&mut self, bytes: usize, least: usize) {
        self.arrived += bytes;
        if self.arrived >= least {
            *self = Self::default();
        }
    }

    /// Completes if the client is too slow. It is polled while the reader waits for the client.
    pub(super) fn poll_too_slow(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let window = self.window.get_or_insert_with(|| Box::pin(sleep(WINDOW)));
        window.as_mut().poll(cx)
    }
}
