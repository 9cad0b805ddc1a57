//! A claim: the lease under which work is done once, and which ends by becoming a record.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::chain::Scope;
use super::guard::Guard;
use crate::backoff::Backoff;
use crate::engine::{AcquireError, Engine, Label, LockRequest, Purpose, within};
use crate::error::Error;
use crate::kind::Kind;
use crate::name::{LockName, Space};
use crate::store::{Failure, LeaseSpec, Pending, Recording};

/// The longest pause between attempts to store a record.
const MAX_RECORD_PAUSE: Duration = Duration::from_millis(500);
/// A record that a healthy master has failed to take this often is too large for it.
const MAX_REFUSALS: u8 = 5;
/// A record of unknown size is fetched as a large one, so that it delays no lock.
const ASSUMED_RECORD_SIZE: usize = 64 * 1024;

pub(crate) enum Claimed {
    First(Claim),
    Recorded(Bytes),
}

/// Dropping it lets the next claimant do the work.
pub(crate) struct Claim {
    guard: Guard,
    longest_hold: Duration,
}

/// What is stored under an id.
pub(crate) enum Progress {
    Nothing,
    Claimed,
    Recorded(Bytes),
}

pub(crate) async fn look_up(engine: &Engine, id: &str) -> Result<Progress, Error> {
    let name = Space::Request.name_for(id);
    match engine.store.inspect(name.clone()).await {
        Ok(Some(_)) => return Ok(Progress::Claimed),
        Ok(None) | Err(Failure::NotALock) => {}
        Err(failure) => return Err(failure.into()),
    }
    let record = engine.store.fetch(name, ASSUMED_RECORD_SIZE).await?;
    Ok(record.map_or(Progress::Nothing, Progress::Recorded))
}

/// Deletes a record, and returns whether there was one.
pub(crate) async fn forget(engine: &Engine, name: LockName) -> Result<bool, Error> {
    engine.forgettings.fetch_add(1, SeqCst);
    Ok(engine.store.forget(name).await?)
}

impl Scope {
    /// Looks the record up and claims it if there is none, in one step.
    pub(crate) async fn claim(
        &self,
        id: &str,
        wait: Duration,
        label: Label,
    ) -> Result<Claimed, Error> {
        let settings = &self.owner.engine().settings;
        let mut request = LockRequest::new(settings, [Space::Request.name_for(id)], label);
        (request.purpose, request.wait) = (Purpose::Claim, Some(wait));
        // `wait` is for duplicates, and may be zero. That must not turn every failover into a refusal.
        request.waits_out_outage = true;
        match self.take_for_layer(&request).await {
            Ok(guard) => Ok(Claimed::First(Claim {
                guard,
                longest_hold: self.longest_hold.unwrap_or(settings.longest_hold),
            })),
            Err(AcquireError::Recorded(record)) => Ok(Claimed::Recorded(record)),
            Err(AcquireError::Refused(error)) => Err(error),
        }
    }
}

impl Claim {
    /// `guard` must be that of a request whose purpose is a claim.
    pub(crate) fn new(guard: Guard) -> Self {
        let longest_hold = guard.owner().engine().settings.longest_hold;
        Self {
            guard,
            longest_hold,
        }
    }

    pub(crate) fn fence(&self) -> i64 {
        self.guard.fence()
    }

    pub(crate) async fn release(self) {
        self.guard.release().await;
    }

    /// Says that the work is done. From here on, a record is stored whatever happens: the one given
    /// to [`Done::store`], or else `brief`, which must be tiny.
    pub(crate) fn done(self, brief: Bytes, keep: Duration) -> Done {
        self.set_awaits_record(true);
        Done(Some(Attempts {
            claim: self,
            record: brief.clone(),
            brief,
            keep,
            pending: None,
            refusals: 0,
        }))
    }

    fn set_awaits_record(&self, awaits_record: bool) {
        for held in &self.guard.locks {
            held.lease.set_awaits_record(awaits_record);
        }
    }
}

/// If it is dropped before its record is stored, the claim stays held and the attempts go on in the
/// background, up to the longest hold.
pub(crate) struct Done(Option<Attempts>);

