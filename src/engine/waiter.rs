//! Asking the store for one name until it is granted.
//!
//! A [`Waiter`] asks, and after a refusal sleeps until a signal or its next poll. Asking again keeps
//! its place in the line. It can be cancelled anywhere: dropping it gives up whatever the store may
//! have for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use super::fairness::{Courtesy, Streak};
use super::lease::{Grant, Lease};
use super::policy::{Policy, Purpose};
use super::queue::{Permit, no_answer};
use super::readers::ReadGroup;
use super::request::{AcquireError, Deadline, LockRequest, MAX_ASK_PAUSE, within};
use super::shared::Engine;
use super::subscription::{Inbox, News};
use super::taker::Taker;
use super::validity::Confirmation;
use crate::backoff::Backoff;
use crate::error::{Cause, Error};
use crate::name::LockName;
use crate::store::{
    Attempt, Busy, Capabilities, Failure, LeaseSpec, LineUse, Lookup, Offer, PLACE_LIFE, Pending,
};

/// How often a caller that tries once asks again after a split vote. Without this, all who split it
/// would be told that a free name is busy.
const SPLIT_VOTE_RETRIES: u8 = 3;

/// How long until a waiter asks again unprompted. Three of these fit in the life of a place.
fn poll_interval() -> Duration {
    Duration::from_millis(fastrand::u64(500..800))
}

impl Engine {
    pub(super) fn check_deadline(&self, deadline: &Deadline) -> Result<(), Error> {
        if deadline.outlasts_shutdown {
            Ok(())
        } else {
            self.check_open()
        }
    }

    pub(crate) fn check_outage(&self, name: &LockName, deadline: &Deadline) -> Result<(), Error> {
        match self.store.backend().outage(name) {
            Some((since, cause)) if Some(since) < deadline.long_outage => {
                Err(Error::Unavailable(cause))
            }
            _ => Ok(()),
        }
    }
}

pub(super) struct Waiter<'a> {
    engine: &'a Arc<Engine>,
    request: &'a LockRequest,
    deadline: &'a Deadline,
    policy: Policy,
    spec: LeaseSpec,
    /// The store may have a lease or a place in the line for this holder.
    is_known: bool,
    /// The number of its place in the line, and how long an offer to that place can be relied on.
    place: Option<Box<(u64, Confirmation)>>,
    /// What it says if its wait runs out now.
    refusal: Option<Error>,
    inbox: Option<Inbox>,
    /// The readers for whom it asks. Their last member cleans up in its place.
    group: Option<&'a Arc<ReadGroup>>,
    /// Who waits, and since when if it was in the queue first.
    taker: (&'a Taker, Option<Instant>),
}

/// What came of asking the store once.
enum Asked {
    Granted(u64, Confirmation),
    /// Ask again after this long at the latest.
    Busy(Duration),
    SplitVote(Duration),
    Failed(Cause),
}

