//! Re-entry across services.
//!
//! Issuing a pass adds a holder to the lock whose id is a hash of the pass, so the store can check
//! one without keeping it. A guest adds its own holder if that one is there. The lock is free when
//! all three kinds of holder have gone, and the pass's goes with its issuer.
//!
//! The guests of one pass enter one at a time. Each first takes the pass's *seat*, which is an
//! ordinary lock with a reserved name.

use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use super::fairness::Streak;
use super::lease::{Grant, IssuedPass, Lease};
use super::policy::{Policy, Purpose};
use super::queue::{Joined, no_answer};
use super::request::{Deadline, LockRequest, MAX_ASK_PAUSE, within};
use super::shared::Engine;
use super::taker::Taker;
use super::validity::Confirmation;
use crate::backoff::Backoff;
use crate::error::Error;
use crate::kind::Kind;
use crate::name::{LockName, RESERVED, Space};
use crate::platform;
use crate::store::{Failure, Holder, LeaseSpec, Renewal};

const KINDS: [Kind; 4] = [Kind::Plain, Kind::Fair, Kind::Read, Kind::Write];

fn digest(parts: [&str; 2]) -> u128 {
    let digest = Sha256::new()
        .chain_update(parts[0])
        .chain_update([0])
        .chain_update(parts[1])
        .finalize();
    digest
        .iter()
        .take(16)
        .fold(0, |bits, &byte| bits << 8 | u128::from(byte))
}

/// Saves a guest from trying the entries that are for other names.
fn tag(name: &LockName) -> String {
    format!("{:016x}", digest(["", name.as_str()]) as u64)
}

fn holder(name: &LockName, entry: &str) -> Holder {
    Holder {
        client: Uuid::from_u128(digest([entry, name.as_str()])),
        serial: 0,
    }
}

/// The kind and the token in an entry for the name with this tag. The store decides if it is real.
fn read(entry: &str, tag: &str) -> Option<(Kind, i64)> {
    let mut fields = entry.strip_prefix(tag)?.strip_prefix('.')?.split('.');
    let (kind, fence) = (fields.next()?, fields.next()?.parse().ok()?);
    Some((
        KINDS.into_iter().find(|known| known.to_string() == kind)?,
        fence,
    ))
}

impl Engine {
    /// Returns one name's entry in a pass: `<name's tag>.<kind>.<fencing token>.<secret>`.
    pub(crate) async fn issue_pass(&self, lease: &Lease, fence: i64) -> Result<String, Error> {
        if let Some(reason) = self.plain_only() {
            return Err(Error::Unsupported(reason));
        }
        if Space::of(&lease.name).0 == Space::Permits {
            return Err(Error::Unsupported("a permit cannot be shared with a pass"));
        }
        let make = |kind| {
            let text = format!(
                "{}.{kind}.{fence}.{}",
                tag(&lease.name),
                platform::random_id().simple()
            );
            IssuedPass {
                holder: holder(&lease.name, &text),
                text,
            }
        };
        let (kind, pass) = lease.pass(make).ok_or(Error::Lost)?;
        let issuer = self.spec(lease, kind);
        let host = issuer.holder;
        let spec = LeaseSpec {
            holder: pass.holder,
            ttl: lease.renewal_ttl(),
            ..issuer
        };
        match self.store.join(spec, host).await? {
            Renewal::Extended(_) | Renewal::Restored(_) => Ok(pass.text),
            Renewal::NotHeld => Err(Error::Lost),
        }
    }

    /// Enters a hold with one of the passes, if any is good for this name. The caller must pass the
    /// lease to [`Self::adopt`] before it next awaits anything.
    pub(crate) async fn join_as_guest(
        self: &Arc<Self>,
        request: &LockRequest,
        name: &LockName,
        deadline: &Deadline,
        passes: &[String],
        taker: &Taker,
    ) -> Result<Option<Arc<Lease>>, Error> {
        let tag = tag(name);
        for entry in passes {
            let Some((kind, fence)) = read(entry, &tag) else {
                continue;
            };
            let ttl = request.lease.ttl(&self.settings);
            let spec = LeaseSpec {
                name: name.clone(),
                holder: self.new_holder(),
                kind,
                ttl,
            };
            let mut guest = Guest {
                engine: self,
                stage: Stage::Joining(spec.clone()),
            };
            let pass = holder(name, entry);
            let Some(confirmation) = self.join(&spec, pass, deadline).await? else {
                continue;
            };
            if request.kind.is_exclusive() && !kind.is_exclusive() {
                return Err(Error::Upgrade);
            }
            let lease = self.hold_as_guest(request, spec, fence, confirmation, taker)?;
            guest.stage = Stage::Joined(lease.clone());
            self.take_seat(&lease, request, pass, deadline, taker)
                .await?;
            guest.stage = Stage::Seated;
            return Ok(Some(lease));
        }
        Ok(None)
    }

