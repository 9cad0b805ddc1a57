//! One master, and the connections to it.
//!
//! | Connection | Opened | Carries |
//! |---|---|---|
//! | main | always | locks and small records, by a [`writer`]; the [`monitor`]'s checks |
//! | side | if it may have replicas | the monitor's `WAIT` |
//! | bulk | for the first large record | large records, by a second writer |
//! | pub/sub | for the first waiter, or if it has the fleet's channel | the [`subscriber`]'s channels |

mod backlog;
mod handshake;
mod monitor;
mod reconnect;
mod replicas;
mod server;
mod standing;
mod subscriber;
mod writer;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use deadpool_redis::redis::cluster_routing::Slot;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::reconnect::Keeper;
use self::server::Server;
pub(super) use self::server::{Dispatcher, Redirect};
pub(super) use self::standing::Origin;
use self::subscriber::Subscriber;
use self::writer::Writer;
use super::connect::Connection;
use super::context::Context;
use super::endpoint::Endpoint;
use super::protocol::call::Call;
use super::safety::authority::Support;
use crate::error::{Cause, ConnectError};

/// The handle to a master. Dropping it ends its tasks, and hands back whatever is unanswered.
pub(super) struct Node {
    locks: mpsc::UnboundedSender<Call>,
    bulk: mpsc::UnboundedSender<Call>,
    server: Arc<Server>,
    pub(super) subscriber: Subscriber,
}

impl Node {
    /// On a cluster, `served_slot` is a slot that the node serves.
    pub(super) fn start(
        context: Arc<Context>,
        endpoint: Endpoint,
        origin: Origin,
        served_slot: Option<Slot>,
        dispatcher: Weak<dyn Dispatcher>,
    ) -> Self {
        let server = Arc::new(Server::new(context, endpoint, origin));
        server.standing.lock().served_slot = served_slot;
        // The engine's limits bound what can be submitted, and a broken link empties these queues.
        let (locks, lock_queue) = mpsc::unbounded_channel();
        let (bulk, bulk_queue) = mpsc::unbounded_channel();
        let keeper = Keeper {
            locks: Writer::new(server.clone(), dispatcher.clone(), lock_queue),
            bulk: Writer::new(server.clone(), dispatcher.clone(), bulk_queue),
            server: server.clone(),
            dispatcher,
        };
        tokio::spawn(keeper.run());
        Self {
            locks,
            bulk,
            subscriber: Subscriber::start(server.clone()),
            server,
        }
    }

    /// Queues a call, or hands it back with the reason.
    pub(super) fn send(&self, call: Call) -> Result<(), Box<(Call, Cause)>> {
        let refuse = |call| Box::new((call, self.why_not_connected()));
        if self.server.is_refusing.load(SeqCst) {
            return Err(refuse(call));
        }
        let queue = if call.is_bulky() {
            &self.bulk
        } else {
            &self.locks
        };
        queue.send(call).map_err(|unsent| refuse(unsent.0))
    }

    fn why_not_connected(&self) -> Cause {
        self.health()
            .err()
            .unwrap_or_else(|| Cause::new("Redis is not connected"))
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.server.endpoint
    }

    /// Takes the authority's latest word.
    pub(super) fn hear(&self, support: Support, served_slot: Option<Slot>) {
        let mut standing = self.server.standing.lock();
        standing.served_slot = served_slot;
        standing.hear(support);
        self.server.evidence_arrived.notify_one();
    }

    /// Takes the word that the authority has given for another master. A node that is being given its
    /// first slot is not yet among those that the others vote on.
    pub(super) fn borrow_vote(&self, lender: &Self) {
        let vote = lender.server.standing.lock().support().vote;
        self.server
            .standing
            .lock()
            .hear(Support { replicas: 0, vote });
        self.server.evidence_arrived.notify_one();
    }

    pub(super) fn connection(&self) -> Result<Connection, Cause> {
        let connection = self.server.connection.lock().clone();
        connection.ok_or_else(|| self.why_not_connected())
    }

    pub(super) fn is_connected(&self) -> bool {
        self.server.connection.lock().is_some()
    }

    /// Whether it keeps keys in slots, each of which has a fencing counter of its own.
    pub(super) fn has_slots(&self) -> bool {
        self.server.has_slots.load(SeqCst)
    }

    pub(super) fn health(&self) -> Result<(), Cause> {
        self.server.standing.lock().health()
    }

    /// Whether every replica acknowledges.
    pub(super) fn replication(&self) -> Result<(), Cause> {
        self.server.standing.lock().replication()
    }

    /// Since when it has been unable to grant, for any reason but a pause.
    pub(super) fn down_since(&self) -> Option<Instant> {
        self.server.standing.lock().down_since()
    }

    /// How connecting has gone, or `None` while that is open.
    pub(super) fn startup(&self) -> Option<Result<(), ConnectError>> {
        let is_connected = self.is_connected();
        let standing = self.server.standing.lock();
        match standing.error() {
            Some(error) => Some(Err(error.clone())),
            None => (is_connected && standing.has_settled()).then_some(Ok(())),
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.server.retired.notify_one();
    }
}
