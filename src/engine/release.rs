//! The ways in which a lease leaves its holder.
//!
//! Nothing here waits. A release is submitted before the next waiter is let in, and commands on one
//! name run in order, so that waiter's acquire finds the lock gone.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::fairness::Courtesy;
use super::lease::{Lease, Remains};
use super::policy::Purpose;
use super::shared::Engine;
use crate::kind::Kind;
use crate::store::{Capabilities, Failure, LeaseSpec, ReleaseMode, Released};

/// How [`Guard::release`](crate::Guard::release) went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// The lock was released, and no loss of it was seen. If the lock stays with this process, as for another
    /// waiter or another reader, Redis is not asked.
    Released,
    /// The lock had been lost, so someone else may have held it meanwhile.
    Lost,
    /// Redis did not answer. The release is retried until it is done or the lease has run out.
    Unknown,
}

/// Hears how a release went.
pub(crate) type Report = oneshot::Sender<Release>;

impl Engine {
    /// Hands a lease over to the next waiter if its streak may go on, or else releases it.
    pub(crate) fn hand_over_or_release(
        self: &Arc<Self>,
        lease: &Arc<Lease>,
        report: Option<Report>,
    ) {
        let may_hand_over = lease.policy.hands_over && self.check_open().is_ok();
        if may_hand_over
            && self
                .queues
                .hand_over(&lease.name, lease, || lease.prepare_hand_over())
        {
            tracing::debug!(name = ?lease.name, "handed a lock over");
        } else {
            self.release(lease, report);
        }
    }

    /// Releases a lease in the store, unless that has been done.
    pub(crate) fn release(self: &Arc<Self>, lease: &Lease, report: Option<Report>) {
        let Some(Remains {
            kind,
            mut permit,
            pass,
            seat,
        }) = lease.end()
        else {
            return;
        };
        tracing::debug!(name = ?lease.name, "releasing a lock");
        let spec = self.spec(lease, kind);
        if let Some(holder) = pass {
            self.store.release(
                LeaseSpec {
                    holder,
                    ..spec.clone()
                },
                ReleaseMode::Quiet,
                drop,
            );
        }
        if lease.group.as_ref().is_some_and(|group| !group.leave()) {
            return;
        }
        let demand = permit.stop_holding();
        let is_wanted = demand.is_contended || demand.is_wanted_here;
        // Those who take turns are in the queue, and the others in the line.
        let has_line = demand.is_contended
            || (demand.is_wanted_here && !lease.policy.takes_turns)
            // A permit's release has no cheaper way to wake anyone.
            || kind.permit_limit().is_some();
        // Passing the lock on costs the store more, so where nobody is thought to wait, that is
        // left to the first waiter who asks.
        let (mode, members) = match self.capabilities {
            Capabilities::Full if has_line && lease.purpose != Purpose::Claim => (
                ReleaseMode::PassOn {
                    is_wanted: demand.is_wanted_here,
                },
                None,
            ),
            Capabilities::Quorum { members } if lease.purpose == Purpose::Lock => {
                (ReleaseMode::Announce, Some(members))
            }
            _ => (ReleaseMode::Announce, None),
        };
        // On a quorum, the reply tells whether to let other processes go next, so the turn waits for it.
        let turn = if members.is_some() && is_wanted {
            None
        } else {
            permit.split_turn(&self.queues, &lease.name)
        };
        let quorum = members.map(|members| (members, Instant::now()));
        // The store must outlive the release, even if this was the last use of the `Locks`.
        let engine = self.clone();
        self.store.release(spec, mode, move |outcome| {
            let rivals = count_rivals(&outcome, demand.releases_heard.is_some());
            if rivals > 0 || demand.is_contended {
                let courtesy = quorum.filter(|_| rivals > 0).map(|(members, sent)| {
                    Courtesy::new(demand.releases_heard, rivals, members, sent.elapsed())
                });
                permit.report_rivals(rivals > 0, courtesy);
            }
            drop((permit, engine));
            send(report, &outcome);
        });
        drop(turn);
        if let Some(seat) = seat {
            self.hand_over_or_release(&seat, None);
        }
    }

    /// Ends a claim without a release, because the store no longer has it, or is about to get its record.
    pub(crate) fn end_locally(&self, lease: &Lease) {
        drop(lease.end());
    }

    /// Lets readers in, once an owner has only read guards left on a write lease.
    pub(crate) fn downgrade(&self, lease: &Lease) {
        if lease.downgrade() {
            self.store.downgrade(self.spec(lease, Kind::Read));
        }
    }

    /// Releases whatever the store has for a holder that has no lease: a grant, or a place in the line.
    pub(super) fn abandon(self: &Arc<Self>, spec: LeaseSpec) {
        let engine = self.clone();
        self.store
            .release(spec, ReleaseMode::PassOn { is_wanted: false }, move |_| {
                drop(engine)
            });
    }
}

/// How many other processes listen for the name.
fn count_rivals(outcome: &Result<Released, Failure>, is_listening: bool) -> u32 {
    let listeners = outcome.as_ref().map_or(0, |released| released.listeners);
    listeners.saturating_sub(u32::from(is_listening))
}

fn send(report: Option<Report>, outcome: &Result<Released, Failure>) {
    let Some(report) = report else { return };
    _ = report.send(match outcome {
        Ok(released) if released.was_held => Release::Released,
        Ok(_) | Err(Failure::NotALock) => Release::Lost,
        Err(_) => Release::Unknown,
    });
}
