//! The one task that renews every lease, declares losses, and releases lost leases.
//!
//! It sleeps until the [`Schedule`]'s next scan or a reconnect, asks each lease what is due, and
//! sends the renewals in batches. It holds its engine weakly, and ends when that is dropped.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::lease::{Chore, Lease};
use super::queue::Queues;
use super::schedule::Schedule;
use super::shared::Engine;
use super::taker::Taker;
use crate::platform;
use crate::store::{BATCH_SIZE, BATCHES_IN_FLIGHT, ReconnectEpoch};

/// How many renewals may be unanswered on one of the store's shards, so that a great many leases
/// neither crowd out acquires nor pile up in memory. With one batch more than can be in flight, a
/// whole batch is ready whenever one returns.
const RENEWALS_PER_SHARD: usize = BATCH_SIZE * (BATCHES_IN_FLIGHT + 1);

struct Watchdog {
    engine: Weak<Engine>,
    queues: Arc<Queues<Lease>>,
    schedule: Arc<Schedule>,
    epoch: Arc<ReconnectEpoch>,
    is_running: Arc<AtomicBool>,
}

impl Engine {
    /// Starts the watchdog on the current runtime, unless it is running or there is none.
    pub(crate) fn start_watchdog(self: &Arc<Self>) {
        if !self.has_watchdog.load(SeqCst)
            && let Ok(runtime) = Handle::try_current()
            && !self.has_watchdog.swap(true, SeqCst)
        {
            let watchdog = Watchdog {
                engine: Arc::downgrade(self),
                queues: self.queues.clone(),
                schedule: self.schedule.clone(),
                epoch: self.epoch.clone(),
                is_running: self.has_watchdog.clone(),
            };
            platform::spawn(&runtime, watchdog.run());
        }
    }

    /// Gives a lease to its holder, and returns the holder's token. If the lease has run out since
    /// it was granted, it is released instead.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        lease: &Lease,
        taker: Taker,
        longest_hold: Option<Duration>,
    ) -> Option<i64> {
        let Some((fence, next_review)) = lease.adopt(taker, longest_hold) else {
            self.release(lease, None);
            return None;
        };
        self.schedule.scan_by(next_review);
        Some(fence)
    }

    /// Tells the owners of some leases that they have lost them.
    pub(crate) fn revoke(&self, why: &'static str, is_revoked: impl Fn(&Lease) -> bool) {
        let mut revoked = Vec::new();
        self.queues.for_each_lease(|lease| {
            if is_revoked(lease) {
                revoked.push(lease.clone());
            }
        });
        for lease in revoked {
            lease.lose(why);
        }
        self.schedule.scan_now();
    }

    /// Does what is due, and returns the leases to renew.
    pub(super) fn scan(self: &Arc<Self>) -> Vec<Arc<Lease>> {
        let now = Instant::now();
        let mut next_scan = now + self.settings.lease / 4;
        self.schedule.reset(next_scan);
        let epoch = self.epoch.current();
        let mut chores = Vec::new();
        self.queues.for_each_lease(|lease| {
            let (chore, next_review) = lease.review(now, epoch);
            next_scan = next_review.map_or(next_scan, |review| review.min(next_scan));
            chores.extend(chore.map(|chore| (lease.clone(), chore)));
        });
        self.schedule.scan_by(next_scan);

        let mut renewals = Vec::new();
        for (lease, chore) in chores {
            match chore {
                Chore::Renew => renewals.push(lease),
                Chore::Lose(why) => lease.lose(why),
                Chore::Evict => self.release(&lease, None),
                Chore::EndLocally => self.end_locally(&lease),
            }
        }
        renewals
    }
}

impl Watchdog {
    async fn run(self) {
        // Each of the store's shards has its own allowance, so that a slow one holds up no other.
        let mut allowances: BTreeMap<usize, Arc<Semaphore>> = BTreeMap::new();
        let mut rounds = FuturesUnordered::new();
        let mut sweep = pin!(self.queues.sweep());
        loop {
            let is_due = tokio::select! {
                biased;
                () = sleep_until(self.schedule.next_scan()) => true,
                () = self.epoch.advanced.notified() => true,
                Some(()) = rounds.next() => false,
                () = self.schedule.changed.notified() => false,
                () = &mut sweep => false,
            };
            let Some(engine) = self.engine.upgrade() else {
                return;
            };
            if !is_due {
                continue;
            }
            let mut by_shard: BTreeMap<usize, Vec<Arc<Lease>>> = BTreeMap::new();
            for lease in engine.scan() {
                let shard = engine.store.backend().shard(&lease.name);
                by_shard.entry(shard).or_default().push(lease);
            }
            for (shard, leases) in by_shard {
                let allowance = allowances
                    .entry(shard)
                    .or_insert_with(|| Arc::new(Semaphore::new(RENEWALS_PER_SHARD)));
                rounds.push(renew_all(self.engine.clone(), leases, allowance.clone()));
            }
        }
    }
}

impl Drop for Watchdog {
    /// Lets it be started again if its runtime has stopped.
    fn drop(&mut self) {
        self.is_running.store(false, SeqCst);
    }
}

async fn renew_all(engine: Weak<Engine>, leases: Vec<Arc<Lease>>, allowance: Arc<Semaphore>) {
    for batch in leases.chunks(BATCH_SIZE) {
        let shares = allowance
            .clone()
            .acquire_many_owned(batch.len() as u32)
            .await;
        let (Ok(mut shares), Some(engine)) = (shares, engine.upgrade()) else {
            return;
        };
        for lease in batch {
            engine.renew(lease.clone(), shares.split(1));
        }
        // A store that fails at once gives the shares straight back, and would never let this rest.
        drop(engine);
        tokio::task::yield_now().await;
    }
}
