//! The queues of all names. A name that nobody holds or awaits has none, apart from a moment after
//! it was contended.

use std::sync::Arc;
use std::time::Duration;

use ahash::{HashMap, RandomState};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::state::Queue;
use crate::name::LockName;
use crate::platform::{self, Mutex};

const SHARDS: usize = 16;
/// How long an idle queue keeps its subscription and its memory of other processes. A caller that
/// comes straight back then goes to the end of the line in one round trip.
const LINGER: Duration = Duration::from_millis(5);

pub(in crate::engine) struct Queues<T> {
    shards: [Mutex<Shard<T>>; SHARDS],
    hasher: RandomState,
    has_idle: Notify,
}

struct Shard<T> {
    queues: HashMap<LockName, Queue<T>>,
    /// The names whose queues have `idle_since` set.
    idle: Vec<LockName>,
}

/// How many names are in use, how many leases they have, and how many callers wait for them.
#[derive(Default)]
pub(crate) struct Census {
    pub(crate) names: usize,
    pub(crate) held: usize,
    pub(crate) waiting: usize,
}

impl<T> Shard<T> {
    fn remove(&mut self, name: &LockName) {
        self.queues.remove(name);
        if self.queues.capacity() > 256.max(8 * self.queues.len()) {
            self.queues.shrink_to_fit();
        }
    }

    /// Removes the queues that have been idle for long enough.
    fn sweep(&mut self, now: Instant) {
        for name in std::mem::take(&mut self.idle) {
            let Some(queue) = self.queues.get_mut(&name) else {
                continue;
            };
            if !queue.is_idle() {
                queue.contest().idle_since = None;
            } else if queue
                .contest()
                .idle_since
                .is_some_and(|since| now < since + LINGER)
            {
                self.idle.push(name);
            } else {
                self.remove(&name);
            }
        }
    }
}

impl<T> Queues<T> {
    pub(in crate::engine) fn new() -> Arc<Self> {
        let shard = |_| {
            let queues = HashMap::with_hasher(platform::random_hasher());
            Mutex::new(Shard {
                queues,
                idle: Vec::new(),
            })
        };
        Arc::new(Self {
            shards: std::array::from_fn(shard),
            hasher: platform::random_hasher(),
            has_idle: Notify::new(),
        })
    }

    fn shard(&self, name: &LockName) -> &Mutex<Shard<T>> {
        &self.shards[self.hasher.hash_one(name) as usize % SHARDS]
    }

    /// Changes a name's queue. It makes the queue if there is none, and removes it if it is left idle.
    pub(super) fn with<R>(&self, name: &LockName, change: impl FnOnce(&mut Queue<T>) -> R) -> R {
        let mut shard = self.shard(name).lock();
        let queue = match shard.queues.get_mut(name) {
            Some(queue) => queue,
            None => shard.queues.entry(name.clone()).or_default(),
        };
        let result = change(queue);
        if !queue.is_idle() {
            return result;
        }
        let is_listed = queue
            .contest
            .as_ref()
            .is_some_and(|contest| contest.idle_since.is_some());
        if !is_listed && !queue.is_contended && queue.subscription().is_none() {
            shard.remove(name);
            return result;
        }
        queue.contest().idle_since = Some(Instant::now());
        if !is_listed {
            shard.idle.push(name.clone());
            self.has_idle.notify_one();
        }
        result
    }

    /// Removes idle queues for as long as it is polled.
    pub(in crate::engine) async fn sweep(&self) {
        loop {
            self.has_idle.notified().await;
            sleep(LINGER).await;
            for shard in &self.shards {
                let mut shard = shard.lock();
                shard.sweep(Instant::now());
                if !shard.idle.is_empty() {
                    self.has_idle.notify_one();
                }
            }
        }
    }

    /// Gives the lease to the next waiter, if that one can take it and `prepare` agrees.
    pub(in crate::engine) fn hand_over(
        &self,
        name: &LockName,
        lease: &Arc<T>,
        prepare: impl FnOnce() -> bool,
    ) -> bool {
        let mut shard = self.shard(name).lock();
        shard
            .queues
            .get_mut(name)
            .is_some_and(|queue| queue.hand_over(lease, prepare))
    }

    /// `read` runs under a shard's mutex.
    pub(in crate::engine) fn read<R>(
        &self,
        name: &LockName,
        read: impl FnOnce(&Queue<T>) -> R,
    ) -> Option<R> {
        self.shard(name).lock().queues.get(name).map(read)
    }

    /// `visit` runs under a shard's mutex.
    pub(in crate::engine) fn for_each(&self, mut visit: impl FnMut(&LockName, &Queue<T>)) {
        for shard in &self.shards {
            for (name, queue) in &shard.lock().queues {
                visit(name, queue);
            }
        }
    }

    /// `visit` runs under a shard's mutex.
    pub(in crate::engine) fn for_each_lease(&self, mut visit: impl FnMut(&Arc<T>)) {
        self.for_each(|_, queue| queue.leases().for_each(&mut visit));
    }

    pub(in crate::engine) fn census(&self, is_counted: impl Fn(&T) -> bool) -> Census {
        let mut census = Census::default();
        for shard in &self.shards {
            for queue in shard.lock().queues.values() {
                census.names += usize::from(queue.is_in_use());
                census.held += queue
                    .leases
                    .iter()
                    .filter(|lease| is_counted(lease))
                    .count();
                census.waiting += queue.waiters();
            }
        }
        census
    }
}
