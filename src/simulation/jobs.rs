//! The simulated callers' permits, stored results, ticks and leaders.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::work::{Caller, millis};
use crate::Error;

const PERMITS: u32 = 2;
const PERIOD_MS: u64 = 250;

impl Caller {
    /// Enough branches to use all the permits, some of which give up.
    pub(super) async fn permits(&self) {
        if !self.locks.supports(crate::Kind::Permits(PERMITS)) {
            return;
        }
        let branch = async |_| {
            let mut acquire = self.locks.lock("permits").permits(PERMITS);
            if fastrand::u8(..4) == 0 {
                acquire = acquire.wait(millis(0..30));
            }
            let start = Instant::now();
            match acquire.await {
                Ok(permit) => {
                    // Those ahead of it take less than this, and a waiter that is not told polls later.
                    let is_prompt = start.elapsed() < Duration::from_millis(490);
                    self.checker.require(
                        is_prompt || !self.checker.is_calm(),
                        "a permit was left idle",
                    );
                    let _permit = self
                        .checker
                        .enters_among("permits", PERMITS as usize, permit);
                    let is_long = !self.checker.is_calm() && fastrand::u8(..16) == 0;
                    sleep(millis(2..if is_long { 4000 } else { 20 })).await;
                }
                Err(error) => self.checker.require(
                    matches!(error, Error::NoPermit) || !self.checker.is_calm(),
                    format_args!("no permit, for no reason: {error}"),
                ),
            }
        };
        join_all((0..3).map(branch)).await;
    }

    /// A result that another caller's run has given proves that the work is recorded.
    pub(super) async fn stored_result(&self) {
        let (key, mine) = (2, fastrand::u64(..));
        let result = self.locks.once("result").run(async || {
            self.checker.starts_once(key);
            sleep(millis(0..30)).await;
            if fastrand::bool() {
                return Err(());
            }
            if self.checker.is_calm() {
                self.checker.finishes_once(key);
            }
            Ok(mine)
        });
        if result.await.is_ok_and(|result| result != mine) && !self.may_lose_records {
            self.checker.finishes_once(key);
        }
    }

    pub(super) async fn tick(self) {
        let every = self.locks.every("tick", Duration::from_millis(PERIOD_MS));
        let ended = every.run(async |tick| {
            let _guard = self
                .checker
                .enters_among("tick", 1, self.locks.lock("tick").await?);
            let since_epoch = tick.scheduled().duration_since(SystemTime::UNIX_EPOCH);
            let tick = since_epoch.unwrap().as_millis() as u64;
            if let Some(latest) = self.checker.starts_tick(tick) {
                // A tick is recorded before the next one starts.
                let is_in_order = tick > latest || (tick == latest && !self.checker.is_calm());
                self.checker.require(
                    is_in_order || self.has_restarts,
                    "a recorded tick ran again",
                );
                self.checker.require(
                    tick <= latest + PERIOD_MS || !self.checker.is_calm(),
                    "a tick was missed",
                );
            }
            sleep(millis(0..if fastrand::u8(..8) == 0 { 600 } else { 10 })).await;
            Ok::<_, Error>(())
        });
        self.checker.require(
            false,
            format_args!("the ticks ended with {:?}", ended.await),
        );
    }

    pub(super) async fn lead(self) {
        let leader = self
            .locks
            .leader("leader")
            .renewed_lease(Duration::from_secs(1).min(self.locks.engine.settings.lease));
        let ended = leader.run(async |guard| {
            let _guard = self.checker.enters_among("leader", 1, guard);
            sleep(millis(0..3000)).await;
        });
        self.checker.require(
            false,
            format_args!("the leader ended with {:?}", ended.await),
        );
    }
}
