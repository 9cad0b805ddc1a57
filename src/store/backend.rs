//! What the in-memory store, a Redis deployment and a quorum have in common.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::command::{Command, Failure, Outcome, Reply};
use super::listing::Page;
use super::signal::Listener;
use crate::error::{Cause, Error};
use crate::name::LockName;

/// The most commands that a backend sends to one server at once. It keeps a script call to a few
/// milliseconds.
pub(crate) const BATCH_SIZE: usize = 512;
/// How many full batches may be on their way to one server.
pub(crate) const BATCHES_IN_FLIGHT: usize = 4;

pub(crate) trait Backend: Send + Sync + 'static {
    /// Queues a command, and answers once, within a bounded time, perhaps before returning.
    /// Commands on one name run in order, unless one has to be sent again or is a large record.
    /// Answers come in any order.
    fn submit(&self, command: Command, reply: Reply);

    /// Has `listener` hear the signals of `name`, in place of any earlier listener.
    fn watch(&self, name: &LockName, listener: Arc<dyn Listener>);

    fn unwatch(&self, name: &LockName);

    /// Whether other processes may use it too, and can be reached by a broadcast.
    fn is_shared(&self) -> bool {
        false
    }

    /// The number of the Redis database.
    fn database(&self) -> i64 {
        0
    }

    /// Sends a JSON object to the listeners that watch `channel`, and returns how many there are.
    fn broadcast<'a>(
        &'a self,
        _channel: &'a LockName,
        _message: &'a [u8],
    ) -> BoxFuture<'a, Result<usize, Cause>> {
        Box::pin(async { Err(Cause::new("no other process shares this store")) })
    }

    /// One page of the held locks, from an empty cursor or from the last page's.
    fn list<'a>(&'a self, cursor: &'a str) -> BoxFuture<'a, Result<Page, Error>>;

    /// Whether locks can be granted, as last seen.
    fn health(&self) -> Result<(), Cause>;

    /// Whether its tasks have ended with their runtime, so that no command can work again.
    fn has_stopped(&self) -> bool {
        false
    }

    /// Whether every replica acknowledges writes.
    fn replication(&self) -> Result<(), Cause> {
        Ok(())
    }

    /// As [`Self::health`], but only of the server that has `name`.
    fn health_for(&self, _name: &LockName) -> Result<(), Cause> {
        self.health()
    }

    /// Since when and why `name` cannot be granted, unless it can or that is about to end.
    fn outage(&self, _name: &LockName) -> Option<(Instant, Cause)> {
        None
    }

    /// A small number for the server that has `name`. One shard can be slow while the others are not.
    fn shard(&self, _name: &LockName) -> usize {
        0
    }

    /// Whether a grant's number is above those of the earlier grants of this other name too.
    fn shares_counter(&self, _name: &LockName, _other: &LockName) -> bool {
        true
    }

    /// Whether a release is still on its way.
    fn owes_releases(&self) -> bool {
        false
    }

    /// The time by which periodic jobs are due. A store that serves tests has it follow tokio's clock.
    fn unix_time(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::Full
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Capabilities {
    Full,
    /// Independent servers cannot agree on a line, so there are only plain locks and claims. Each
    /// member signals each release, and a holder that is refused is released and cannot ask again.
    Quorum {
        members: u64,
    },
}

/// Submits a command now, and returns its outcome later.
pub(crate) fn call(
    backend: &dyn Backend,
    command: Command,
) -> impl Future<Output = Outcome> + use<> {
    let (sender, receiver) = oneshot::channel();
    backend.submit(command, Reply::Waiter(sender));
    async { receiver.await.unwrap_or(Err(Failure::Stopped)) }
}
