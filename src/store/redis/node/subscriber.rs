//! One node's pub/sub connection, which carries the signals of the names that have waiters, and
//! the broadcasts between processes.
//!
//! It never resubscribes. When subscriptions may be gone it tells their listeners so, and the
//! waiters watch again through the client, which knows where the name lives now.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ahash::{HashMap, HashSet};
use deadpool_redis::redis::cluster_routing::Slot;
use deadpool_redis::redis::{self, PushInfo, PushKind, RedisResult, Value};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::server::Server;
use super::standing::Origin;
use crate::backoff::Backoff;
use crate::error::ConnectError;
use crate::name::LockName;
use crate::store::redis::connect::Connection;
use crate::store::redis::keys::{CHANNELS, LINE_CHANNEL};
use crate::store::redis::task::Task;
use crate::store::{Holder, Listener, Offer, Signal};

const PING_EVERY: Duration = Duration::from_secs(1);
/// The longest pause after a failure. Meanwhile the waiters poll.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Subscriber {
    shared: Arc<Shared>,
    _task: Task,
}

struct Shared {
    server: Arc<Server>,
    wanted: Mutex<Wanted>,
    changed: Notify,
}

/// Keyed by the part of a channel that names the lock.
#[derive(Default)]
struct Wanted {
    listeners: HashMap<String, Watcher>,
    changed: HashSet<String>,
    /// The socket has closed.
    is_closed: bool,
}

struct Watcher {
    listener: Arc<dyn Listener>,
    channels: Channels,
}

/// Which channels a name has besides the usual three.
#[derive(Clone, Copy)]
struct Channels {
    /// Whether Redisson's two fall in the lock's slot. Then they are also subscribed to in the sharded
    /// flavour, which Java uses on a cluster.
    shardable: bool,
    /// The client that has a channel of its own for offers.
    offers_to: Option<Uuid>,
}

impl Subscriber {
    pub(super) fn start(server: Arc<Server>) -> Self {
        let shared = Arc::new(Shared {
            server,
            wanted: Mutex::default(),
            changed: Notify::new(),
        });
        Self {
            _task: Task::spawn(shared.clone().run()),
            shared,
        }
    }

    pub(crate) fn watch(&self, name: &LockName, listener: Arc<dyn Listener>) {
        let keys = &self.shared.server.context.keys;
        let tagged = keys.tagged(name);
        let shardable = self.shared.server.origin == Origin::Cluster
            && CHANNELS
                .iter()
                .all(|channel| Slot::for_key([channel, &*tagged].concat()) == keys.slot(name));
        let channels = Channels {
            shardable,
            offers_to: listener.client(),
        };
        let mut wanted = self.shared.wanted.lock();
        wanted
            .listeners
            .insert(tagged.clone(), Watcher { listener, channels });
        wanted.changed.insert(tagged);
        self.shared.changed.notify_one();
    }

    pub(crate) fn unwatch(&self, name: &LockName) {
        let tagged = self.shared.server.context.keys.tagged(name);
        let mut wanted = self.shared.wanted.lock();
        if wanted.listeners.remove(&tagged).is_some() {
            wanted.changed.insert(tagged);
            self.shared.changed.notify_one();
        }
    }

    /// Makes every waiter watch again, because its name may now live on another node.
    pub(crate) fn invalidate(&self) {
        self.shared.invalidate();
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.shared.invalidate();
    }
}

impl Shared {
    fn invalidate(&self) {
        let wanted = &mut *self.wanted.lock();
        for (tagged, watcher) in wanted.listeners.drain() {
            watcher.listener.hear(Signal::Closed);
            wanted.changed.insert(tagged);
        }
        self.changed.notify_one();
    }

