//! A claim: the lease under which work is done once, and which ends by becoming a record.

use std::sync::Arc;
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
        let Some(held) = self.guard.locks.first() else {
            return Done(None);
        };
        self.set_awaits_record(true);
        let spec = self.guard.owner().engine().spec(&held.lease, Kind::Plain);
        Done(Some(Attempts {
            claim: self,
            lease: spec.ttl,
            spec: LeaseSpec { ttl: keep, ..spec },
            record: brief.clone(),
            brief,
            pending: None,
            refusals: 0,
        }))
    }

    /// Ends a claim that the store no longer has, so that there is nothing to release.
    fn end_locally(&mut self, was_lost: bool) {
        if let Some(held) = self.guard.locks.pop() {
            self.guard.meter.finish(|| was_lost);
            self.guard.owner().end_claim(&held);
        }
    }

    fn set_awaits_record(&self, awaits_record: bool) {
        for held in &self.guard.locks {
            held.lease.set_awaits_record(awaits_record);
        }
    }
}

/// If it is dropped before its record is stored, the claim is not released and the attempts go on in the
/// background. They last up to the longest hold, or for one lease once another claim is in the way.
pub(crate) struct Done(Option<Attempts>);

struct Attempts {
    claim: Claim,
    /// The length of the claim's lease.
    lease: Duration,
    /// The claim's name and holder, and how long the record is kept.
    spec: LeaseSpec,
    record: Bytes,
    /// Says only that the work was done. It takes the place of a record that the store cannot take.
    brief: Bytes,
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
        let limit = Instant::now() + attempts.engine().settings.store_timeout();
        match within(Some(limit), attempts.attempt()).await {
            Some(Attempted::Stored) => self.0 = None,
            Some(Attempted::Blocked | Attempted::Impossible) => {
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

enum Attempted {
    /// The store has a record: this one, or an earlier one that it keeps.
    Stored,
    /// Another claim is in the way.
    Blocked,
    /// The key holds something else, which no retry will change.
    Impossible,
    Failed,
}

impl Attempts {
    fn engine(&self) -> &Arc<Engine> {
        self.claim.guard.owner().engine()
    }

    /// It can be cancelled and called again.
    async fn attempt(&mut self) -> Attempted {
        loop {
            let engine = self.claim.guard.owner().engine();
            let pending = self
                .pending
                .get_or_insert_with(|| engine.store.record(self.spec.clone(), self.record.clone()));
            let outcome = pending.await;
            self.pending = None;
            let is_too_large = match outcome {
                Ok(Recording::Stored) => {
                    self.claim.end_locally(false);
                    return Attempted::Stored;
                }
                Ok(Recording::NoRoom) => true,
                Ok(Recording::Superseded) => {
                    self.claim.end_locally(true);
                    return Attempted::Blocked;
                }
                Err(Failure::NotALock) => return Attempted::Impossible,
                Err(failure) => {
                    if engine.store.backend().health_for(&self.spec.name).is_ok() {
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

    async fn keep_trying(mut self, mut give_up: Instant) {
        let mut backoff = Backoff::default();
        loop {
            match self.attempt().await {
                Attempted::Stored => return,
                Attempted::Impossible => break,
                // A promoted replica may have a claim that was released long ago. Nobody renews that, so
                // one that outlasts a lease is a successor's, which will store its own record.
                Attempted::Blocked => give_up = give_up.min(Instant::now() + self.lease),
                Attempted::Failed => {}
            }
            if Instant::now() >= give_up {
                break;
            }
            sleep(backoff.next(MAX_RECORD_PAUSE)).await;
        }
        tracing::error!("finished work could not be recorded, so it may run again");
    }
}

impl Drop for Done {
    fn drop(&mut self) {
        if let Some(attempts) = self.0.take() {
            let engine = attempts.engine().clone();
            let give_up = Instant::now() + attempts.claim.longest_hold;
            engine.spawn(attempts.keep_trying(give_up));
        }
    }
}
