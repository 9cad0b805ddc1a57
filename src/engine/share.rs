//! One reader's way to a lease as a member of a [`ReadGroup`].

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};

use super::fairness::Streak;
use super::lease::{Grant, Lease};
use super::policy::Policy;
use super::queue::{Permit, no_answer};
use super::readers::{Next, ReadGroup, STALE_AFTER};
use super::request::{AcquireError, Deadline, LockRequest, within};
use super::shared::Engine;
use super::taker::Taker;
use super::validity::Confirmation;
use super::waiter::Waiter;
use crate::error::Error;
use crate::name::LockName;
use crate::platform;
use crate::store::LeaseSpec;

/// How long a member waits for a stalled asker before it leaves. If the whole process was paused, the
/// asker is about to run, and leaving would only cost the member its place in the line.
const ASKER_GRACE: Duration = Duration::from_millis(100);

/// What came of a reader's time in a group.
pub(super) enum Shared {
    Granted(Grant),
    /// It must ask for itself. This is the group's last refusal, if it had one.
    Left(Option<Error>),
}

/// A member that has no lease yet. If it gives up as the last, it frees whatever the store has for the group.
struct Member<'a> {
    engine: &'a Arc<Engine>,
    group: Arc<ReadGroup>,
    /// `None` once its lease has taken the membership over.
    spec: Option<LeaseSpec>,
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        if let Some(spec) = self.spec.take()
            && self.group.give_up()
        {
            self.engine.abandon(spec);
        }
    }
}

/// What one reader asks for.
pub(super) struct Reader<'a> {
    pub(super) engine: &'a Arc<Engine>,
    pub(super) request: &'a LockRequest,
    pub(super) name: &'a LockName,
    pub(super) deadline: &'a Deadline,
    pub(super) policy: Policy,
    pub(super) taker: &'a Taker,
}

impl Reader<'_> {
    pub(super) async fn share(self, permit: &mut Permit<Lease>) -> Result<Shared, AcquireError> {
        let engine = self.engine;
        let (group, position) = permit.join_readers(|| engine.new_holder());
        let spec = LeaseSpec {
            name: self.name.clone(),
            holder: group.holder,
            kind: self.request.kind,
            ttl: engine.settings.lease,
        };
        let mut member = Member {
            engine,
            group: group.clone(),
            spec: Some(spec.clone()),
        };
        let Some((number, confirmation)) = self.wait(&group, &spec, permit).await? else {
            return Ok(Shared::Left(group.refusal()));
        };
        member.spec = None;
        Ok(Shared::Granted(Grant {
            spec,
            purpose: self.request.purpose,
            policy: self.policy,
            is_fixed: false,
            streak: Streak::of_member(number, position),
            confirmation,
            group: Some(group),
        }))
    }

    async fn wait(
        &self,
        group: &Arc<ReadGroup>,
        spec: &LeaseSpec,
        permit: &mut Permit<Lease>,
    ) -> Result<Option<(u64, Confirmation)>, AcquireError> {
        let Self {
            engine,
            deadline,
            taker,
            ..
        } = *self;
        let mut was_stalled = false;
        loop {
            engine.check_deadline(deadline)?;
            let changed = group.changed.notified();
            let next = group.next();
            let is_stalled = matches!(next, Next::Stalled);
            let end = match next {
                Next::Enter(number, confirmation) => return Ok(Some((number, confirmation))),
                Next::Leave => return Ok(None),
                Next::Stalled if was_stalled => return Ok(None),
                Next::Stalled => deadline.answer_end,
                Next::Ask(asking) => {
                    let waiter = Waiter::new(
                        engine,
                        self.request,
                        self.name,
                        deadline,
                        self.policy,
                        group.refusal(),
                        (taker, None),
                    );
                    let mut waiter = Box::new(waiter.for_group(group));
                    let (number, confirmation) = Box::pin(waiter.wait(permit, false)).await?;
                    drop(waiter);
                    asking.granted(number, confirmation.clone());
                    if group.has_waiting()
                        && let Ok(runtime) = Handle::try_current()
                    {
                        let (engine, group) = (Arc::downgrade(engine), group.clone());
                        platform::spawn(&runtime, expel_late(engine, group, spec.clone()));
                    }
                    return Ok(Some((number, confirmation)));
                }
                Next::Wait(Some(refusal)) => {
                    permit.report_refusal(&refusal, || taker.starts_waiting(spec.kind, None));
                    engine.check_outage(self.name, deadline)?;
                    deadline.end
                }
                // A short wait may end before the store has answered anyone.
                Next::Wait(None) => deadline.answer_end,
            };
            was_stalled = is_stalled;
            let next_look = Instant::now() + if is_stalled { ASKER_GRACE } else { STALE_AFTER };
            if end.is_none_or(|end| next_look < end) {
                within(Some(next_look), changed).await;
            } else if within(end, changed).await.is_none() {
                return Err(group.refusal().unwrap_or_else(no_answer).into());
            }
        }
    }
}

/// Expels the members that do not enter on a group's grant while it is fresh. They are not being polled,
/// so nothing else would release the holder once the other members have finished.
async fn expel_late(engine: Weak<Engine>, group: Arc<ReadGroup>, spec: LeaseSpec) {
    let all_entered = async {
        loop {
            let changed = group.changed.notified();
            if !group.has_waiting() {
                return;
            }
            changed.await;
        }
    };
    if timeout(STALE_AFTER, all_entered).await.is_err()
        && group.expel_waiting()
        && let Some(engine) = engine.upgrade()
    {
        engine.abandon(spec);
    }
}