impl<'a> Waiter<'a> {
    /// `refusal` is what it has learnt in the queue, if anything.
    pub(super) fn new(
        engine: &'a Arc<Engine>,
        request: &'a LockRequest,
        name: &LockName,
        deadline: &'a Deadline,
        policy: Policy,
        refusal: Option<Error>,
        taker: (&'a Taker, Option<Instant>),
    ) -> Self {
        let ttl = request.lease.ttl(&engine.settings);
        let spec = LeaseSpec {
            name: name.clone(),
            holder: engine.new_holder(),
            kind: request.kind,
            ttl,
        };
        Self {
            engine,
            request,
            deadline,
            policy,
            spec,
            is_known: false,
            place: None,
            refusal,
            inbox: None,
            group: None,
            taker,
        }
    }

    pub(super) fn for_group(mut self, group: &'a Arc<ReadGroup>) -> Self {
        (self.spec.holder, self.group) = (group.holder, Some(group));
        self
    }

    /// Returns the grant's number, and the store's word for it.
    pub(super) async fn wait(
        &mut self,
        permit: &mut Permit<Lease>,
        is_quiet: bool,
    ) -> Result<(u64, Confirmation), AcquireError> {
        let mut line_use = if is_quiet {
            self.policy.first_try
        } else {
            self.policy.contended_try
        };
        let mut courtesy = None;
        if !is_quiet {
            self.inbox = permit.inbox(self.spec.holder, self.spec.kind.is_exclusive());
            courtesy = permit.take_courtesy().filter(|_| !self.deadline.tries_once);
        }
        let mut backoff = Backoff::default();
        let mut split_votes = 0;
        loop {
            if let Some(courtesy) = courtesy {
                Box::pin(self.stand_back(permit, courtesy)).await;
            }
            let is_prompted = match self.ask(permit, line_use).await? {
                Asked::Granted(number, confirmation) => return Ok((number, confirmation)),
                Asked::SplitVote(delay)
                    if self.deadline.tries_once && split_votes < SPLIT_VOTE_RETRIES =>
                {
                    split_votes += 1;
                    self.refusal = Some(Error::Busy);
                    Box::pin(sleep_until(self.deadline.cap(delay))).await;
                    continue;
                }
                Asked::Busy(delay) | Asked::SplitVote(delay) => {
                    backoff = Backoff::default();
                    self.note_refusal(permit, Error::Busy)?;
                    self.listen(permit);
                    // A new inbox soon says to ask again, which is when it takes its place in the line.
                    line_use = self.policy.contended_try;
                    let news = Box::pin(self.await_news(delay)).await;
                    if let Some(News::Offered(offer)) = news
                        && let Some(grant) = self.accept(offer)
                    {
                        return Ok(grant);
                    }
                    news.is_some()
                }
                Asked::Failed(cause) => {
                    tracing::debug!(%cause, "no lock from the store");
                    self.note_refusal(permit, Error::Unavailable(cause))?;
                    self.engine.check_outage(&self.spec.name, self.deadline)?;
                    line_use = self.policy.contended_try;
                    Box::pin(sleep_until(self.deadline.cap(backoff.next(MAX_ASK_PAUSE)))).await;
                    false
                }
            };
            if !is_prompted {
                courtesy = None;
            }
            if !self.deadline.allows_another_try() {
                return Err(self.overdue());
            }
        }
    }

    fn overdue(&self) -> AcquireError {
        self.refusal.clone().unwrap_or_else(no_answer).into()
    }

    /// Returns the refusal if it is final.
    fn note_refusal(&mut self, permit: &mut Permit<Lease>, refusal: Error) -> Result<(), Error> {
        if let Some(group) = self.group {
            group.refused(&refusal);
        }
        let (taker, since) = self.taker;
        permit.report_refusal(&refusal, || taker.starts_waiting(self.spec.kind, since));
        if !self.deadline.allows_another_try() {
            return Err(refusal);
        }
        self.engine.wait_alarm.ring();
        self.refusal = Some(refusal);
        Ok(())
    }

    fn listen(&mut self, permit: &Permit<Lease>) {
        if self.inbox.as_ref().is_none_or(Inbox::is_closed) {
            let (holder, is_exclusive) = (self.spec.holder, self.spec.kind.is_exclusive());
            self.inbox = Some(permit.listen(&self.engine.store, holder, is_exclusive));
        }
    }

    async fn stand_back(&mut self, permit: &Permit<Lease>, courtesy: Courtesy) {
        self.listen(permit);
        if let Some(inbox) = &self.inbox {
            courtesy.stand_back(inbox, self.deadline).await;
        }
    }

    /// Returns `None` when it is time to ask again unprompted.
    async fn await_news(&self, delay: Duration) -> Option<News> {
        let inbox = self.inbox.as_ref()?;
        inbox.set_place(self.place.as_ref().map(|place| place.0));
        // A lock that is passed to a waiter who cannot hear stays idle until that waiter asks.
        let is_deaf = self.policy.contended_try == LineUse::Join && inbox.is_first_and_deaf();
        let interval = if is_deaf {
            poll_interval() / 16
        } else {
            poll_interval()
        };
        let delay = (delay + Duration::from_millis(1)).min(interval);
        timeout_at(self.deadline.cap(delay), inbox.news())
            .await
            .ok()
    }

    /// Takes a lock that a release has passed on, with no round trip.
    ///
    /// The store made the offer after it last confirmed this place, and keeps the lock for as long
    /// as the place would have lasted. So the lease is counted from when that place was asked for.
    /// If too little of that is left, or anything is in doubt, the waiter asks the store instead.
    fn accept(&mut self, offer: Offer) -> Option<(u64, Confirmation)> {
        let (number, confirmation) = *self.place.take()?;
        let is_sound = number == offer.place
            && confirmation.epoch == self.engine.epoch.current()
            && confirmation.lasts(confirmation.ttl * 2 / 5)
            && !self.request.lease.is_fixed()
            && self.engine.check_deadline(self.deadline).is_ok();
        is_sound.then_some((offer.grant, confirmation))
    }

    pub(super) fn into_grant(mut self, number: u64, confirmation: Confirmation) -> Grant {
        self.is_known = false;
        Grant {
            spec: self.spec.clone(),
            purpose: self.request.purpose,
            policy: self.policy,
            is_fixed: self.request.lease.is_fixed(),
            streak: Streak::of_grant(number),
            confirmation,
            group: None,
        }
    }

    async fn ask(
        &mut self,
        permit: &Permit<Lease>,
        mut line_use: LineUse,
    ) -> Result<Asked, AcquireError> {
        self.engine.check_deadline(self.deadline)?;
        if self.deadline.tries_once && line_use == LineUse::Join {
            line_use = LineUse::Respect;
        }
        if let Some(inbox) = &self.inbox {
            inbox.clear();
        }
        let (sent, epoch) = (Instant::now(), self.engine.epoch.current());
        let confirmed = |ttl, provisional| Confirmation {
            sent,
            ttl,
            epoch,
            provisional,
        };
        let was_known = std::mem::replace(&mut self.is_known, true);
        self.place = None;
        let attempt = if self.request.purpose == Purpose::Claim {
            Box::pin(self.claim(permit, was_known)).await?
        } else {
            let answer = self.submit_acquire(line_use);
            within(self.deadline.answer_end, answer)
                .await
                .ok_or_else(|| self.overdue())?
        };

        let (asked, is_known) = match attempt {
            Ok(Attempt::Granted(number, provisional)) => {
                let confirmation = confirmed(self.spec.ttl, provisional);
                if confirmation.lasts(Duration::ZERO) {
                    return Ok(Asked::Granted(number, confirmation));
                }
                return Ok(Asked::Failed(Cause::new(
                    "the grant arrived after its lease had run out",
                )));
            }
            Ok(Attempt::Busy(Busy { retry_after, place })) => {
                let life = self.spec.ttl.min(PLACE_LIFE);
                self.place =
                    place.map(|place| Box::new((place.number, confirmed(life, place.provisional))));
                (
                    Asked::Busy(retry_after),
                    was_known || line_use == LineUse::Join,
                )
            }
            Ok(Attempt::SplitVote { retry_after }) => (Asked::SplitVote(retry_after), was_known),
            Err(Failure::NotSent(cause)) => (Asked::Failed(cause), was_known),
            Err(Failure::Unknown(cause)) => (Asked::Failed(cause), true),
            Err(failure @ (Failure::NotALock | Failure::Stopped)) => {
                self.is_known = was_known;
                return Err(Error::from(failure).into());
            }
        };
        self.is_known = is_known;
        if let Capabilities::Quorum { .. } = self.engine.capabilities {
            // The quorum has released this holder on the members that granted it.
            (self.spec.holder, self.is_known) = (self.engine.new_holder(), false);
        }
        Ok(asked)
    }

    fn submit_acquire(&self, line_use: LineUse) -> Pending<Attempt> {
        let (store, spec) = (&self.engine.store, self.spec.clone());
        let Some(group) = self.group.cloned() else {
            return store.acquire(spec, line_use);
        };
        let engine = Arc::downgrade(self.engine);
        group.asked();
        store.acquire_shared(spec.clone(), line_use, move |is_unclaimed_grant| {
            group.answered();
            // The last member's release may have overtaken this grant.
            if is_unclaimed_grant
                && !group.has_members()
                && let Some(engine) = engine.upgrade()
            {
                engine.abandon(spec);
            }
        })
    }

    /// Asks as an acquire does, unless the name has a record.
    async fn claim(
        &mut self,
        permit: &Permit<Lease>,
        was_known: bool,
    ) -> Result<Result<Attempt, Failure>, AcquireError> {
        let (store, forgettings) = (&self.engine.store, self.engine.forgettings.load(SeqCst));
        let lookup = within(self.deadline.answer_end, store.claim(self.spec.clone())).await;
        let record = match lookup.ok_or_else(|| self.overdue())? {
            Err(failure) => return Ok(Err(failure)),
            Ok(Lookup::Unrecorded(attempt)) => return Ok(Ok(attempt)),
            Ok(Lookup::Recorded(record)) => record,
            // The wait is for other holders. A replay takes as long as its record takes to arrive.
            Ok(Lookup::LargeRecord { size }) => {
                match store.fetch(self.spec.name.clone(), size).await {
                    Err(failure) => return Ok(Err(failure)),
                    Ok(None) => {
                        return Ok(Ok(Attempt::Busy(Busy {
                            retry_after: Duration::ZERO,
                            place: None,
                        })));
                    }
                    Ok(Some(record)) => record,
                }
            }
        };
        self.is_known = was_known;
        let recorded = AcquireError::Recorded(record);
        // A caller that has forgotten the record since it was read must not be given it.
        if self.engine.forgettings.load(SeqCst) == forgettings {
            permit.refuse_all(&recorded);
        }
        Err(recorded)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.is_known && self.group.is_none() {
            self.engine.abandon(self.spec.clone());
        }
    }
}
