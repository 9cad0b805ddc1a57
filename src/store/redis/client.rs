//! One Redis deployment as a store: it finds the node for each command, follows the authority's
//! verdicts, and decides what becomes of a call that failed.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use deadpool_redis::redis::Cmd;
use deadpool_redis::redis::cluster_routing::Slot;
use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::connect::Dialer;
use super::context::Context;
use super::endpoint::Endpoint;
use super::listing;
use super::node::{Dispatcher, Node, Origin, Redirect};
use super::protocol::call::{Call, Packing};
use super::routes::Routes;
use super::safety::authority::{Authority, Master, Support, Verdict};
use super::survey::{Findings, Survey};
use super::task::Task;
use crate::backoff::Backoff;
use crate::error::{Cause, ConnectError, Error};
use crate::name::LockName;
use crate::store::{
    Answer, Backend, Command, Failure, Listener, Op, Outcome, Page, ReleaseMode, Reply, Signal,
};

/// Enough for a call that meets every refusal of a moving slot, and a missing script on each node.
const MAX_HOPS: u8 = 12;
/// Past this many, a release that failed is left to its TTL.
const MAX_PARKED: usize = 200_000;
/// The longest pause before they are tried again.
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Client {
    this: Weak<Self>,
    context: Arc<Context>,
    origin: Origin,
    /// A node's own mutexes may be taken under this one. No outcome is delivered under it.
    routes: RwLock<Routes>,
    /// The authority has heard from every listed host, or given up on it.
    is_surveyed: AtomicBool,
    /// Why a listed host is unusable, if somebody has to fix that.
    mistake: Mutex<Option<ConnectError>>,
    /// The releases and records that failed, until they are tried again.
    parked: Mutex<Vec<Call>>,
    has_parked: Arc<Notify>,
    /// Each unfinished release has a clone.
    owed: Arc<()>,
    /// It ends only with its runtime, so it also tells whether the other tasks still run.
    retrying: OnceLock<Task>,
    surveying: OnceLock<Task>,
}

