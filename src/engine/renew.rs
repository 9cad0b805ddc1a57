//! One renewal of one lease.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use super::lease::Lease;
use super::shared::Engine;
use super::telemetry;
use super::validity::Confirmation;
use crate::error::Error;
use crate::store::{Failure, LeaseSpec, Renewal};

impl Engine {
    /// `allowance` is kept until the store answers.
    pub(super) fn renew(
        self: &Arc<Self>,
        lease: Arc<Lease>,
        allowance: Option<OwnedSemaphorePermit>,
    ) {
        let Some((kind, pass)) = lease.start_renewal() else {
            return;
        };
        let spec = LeaseSpec {
            ttl: lease.renewal_ttl(),
            ..self.spec(&lease, kind)
        };
        if let Some(holder) = pass {
            self.submit_renewal(
                lease.clone(),
                LeaseSpec {
                    holder,
                    ..spec.clone()
                },
                |_, _| {},
            );
        }
        let (sent, epoch) = (Instant::now(), self.epoch.current());
        self.submit_renewal(lease, spec, move |lease, outcome| {
            drop(allowance);
            match outcome {
                Ok(Renewal::Extended(provisional) | Renewal::Restored(provisional)) => {
                    lease.renewed(Confirmation {
                        sent,
                        ttl: lease.ttl,
                        epoch,
                        provisional,
                    });
                }
                Ok(Renewal::NotHeld) | Err(Failure::NotALock) => {
                    lease.lose("the store no longer has it")
                }
                Err(failure) => {
                    telemetry::renewal_failed(&lease.name, &failure.into_cause());
                    lease.renewal_failed(epoch);
                }
            }
        });
    }

    /// Asks the store whether it still has the lease.
    pub(crate) async fn verify(self: &Arc<Self>, lease: &Arc<Lease>) -> Result<(), Error> {
        let (kind, _) = lease.current().ok_or(Error::Lost)?;
        let spec = LeaseSpec {
            ttl: lease.renewal_ttl(),
            ..self.spec(lease, kind)
        };
        let (sender, receiver) = oneshot::channel();
        self.submit_renewal(lease.clone(), spec, |_, outcome| drop(sender.send(outcome)));
        match receiver.await.unwrap_or(Err(Failure::Stopped))? {
            Renewal::Extended(_) | Renewal::Restored(_) => Ok(()),
            Renewal::NotHeld => {
                lease.lose("the store no longer has it");
                Err(Error::Lost)
            }
        }
    }

    fn submit_renewal(
        self: &Arc<Self>,
        lease: Arc<Lease>,
        spec: LeaseSpec,
        then: impl FnOnce(&Lease, Result<Renewal, Failure>) + Send + 'static,
    ) {
        let (engine, holder, kind) = (Arc::downgrade(self), spec.holder, spec.kind);
        self.store.renew(spec, move |outcome| {
            // The lease's release may have overtaken this renewal, which a new master takes as a
            // request to put the lease back.
            let may_have_restored =
                matches!(outcome, Ok(Renewal::Restored(_)) | Err(Failure::Unknown(_)));
            then(&lease, outcome);
            if may_have_restored
                && lease.is_done_with(holder)
                && let Some(engine) = engine.upgrade()
            {
                engine.abandon(LeaseSpec {
                    holder,
                    ..engine.spec(&lease, kind)
                });
            }
        });
    }
}
