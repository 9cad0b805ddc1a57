//! One caller's way to a lease on one name: through the queue, and then as a [`Waiter`] at the store.

use std::sync::Arc;

use super::lease::{Grant, Lease};
use super::policy::Policy;
use super::queue::{Joined, Permit, Served, Ticket, no_answer};
use super::request::{AcquireError, Deadline, LockRequest, within};
use super::share::{Reader, Shared};
use super::shared::Engine;
use super::taker::Taker;
use super::waiter::Waiter;
use crate::name::LockName;

impl Engine {
    /// The caller must pass the lease to [`Self::adopt`] before it next awaits anything. One that was
    /// cancelled in between would leave it held, and renewed for ever.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        request: &LockRequest,
        name: &LockName,
        deadline: &Deadline,
        taker: &Taker,
    ) -> Result<Arc<Lease>, AcquireError> {
        self.check_deadline(deadline)?;
        let policy = Policy::of(
            request.purpose,
            request.kind,
            request.lease,
            self.capabilities,
        );
        let mut queued_since = None;
        let presence = || {
            let presence = taker.starts_waiting(request.kind, None);
            queued_since = Some(presence.since);
            presence
        };
        let joined = self.queues.join(
            name,
            policy,
            deadline.tries_once,
            self.settings.max_waiters,
            presence,
        )?;
        let (mut permit, is_quiet, refusal) = match joined {
            Joined::Admitted {
                mut permit,
                is_quiet: false,
            } if policy.shares && !deadline.tries_once => {
                let reader = Reader {
                    engine: self,
                    request,
                    name,
                    deadline,
                    policy,
                    taker,
                };
                match Box::pin(reader.share(&mut permit)).await? {
                    Shared::Granted(grant) => return Ok(self.start_lease(grant, permit)),
                    Shared::Left(refusal) => (permit, false, refusal),
                }
            }
            Joined::Admitted { permit, is_quiet } => (permit, is_quiet, None),
            Joined::Queued {
                ticket,
                is_store_failing,
            } => {
                let mut queued = LeaveOnDrop {
                    engine: self,
                    ticket,
                };
                self.wait_alarm.ring();
                if is_store_failing {
                    self.check_outage(name, deadline)?;
                }
                let served = match within(deadline.end, queued.ticket.served()).await {
                    Some(served) => served,
                    // A short wait may end before the store has answered anyone.
                    None => match queued.ticket.stop_waiting() {
                        Some(reason) => return Err(reason.into()),
                        None => within(deadline.answer_end, queued.ticket.served())
                            .await
                            .flatten(),
                    },
                };
                match served {
                    Some(Served::Turn(permit)) => (permit, false, queued.ticket.reason()),
                    Some(Served::HandedOver(lease)) => return Ok(lease),
                    Some(Served::Refused(error)) => return Err(error),
                    None => return Err(no_answer().into()),
                }
            }
        };
        // Declared after the permit, so that its release is submitted before the next waiter's streak.
        let mut waiter = Waiter::new(
            self,
            request,
            name,
            deadline,
            policy,
            refusal,
            (taker, queued_since),
        );
        let (number, confirmation) = waiter.wait(&mut permit, is_quiet).await?;
        let grant = waiter.into_grant(number, confirmation);
        let is_short = grant.confirmation.ttl < grant.spec.ttl;
        let lease = self.start_lease(grant, permit);
        if is_short {
            Box::pin(self.confirm(&lease)).await;
        }
        Ok(lease)
    }

    /// Renews a lease that came by an offer. The store's task gets to send that before the holder
    /// starts, since the holder might block the thread.
    async fn confirm(self: &Arc<Self>, lease: &Arc<Lease>) {
        self.renew(lease.clone(), None);
        if lease.is_renewing() {
            let mut unadopted = ReleaseOnDrop {
                engine: self,
                lease: Some(lease),
            };
            tokio::task::yield_now().await;
            unadopted.lease = None;
        }
    }

    /// Makes a grant a lease, in the watchdog's care.
    pub(super) fn start_lease(self: &Arc<Self>, grant: Grant, permit: Permit<Lease>) -> Arc<Lease> {
        let epoch = grant.confirmation.epoch;
        let lease = Lease::new(grant, permit);
        self.start_watchdog();
        // The scan that followed the reconnect has missed it.
        if epoch != self.epoch.current() {
            self.schedule.scan_now();
        }
        lease
    }
}

struct ReleaseOnDrop<'a> {
    engine: &'a Arc<Engine>,
    lease: Option<&'a Lease>,
}

impl Drop for ReleaseOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(lease) = self.lease {
            self.engine.release(lease, None);
        }
    }
}

/// Passes on a lease that is handed to a waiter just as it gives up.
struct LeaveOnDrop<'a> {
    engine: &'a Arc<Engine>,
    ticket: Ticket<'a, Lease>,
}

impl Drop for LeaveOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(Served::HandedOver(lease)) = self.ticket.leave() {
            self.engine.hand_over_or_release(&lease, None);
        }
    }
}
