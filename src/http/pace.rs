//! How fast a client must send a request's body, so that it cannot hold a lock or memory by stalling.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// Only the time in which the reader waits for the client counts, and not the reader's own work.
const WINDOW: Duration = Duration::from_secs(10);
/// What must arrive in each window while the body costs others something.
pub(super) const LEAST_BYTES: usize = 32 * 1024;

#[derive(Default)]
pub(super) struct Pace {
    /// Set while the reader waits: since when, and the end of the window.
    waiting: Option<(Instant, Pin<Box<Sleep>>)>,
    waited: Duration,
    arrived: usize,
}

impl Pace {
    /// Counts bytes that have arrived. Once there are `least` of them, a new window begins.
    pub(super) fn count(&mut self, bytes: usize, least: usize) {
        if bytes == 0 {
            return;
        }
        if let Some((since, _)) = self.waiting.take() {
            self.waited += since.elapsed();
        }
        self.arrived += bytes;
        if self.arrived >= least {
            *self = Self::default();
        }
    }

    /// Completes if the client is too slow. It is polled while the reader waits for the client.
    pub(super) fn poll_too_slow(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let left = WINDOW.saturating_sub(self.waited);
        let (_, end) = self
            .waiting
            .get_or_insert_with(|| (Instant::now(), Box::pin(sleep(left))));
        end.as_mut().poll(cx)
    }
}