impl Client {
    fn new(context: Arc<Context>, origin: Origin) -> Arc<Self> {
        let client = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            context,
            origin,
            routes: RwLock::new(Routes::new(ConnectError::transient(
                "no master is known yet",
            ))),
            is_surveyed: AtomicBool::new(!origin.has_witnesses()),
            mistake: Mutex::default(),
            parked: Mutex::default(),
            has_parked: Arc::default(),
            owed: Arc::default(),
            retrying: OnceLock::new(),
            surveying: OnceLock::new(),
        });
        let retry = retry_parked(Arc::downgrade(&client), client.has_parked.clone());
        client.retrying.get_or_init(|| Task::spawn(retry));
        client
    }

    /// A client of the server at one address.
    pub(super) fn for_address(
        context: Arc<Context>,
        endpoint: Endpoint,
        origin: Origin,
    ) -> Arc<Self> {
        let client = Self::new(context, origin);
        client.follow(vec![Master {
            endpoint,
            slots: Vec::new(),
            support: Support::default(),
        }]);
        client
    }

    /// A client of whichever masters an authority names.
    pub(super) fn for_authority(
        context: Arc<Context>,
        origin: Origin,
        authority: impl Authority,
        witnesses: Vec<Endpoint>,
        dialer: Dialer,
    ) -> Arc<Self> {
        let client = Self::new(context.clone(), origin);
        let this = Arc::downgrade(&client);
        let survey = Survey::new(authority, witnesses, dialer, context).run(move |findings| {
            if let Some(client) = this.upgrade() {
                client.adopt(findings);
            }
        });
        client.surveying.get_or_init(|| Task::spawn(survey));
        client
    }

    fn adopt(
        &self,
        Findings {
            verdict,
            error,
            is_complete,
        }: Findings,
    ) {
        match verdict {
            Verdict::Masters { masters, .. } => self.follow(masters),
            Verdict::Conflict(cause) => {
                self.routes.write().vacancy = ConnectError::transient(cause);
                self.follow(Vec::new());
            }
            Verdict::Undecided => {
                let why = match &error {
                    Some(error) => error.to_string(),
                    None if is_complete => "every listed node is a replica".to_owned(),
                    None => "no listed host has answered".to_owned(),
                };
                self.routes.write().vacancy =
                    ConnectError::transient(format_args!("no master was found: {why}"));
            }
        }
        *self.mistake.lock() = error.filter(|error| !error.is_transient());
        self.is_surveyed.store(is_complete, SeqCst);
        self.context.changed.notify_waiters();
    }

    fn follow(&self, mut masters: Vec<Master>) {
        // With a hash tag in the prefix, all keys are on one master, and the others do not matter.
        let only_slot = self
            .context
            .keys
            .only_slot()
            .filter(|_| self.origin == Origin::Cluster);
        if let Some(slot) = only_slot {
            let has = |master: &Master| {
                master
                    .slots
                    .iter()
                    .cloned()
                    .flatten()
                    .any(|number| Slot::new(number) == Some(slot))
            };
            masters.retain(has);
        }
        let served_slot =
            |master: &Master| only_slot.or_else(|| Slot::new(*master.slots.first()?.start()));
        let mut routes = self.routes.upgradable_read();
        if !routes.has_same_masters(&masters) {
            if self.origin.has_witnesses() {
                let masters =
                    Vec::from_iter(masters.iter().map(|master| master.endpoint.to_string()));
                tracing::info!(?masters, "following the masters of Redis");
            }
            routes.with_upgraded(|routes| {
                routes.replace(&masters, |master| {
                    self.start_node(master.endpoint.clone(), served_slot(master))
                });
                routes
                    .masters()
                    .for_each(|node| node.subscriber.invalidate());
            });
        }
        for (node, master) in routes.masters().zip(&masters) {
            node.hear(master.support, served_slot(master));
        }
        routes.lend_votes();
    }

    fn start_node(&self, endpoint: Endpoint, served_slot: Option<Slot>) -> Arc<Node> {
        Arc::new(Node::start(
            self.context.clone(),
            endpoint,
            self.origin,
            served_slot,
            self.this.clone(),
        ))
    }

    /// The node that a redirect leads to.
    fn visit(&self, redirect: Redirect, name: &LockName) -> Arc<Node> {
        let served_slot = Some(self.context.keys.slot(name));
        let mut routes = self.routes.write();
        routes.at(&redirect.to).unwrap_or_else(|| {
            let node = self.start_node(redirect.to, served_slot);
            routes.visit(node.clone(), redirect.from);
            node
        })
    }

    fn with_node<T>(&self, name: &LockName, action: impl FnOnce(&Node) -> T) -> Result<T, Cause> {
        let routes = self.routes.read();
        routes
            .find(&self.context.keys, name)
            .map(|(_, node)| action(node))
    }

    fn route(&self, call: Call) {
        let routes = self.routes.read();
        let sent = match routes.find(&self.context.keys, &call.command.name) {
            Ok((_, node)) => node.send(call),
            Err(cause) => Err(Box::new((call, cause))),
        };
        drop(routes);
        if let Err(unsent) = sent {
            let (call, cause) = *unsent;
            self.finish(call, Err(Failure::NotSent(cause)));
        }
    }

    fn park(&self, call: Call) {
        let mut parked = self.parked.lock();
        if parked.len() < MAX_PARKED {
            parked.push(call);
        }
        self.has_parked.notify_one();
    }

    /// How connecting has gone, or `None` while that is open. Some masters of a cluster may be down.
    pub(super) fn startup(&self) -> Option<Result<(), ConnectError>> {
        if let Some(mistake) = self.mistake.lock().clone() {
            return Some(Err(mistake));
        }
        let routes = self.routes.read();
        let results: Vec<_> = routes.masters().map(|node| node.startup()).collect();
        if results.is_empty() {
            return self
                .is_surveyed
                .load(SeqCst)
                .then(|| Err(routes.vacancy.clone()));
        }
        let errors: Vec<_> = results
            .iter()
            .flatten()
            .filter_map(|result| result.as_ref().err())
            .collect();
        match errors.iter().min_by_key(|error| error.is_transient()) {
            Some(&error) if !error.is_transient() || errors.len() == results.len() => {
                Some(Err(error.clone()))
            }
            _ => results.iter().all(Option::is_some).then_some(Ok(())),
        }
    }

    /// Whether a master has taken and freed a lock, though it may lack proof.
    pub(super) fn has_reached_a_master(&self) -> bool {
        self.routes.read().masters().any(|node| node.is_connected())
    }
}

impl Dispatcher for Client {
    /// It also sees to it that no lease is left behind.
    fn finish(&self, mut call: Call, outcome: Outcome) {
        let outcome = match outcome {
            Err(Failure::NotSent(_)) if self.has_stopped() => Err(Failure::Stopped),
            // An earlier hop may have run.
            Err(Failure::NotSent(cause)) if call.hops > 0 => Err(Failure::Unknown(cause)),
            outcome => outcome,
        };
        let granted = matches!(outcome, Ok(Answer::Granted(..)));
        let failed = matches!(outcome, Err(Failure::NotSent(_) | Failure::Unknown(_)));
        // A new master may still have an earlier claim, whose release is in another process's backlog.
        let is_blocked = matches!(
            (&call.command.op, &outcome),
            (Op::Record(_), Ok(Answer::NotHeld))
        );
        let delivered = std::mem::replace(&mut call.reply, Reply::Nobody).send(outcome);
        // A record that has failed is its claimant's to retry, unless it came from a backlog.
        let is_retried =
            call.give_up.is_some() || matches!(call.command.op, Op::Release(_) | Op::Downgrade);
        if granted && !delivered {
            // Its waiter's own release may have overtaken this grant.
            self.submit(
                call.command.with(Op::Release(ReleaseMode::Announce)),
                Reply::Nobody,
            );
        } else if (failed || is_blocked) && is_retried {
            call.give_up
                .get_or_insert(Instant::now() + call.command.ttl);
            self.park(Call {
                hops: 0,
                packing: Packing::Shared,
                asking: false,
                ..call
            });
        }
    }