struct Attempts {
    claim: Claim,
    record: Bytes,
    /// Says only that the work was done. It takes the place of a record that the store cannot take.
    brief: Bytes,
    keep: Duration,
    /// The attempt that is under way. It is kept here so that a slow one is awaited and not repeated.
    pending: Option<Pending<Recording>>,
    refusals: u8,
}

impl Done {
    /// Takes back that the work is done, before anything has been stored.
    pub(crate) async fn retract(mut self) {
        if let Some(attempts) = self.0.take() {
            attempts.claim.set_awaits_record(false);
            attempts.claim.release().await;
        }
    }

    /// Returns after the first attempt, or when that has taken as long as the store's time-out. Whatever
    /// it returns, a record that is not yet stored is tried again in the background.
    pub(crate) async fn store(mut self, record: Option<Bytes>) -> Result<(), Superseded> {
        let Some(attempts) = &mut self.0 else {
            return Ok(());
        };
        if let Some(record) = record {
            attempts.record = record;
        }
        let limit = Instant::now()
            + attempts
                .claim
                .guard
                .owner()
                .engine()
                .settings
                .store_timeout();
        match within(Some(limit), attempts.attempt()).await {
            Some(Attempted::Stored) => self.0 = None,
            Some(Attempted::Blocked) => {
                tracing::warn!(
                    "a claim was lost before it was recorded, so its work may be running again"
                );
                return Err(Superseded);
            }
            Some(Attempted::Failed) | None => {}
        }
        Ok(())
    }
}

/// The claim was lost, and someone else may be doing the work.
pub(crate) struct Superseded;

#[derive(PartialEq, Eq)]
enum Attempted {
    /// The store has a record: this one, or an earlier one that it keeps.
    Stored,
    /// Another claim is in the way. That may end without a record, and after a failover it may be
    /// one that was released long ago. So this is no reason to stop trying.
    Blocked,
    Failed,
}

impl Attempts {
    /// It can be cancelled and called again.
    async fn attempt(&mut self) -> Attempted {
        let guard = &mut self.claim.guard;
        loop {
            let (engine, Some(held)) = (guard.owner().engine(), guard.locks.first()) else {
                return Attempted::Stored;
            };
            let pending = self.pending.get_or_insert_with(|| {
                let claim = LeaseSpec {
                    ttl: self.keep,
                    ..engine.spec(&held.lease, Kind::Plain)
                };
                engine.store.record(claim, self.record.clone())
            });
            let outcome = pending.await;
            self.pending = None;
            let is_too_large = match outcome {
                Ok(Recording::Stored) => {
                    guard.meter.finish(|| false);
                    let held = guard.locks.remove(0);
                    guard.owner().end_recorded_claim(&held);
                    return Attempted::Stored;
                }
                Ok(Recording::NoRoom) => true,
                Ok(Recording::Superseded) | Err(Failure::NotALock) => return Attempted::Blocked,
                Err(failure) => {
                    if engine.store.backend().outage(&held.lease.name).is_none() {
                        self.refusals = self.refusals.saturating_add(1);
                    }
                    tracing::debug!(cause = %failure.into_cause(), "a record was not stored");
                    self.refusals >= MAX_REFUSALS
                }
            };
            if !is_too_large || self.record == self.brief {
                return Attempted::Failed;
            }
            tracing::warn!(
                bytes = self.record.len(),
                "Redis cannot take a response or a result, so only the fact that its work was done is recorded"
            );
            self.record = self.brief.clone();
        }
    }
}

impl Drop for Done {
    fn drop(&mut self) {
        let Some(mut attempts) = self.0.take() else {
            return;
        };
        let engine = attempts.claim.guard.owner().engine().clone();
        let give_up = Instant::now() + attempts.claim.longest_hold;
        engine.spawn(async move {
            let mut backoff = Backoff::default();
            while attempts.attempt().await != Attempted::Stored {
                if Instant::now() >= give_up {
                    return tracing::error!(
                        "finished work could not be recorded, so it may run again"
                    );
                }
                sleep(backoff.next(MAX_RECORD_PAUSE)).await;
            }
        });
    }
}