    /// Returns `None` if the pass is not good.
    async fn join(
        &self,
        spec: &LeaseSpec,
        pass: Holder,
        deadline: &Deadline,
    ) -> Result<Option<Confirmation>, Error> {
        let mut backoff = Backoff::default();
        loop {
            let (sent, epoch) = (Instant::now(), self.epoch.current());
            let error = match within(deadline.answer_end, self.store.join(spec.clone(), pass)).await
            {
                Some(Ok(Renewal::Extended(provisional) | Renewal::Restored(provisional))) => {
                    let confirmation = Confirmation {
                        sent,
                        ttl: spec.ttl,
                        epoch,
                        provisional,
                    };
                    if confirmation.lasts(Duration::ZERO) {
                        return Ok(Some(confirmation));
                    }
                    no_answer()
                }
                Some(Ok(Renewal::NotHeld) | Err(Failure::NotALock)) => return Ok(None),
                Some(Err(failure)) => failure.into(),
                None => no_answer(),
            };
            if !deadline.allows_another_try() {
                return Err(error);
            }
            sleep_until(deadline.cap(backoff.next(MAX_ASK_PAUSE))).await;
        }
    }

    fn hold_as_guest(
        self: &Arc<Self>,
        request: &LockRequest,
        spec: LeaseSpec,
        fence: i64,
        confirmation: Confirmation,
        taker: &Taker,
    ) -> Result<Arc<Lease>, Error> {
        let (purpose, is_fixed) = (Purpose::Guest, request.lease.is_fixed());
        let policy = Policy::of(purpose, spec.kind, request.lease, self.capabilities);
        // A guest takes no turn, so it is never queued, and it is not one of the waiters.
        let Joined::Admitted { permit, .. } =
            self.queues.join(&spec.name, policy, true, usize::MAX, || {
                taker.starts_waiting(spec.kind, None)
            })?
        else {
            return Err(Error::Busy);
        };
        let streak = Streak::with_fence(fence);
        Ok(self.start_lease(
            Grant {
                spec,
                purpose,
                policy,
                is_fixed,
                streak,
                confirmation,
                group: None,
            },
            permit,
        ))
    }

    async fn take_seat(
        self: &Arc<Self>,
        guest: &Lease,
        request: &LockRequest,
        pass: Holder,
        deadline: &Deadline,
        taker: &Taker,
    ) -> Result<(), Error> {
        let name = LockName::from(format!("{RESERVED}pass:{}", pass.client.simple()));
        let mut for_seat = LockRequest::new(&self.settings, [name.clone()], request.label.clone());
        for_seat.purpose = Purpose::Seat;
        // It goes by the pass, since a guest that reads may go on to write if its pass allows that.
        for_seat.kind = if guest.current().is_none_or(|(kind, _)| kind.is_exclusive()) {
            Kind::Fair
        } else {
            Kind::Read
        };
        let seat = self.acquire(&for_seat, &name, deadline, taker).await?;
        if let Some(unwanted) = guest.attach_seat(seat) {
            self.release(&unwanted, None);
        }
        Ok(())
    }
}

/// Leaves the lock again if it is dropped before it has a seat.
struct Guest<'a> {
    engine: &'a Arc<Engine>,
    stage: Stage,
}

enum Stage {
    Joining(LeaseSpec),
    Joined(Arc<Lease>),
    Seated,
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        match &self.stage {
            Stage::Joining(spec) => self.engine.abandon(spec.clone()),
            Stage::Joined(lease) => self.engine.release(lease, None),
            Stage::Seated => {}
        }
    }
}