    async fn run(self: Arc<Self>) {
        let mut backoff = Backoff::default();
        loop {
            while self.wanted.lock().listeners.is_empty() {
                self.changed.notified().await;
            }
            self.until_connected().await;
            let mut replaced = self.server.replaced.subscribe();
            tokio::select! {
                Err(error) = self.listen(&mut backoff) => {
                    let pause = backoff.next(MAX_RETRY_PAUSE);
                    // One failure is a broken connection, and the next attempt is made at once.
                    if backoff.failures() == 2 {
                        tracing::warn!(%error, "cannot subscribe to Redis: waiters poll instead");
                    }
                    if backoff.failures() >= 2 {
                        sleep(pause).await;
                    }
                }
                // The connection may still be open to the old master.
                _ = replaced.changed() => {}
            }
            self.wanted.lock().changed = HashSet::default();
            self.invalidate();
        }
    }

    /// While the server is down, only the main connection keeps trying.
    async fn until_connected(&self) {
        loop {
            let changed = self.server.context.changed.notified();
            if self.server.connection.lock().is_some() {
                return;
            }
            changed.await;
        }
    }

    async fn listen(
        self: &Arc<Self>,
        backoff: &mut Backoff,
    ) -> Result<std::convert::Infallible, ConnectError> {
        let (server, shared) = (&self.server, Arc::downgrade(self));
        let on_push = move |push| {
            if let Some(shared) = shared.upgrade() {
                shared.hear(&push);
            }
        };
        let connection = server
            .context
            .dialer
            .open(&server.endpoint, on_push)
            .await?;
        self.wanted.lock().is_closed = false;
        let mut link = Subscriptions {
            connection,
            subscribed: HashMap::default(),
            sharded: true,
        };
        loop {
            let step = if self.wanted.lock().changed.is_empty() {
                match timeout(PING_EVERY, self.changed.notified()).await {
                    Ok(()) => Ok(()),
                    Err(_) => {
                        redis::cmd("PING")
                            .exec_async(&mut link.connection.redis)
                            .await
                    }
                }
            } else {
                self.reconcile(&mut link)
                    .await
                    .inspect(|()| *backoff = Backoff::default())
            };
            step.map_err(|error| server.explain(&error))?;
            if self.wanted.lock().is_closed {
                return Err(ConnectError::transient("the subscriptions were ended"));
            }
        }
    }

    /// Brings the subscriptions in line with the listeners, and tells those that are now in place.
    async fn reconcile(&self, link: &mut Subscriptions) -> RedisResult<()> {
        let (mut add, mut remove) = (Vec::new(), Vec::new());
        let mut in_place = Vec::new();
        {
            let wanted = &mut *self.wanted.lock();
            for tagged in std::mem::take(&mut wanted.changed) {
                match wanted.listeners.get(&tagged) {
                    Some(watcher) => {
                        in_place.push(watcher.listener.clone());
                        if link
                            .subscribed
                            .insert(tagged.clone(), watcher.channels)
                            .is_none()
                        {
                            add.push((tagged, watcher.channels));
                        }
                    }
                    None => remove.extend(link.subscribed.remove_entry(&tagged)),
                }
            }
        }
        link.change(&add, true).await?;
        // A waiter that is not told this goes on polling often.
        if self.server.pushes_messages.load(Relaxed) {
            in_place
                .iter()
                .for_each(|listener| listener.hear(Signal::Listening));
        }
        link.change(&remove, false).await
    }

    fn hear(&self, push: &PushInfo) {
        match (&push.kind, &push.data[..]) {
            (
                PushKind::Message | PushKind::SMessage,
                [Value::BulkString(channel), Value::BulkString(message)],
            ) => {
                if let Some(tagged) = read_broadcast(channel, message) {
                    if let Some(watcher) = self.wanted.lock().listeners.get(tagged) {
                        watcher.listener.receive(message);
                    }
                } else if let Some((tagged, signal)) = read_message(channel, message)
                    && let Some(watcher) = self.wanted.lock().listeners.get(tagged)
                {
                    watcher.listener.hear(signal);
                }
            }
            (PushKind::Disconnection, _) => {
                self.wanted.lock().is_closed = true;
                self.changed.notify_one();
            }
            _ => {}
        }
    }
}

