//! What one master's handle and tasks share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use deadpool_redis::redis::{self, PushKind, RedisError, Value};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::backlog::Backlog;
use super::standing::{Origin, Standing};
use crate::error::ConnectError;
use crate::store::Outcome;
use crate::store::redis::connect::Connection;
use crate::store::redis::context::Context;
use crate::store::redis::endpoint::Endpoint;
use crate::store::redis::protocol::call::Call;
use crate::store::redis::protocol::errors;
use crate::store::redis::protocol::info::ServerInfo;

/// How many batches that wait for replicas may be on their way to one server.
pub(super) const WAITS_IN_FLIGHT: usize = 4;

/// Whoever gives a node its calls, and takes them back.
pub(crate) trait Dispatcher: Send + Sync {
    /// Delivers a call's outcome.
    fn finish(&self, call: Call, outcome: Outcome);

    /// Sends a call again at once: to its master, or to where a node has redirected it.
    fn resend(&self, call: Call, redirect: Option<Redirect>);
}

pub(crate) struct Redirect {
    pub(crate) to: Endpoint,
    pub(crate) from: Endpoint,
}

/// None of these mutexes is held while another is taken, or while a dispatcher is called.
pub(super) struct Server {
    pub(super) context: Arc<Context>,
    pub(super) endpoint: Endpoint,
    pub(super) origin: Origin,
    pub(super) standing: Mutex<Standing>,
    pub(super) backlog: Mutex<Backlog>,
    /// The main connection, while it is up.
    pub(super) connection: Mutex<Option<Connection>>,
    /// An attempt to connect has failed, so calls are refused rather than queued for the next.
    pub(super) is_refusing: AtomicBool,
    /// As of the last handshake, and true before the first.
    pub(super) has_slots: AtomicBool,
    /// As its last `INFO` said.
    pub(super) pushes_messages: AtomicBool,
    /// These three wake the monitor ahead of its time.
    pub(super) check_now: Notify,
    pub(super) redial_now: Notify,
    pub(super) evidence_arrived: Notify,
    /// Changes after each attempt to prove a plain address.
    pub(super) redialled: watch::Sender<()>,
    /// Changes when the endpoint has come to lead to another master.
    pub(super) replaced: watch::Sender<()>,
    pub(super) retired: Notify,
}

/// A connection to a server that is fit to hold locks.
pub(super) struct Link {
    pub(super) connection: Connection,
    pub(super) info: ServerInfo,
    /// When the attempt to connect began.
    pub(super) dialled: Instant,
    pub(super) closed: Arc<Notify>,
}

impl Server {
    pub(super) fn new(context: Arc<Context>, endpoint: Endpoint, origin: Origin) -> Self {
        let standing = Standing::new(
            endpoint.clone(),
            origin,
            context.options.replica_ack,
            context.epoch.clone(),
        );
        Self {
            context,
            endpoint,
            origin,
            standing: Mutex::new(standing),
            backlog: Mutex::default(),
            connection: Mutex::default(),
            has_slots: AtomicBool::new(true),
            is_refusing: AtomicBool::new(false),
            pushes_messages: AtomicBool::new(true),
            check_now: Notify::new(),
            redial_now: Notify::new(),
            evidence_arrived: Notify::new(),
            redialled: watch::Sender::default(),
            replaced: watch::Sender::default(),
            retired: Notify::new(),
        }
    }

    /// How long a batch waits for replicas. `WAIT` blocks its connection, so all the waits in
    /// flight must fit in one time-out.
    pub(super) fn ack_time(&self) -> Duration {
        self.context.timeout / (WAITS_IN_FLIGHT as u32 + 2)
    }

    /// Opens a connection, and asks the server what it is.
    pub(super) async fn dial(&self) -> Result<Link, ConnectError> {
        let dialled = Instant::now();
        let closed = Arc::new(Notify::new());
        let on_close = closed.clone();
        let on_push = move |push: redis::PushInfo| {
            if push.kind == PushKind::Disconnection {
                on_close.notify_one();
            }
        };
        let mut connection = self.context.dialer.open(&self.endpoint, on_push).await?;
        let info = self.ask_info(&mut connection).await?;
        Ok(Link {
            connection,
            info,
            dialled,
            closed,
        })
    }

    /// Opens one more connection to the master that the main one leads to.
    pub(super) async fn dial_again(&self) -> Result<Link, ConnectError> {
        let link = self.dial().await?;
        self.expect_same_master(&link.info)?;
        Ok(link)
    }

    pub(super) fn expect_same_master(&self, info: &ServerInfo) -> Result<(), ConnectError> {
        if self.standing.lock().is_same_master(info) {
            Ok(())
        } else {
            Err(ConnectError::transient(format_args!(
                "{} has a new master",
                self.endpoint
            )))
        }
    }

    /// Fails unless the server is fit to hold locks.
    pub(super) async fn ask_info(
        &self,
        connection: &mut Connection,
    ) -> Result<ServerInfo, ConnectError> {
        let endpoint = &self.endpoint;
        let reply = self.send(connection, redis::cmd("INFO")).await?;
        let info = ServerInfo::read(endpoint, reply)?;
        self.pushes_messages.store(info.pushes_messages, Relaxed);
        info.check_mode(endpoint, self.origin == Origin::Cluster)?;
        if !info.is_master && self.origin.has_witnesses() {
            return Err(ConnectError::transient(format_args!(
                "{endpoint} is no longer master"
            )));
        }
        if !info.is_master {
            return Err(ConnectError::lasting(format_args!(
                "{endpoint} is a replica: give the master's address, or list all with redis+replicated://"
            )));
        }
        if !self.context.options.allow_eviction {
            info.check_eviction(endpoint)?;
        }
        Ok(info)
    }

    /// Fails only if the link does. A refusal by Redis is a reply.
    pub(super) async fn send(
        &self,
        connection: &mut Connection,
        command: redis::Cmd,
    ) -> Result<Value, ConnectError> {
        connection
            .redis
            .send_packed_command(&command)
            .await
            .map_err(|error| self.explain(&error))
    }

    pub(super) fn explain(&self, error: &RedisError) -> ConnectError {
        errors::explain(&self.endpoint, error)
    }

    /// Notes that every replica has the writes that were answered before `time`.
    pub(super) fn mark_replicated(&self, time: Instant) {
        self.standing.lock().mark_replicated(time);
        self.backlog.lock().mark_replicated(time);
    }

    /// Something failed that a change of role, or of the server's health, would explain.
    pub(super) fn suspect(&self) {
        self.check_now.notify_one();
        self.context.survey_now.notify_waiters();
    }
}