    fn resend(&self, mut call: Call, redirect: Option<Redirect>) {
        call.hops += 1;
        if call.hops > MAX_HOPS {
            let cause = Cause::new("Redis redirected a command too often");
            return self.finish(call, Err(Failure::Unknown(cause)));
        }
        match redirect {
            Some(redirect) if self.origin == Origin::Cluster => {
                if let Err(unsent) = self.visit(redirect, &call.command.name).send(call) {
                    let (call, cause) = *unsent;
                    self.finish(call, Err(Failure::Unknown(cause)));
                }
            }
            _ => self.route(call),
        }
    }
}

async fn retry_parked(client: Weak<Client>, has_parked: Arc<Notify>) {
    let mut backoff = Backoff::default();
    let mut last_round = Instant::now();
    loop {
        has_parked.notified().await;
        if last_round.elapsed() > MAX_RETRY_PAUSE {
            backoff = Backoff::default();
        }
        sleep(backoff.next(MAX_RETRY_PAUSE)).await;
        let Some(client) = client.upgrade() else {
            return;
        };
        let parked = std::mem::take(&mut *client.parked.lock());
        last_round = Instant::now();
        for call in parked
            .into_iter()
            .filter(|call| call.give_up > Some(last_round))
        {
            match client.with_node(&call.command.name, Node::is_connected) {
                Ok(true) => client.route(call),
                _ => client.park(call),
            }
        }
    }
}

impl Backend for Client {
    fn submit(&self, command: Command, reply: Reply) {
        let _owed = matches!(command.op, Op::Release(_)).then(|| self.owed.clone());
        self.route(Call {
            _owed,
            ..Call::new(command, reply)
        });
    }

    fn watch(&self, name: &LockName, listener: Arc<dyn Listener>) {
        // With no master, the waiters poll and then watch again.
        if self
            .with_node(name, |node| node.subscriber.watch(name, listener.clone()))
            .is_err()
        {
            listener.hear(Signal::Closed);
        }
    }

    fn unwatch(&self, name: &LockName) {
        _ = self.with_node(name, |node| node.subscriber.unwatch(name));
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn database(&self) -> i64 {
        self.context.dialer.database()
    }

    fn broadcast<'a>(
        &'a self,
        channel: &'a LockName,
        message: &'a [u8],
    ) -> BoxFuture<'a, Result<usize, Cause>> {
        Box::pin(async move {
            let mut connection = self.with_node(channel, Node::connection)??;
            let publish = Cmd::publish(self.context.keys.line_channel(channel), message);
            publish
                .query_async(&mut connection.redis)
                .await
                .map_err(Cause::new)
        })
    }

    fn list<'a>(&'a self, cursor: &'a str) -> BoxFuture<'a, Result<Page, Error>> {
        let nodes = self.routes.read().masters().cloned().collect();
        Box::pin(listing::page(
            self,
            nodes,
            &self.context.keys.prefix,
            cursor,
        ))
    }

    fn health(&self) -> Result<(), Cause> {
        if self.has_stopped() {
            return Err(Failure::Stopped.into_cause());
        }
        let routes = self.routes.read();
        if routes.masters().len() == 0 {
            return Err(routes.vacancy.cause.clone());
        }
        routes.masters().try_for_each(|node| node.health())
    }

    fn health_for(&self, name: &LockName) -> Result<(), Cause> {
        self.with_node(name, Node::health)?
    }

    fn has_stopped(&self) -> bool {
        self.retrying.get().is_some_and(Task::has_ended)
    }

    fn replication(&self) -> Result<(), Cause> {
        self.routes
            .read()
            .masters()
            .try_for_each(|node| node.replication())
    }

    fn outage(&self, name: &LockName) -> Option<(Instant, Cause)> {
        let routes = self.routes.read();
        match routes.find(&self.context.keys, name) {
            Ok((_, node)) => node.down_since().zip(node.health().err()),
            Err(cause) => Some((routes.changed, cause)),
        }
    }

    fn shard(&self, name: &LockName) -> usize {
        self.routes
            .read()
            .find(&self.context.keys, name)
            .map_or(0, |(index, _)| index)
    }

    fn shares_counter(&self, name: &LockName, other: &LockName) -> bool {
        let keys = &self.context.keys;
        self.with_node(name, Node::has_slots) == Ok(false) || keys.slot(name) == keys.slot(other)
    }

    fn owes_releases(&self) -> bool {
        Arc::strong_count(&self.owed) > 1
    }
}