/// Returns the part of the channel that is its name, if the message is a broadcast.
fn read_broadcast<'a>(channel: &'a [u8], message: &[u8]) -> Option<&'a str> {
    let tagged = str::from_utf8(channel).ok()?.strip_prefix(LINE_CHANNEL)?;
    message.starts_with(b"{").then_some(tagged)
}

/// Returns the part of the channel that names the lock, and the signal. A message that only counts
/// listeners has none. `lua/channels.lua` and its callers write these.
fn read_message<'a>(channel: &'a [u8], message: &[u8]) -> Option<(&'a str, Signal)> {
    let (channel, message) = (str::from_utf8(channel).ok()?, str::from_utf8(message).ok()?);
    let Some(tagged) = channel.strip_prefix(LINE_CHANNEL) else {
        let tagged = CHANNELS
            .iter()
            .find_map(|start| channel.strip_prefix(start))?;
        return matches!(message, "0" | "1").then_some((tagged, Signal::Released));
    };
    match message.split_once(' ')? {
        ("readers", "") => Some((tagged, Signal::ReadersMayEnter { below: u64::MAX })),
        ("readers", below) => {
            let below = below.parse().ok()?;
            Some((tagged, Signal::ReadersMayEnter { below }))
        }
        (holder, numbers) => {
            let (_client, tagged) = tagged.split_once(':')?;
            let (place, grant) = numbers.split_once(' ')?;
            let offer = Offer {
                holder: Holder::parse(holder)?,
                place: place.parse().ok()?,
                grant: grant.parse().ok()?,
            };
            Some((tagged, Signal::Offered(offer)))
        }
    }
}

struct Subscriptions {
    connection: Connection,
    subscribed: HashMap<String, Channels>,
    /// False once the server has shown that it lacks sharded pub/sub, or forbids it.
    sharded: bool,
}

impl Subscriptions {
    async fn change(&mut self, names: &[(String, Channels)], subscribe: bool) -> RedisResult<()> {
        if names.is_empty() {
            return Ok(());
        }
        let channels = |tagged: &str| CHANNELS.map(|start| [start, tagged].concat());
        // In one command, because the script compares these channels' counts of listeners.
        let mut plain = Vec::new();
        for (tagged, Channels { offers_to, .. }) in names {
            plain.extend(channels(tagged));
            plain.push([LINE_CHANNEL, tagged].concat());
            plain.extend(offers_to.map(|client| format!("{LINE_CHANNEL}{client}:{tagged}")));
        }
        if subscribe {
            self.connection.redis.subscribe(plain).await?;
        } else {
            self.connection.redis.unsubscribe(plain).await?;
        }

        let mut sharded = redis::pipe();
        let shardable = names
            .iter()
            .filter(|(_, channels)| channels.shardable && self.sharded);
        for channel in shardable.flat_map(|(tagged, _)| channels(tagged)) {
            sharded
                .cmd(if subscribe {
                    "SSUBSCRIBE"
                } else {
                    "SUNSUBSCRIBE"
                })
                .arg(channel);
        }
        if sharded.is_empty() {
            return Ok(());
        }
        // redis-rs does not count the confirmation of a raw SUNSUBSCRIBE as its reply.
        let replies = if subscribe { sharded.len() + 1 } else { 1 };
        sharded.cmd("PING");
        let replies = redis::aio::ConnectionLike::req_packed_commands(
            &mut self.connection.redis,
            &sharded,
            0,
            replies,
        )
        .await?;
        match replies
            .into_iter()
            .map(Value::extract_error)
            .find_map(Result::err)
        {
            Some(error) if subscribe && matches!(error.code(), Some("ERR" | "NOPERM")) => {
                self.sharded = false
            }
            Some(error) => return Err(error),
            None => {}
        }
        Ok(())
    }
}
