//! The rule that keeps one holder through a failover, and the times that it rests on.
//!
//! A promoted replica may lack some locks. Three things keep their holders and its own apart:
//!
//! 1. A write that every replica has acknowledged survives a promotion, so it keeps its full time.
//!    So does any write on a server that has no replica to promote.
//! 2. Any other write is provisional. It is good until [`PROOF_LIFE`] after the last proof that its
//!    master is still master.
//! 3. A promoted master grants nothing for [`PROMOTION_PAUSE`] after its own first proof.
//!
//! Two masters cannot have proof at once, since any two majorities share a witness and an address
//! leads to one server. So the old master's last proof is older than the new one's first, and its
//! provisional leases have ended when the pause does.

use std::fmt;
use std::time::Duration;

use tokio::time::Instant;

/// How long a proof is good for, from when it was asked for.
pub(crate) const PROOF_LIFE: Duration = Duration::from_secs(3);
/// The life of a proof, and time for a holder to stop.
pub(crate) const PROMOTION_PAUSE: Duration = Duration::from_millis(3250);
/// A server that may have lost its data grants nothing for this long. Holders check their leases
/// when they reconnect, and so have stopped before a successor starts.
pub(crate) const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// The longest pause between attempts to reconnect.
pub(crate) const RECONNECT_LIMIT: Duration = Duration::from_millis(400);
/// How often each witness and each master is asked. That is what renews a proof.
pub(crate) const ASK_EVERY: Duration = Duration::from_millis(500);
/// The same for a plain address, where each proof costs a new connection.
pub(crate) const REDIAL_EVERY: Duration = Duration::from_secs(1);
/// A listed node's claim to be master stands in another's way for this long after it was asked.
pub(crate) const CLAIM_LIFE: Duration = Duration::from_secs(1);
/// A replica that has left still counts for this long as one that could be promoted, even if no
/// authority knows of it.
pub(crate) const REPLICA_MEMORY: Duration = Duration::from_mins(10);

const _: () = {
    assert!(PROOF_LIFE.as_millis() < PROMOTION_PAUSE.as_millis());
    assert!(2 * RECONNECT_LIMIT.as_millis() < RESTART_PAUSE.as_millis());
    // One lost answer does not end a proof.
    assert!(2 * ASK_EVERY.as_millis() < PROOF_LIFE.as_millis());
    assert!(2 * REDIAL_EVERY.as_millis() < PROOF_LIFE.as_millis());
    assert!(ASK_EVERY.as_millis() < CLAIM_LIFE.as_millis());
};

/// What is known of one master.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    /// How many replicas could be promoted in its place. With none, no failover is possible.
    pub(crate) replicas: usize,
    /// How many of them acknowledge writes.
    pub(crate) acknowledging: usize,
    /// How many of those do so about as quickly as the first.
    pub(crate) prompt: usize,
    /// When the last proof that it is master was asked for.
    pub(crate) proven: Option<Instant>,
    /// A new proof can be expected as soon as one is asked for.
    pub(crate) proves_on_demand: bool,
    pub(crate) start: Start,
}

/// How a server's time as master began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    /// It has had no proof yet, so its pause has not begun.
    Unproven { was_promoted: bool },
    /// There is no earlier holder to wait for.
    Clean,
    /// It may have lost its data, and pauses until this time.
    Restarted(Instant),
    /// It has taken another's place, and pauses until this time.
    Promoted(Instant),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Unproven,
    RestartPause,
    PromotionPause,
}

/// What a master may be sent, and what its answers are worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gate {
    /// Whether a new holder may be let in.
    pub(crate) grants: Result<(), Refusal>,
    /// Whether a holder's write, such as a renewal or a record, can count.
    pub(crate) writes: bool,
    pub(crate) missing_lease: MissingLease,
    /// How many acknowledgements a batch waits for.
    pub(crate) wait_for: usize,
    /// With this many, a write keeps its full time.
    pub(crate) full_time_at: usize,
    /// Whether a write with fewer counts as provisional.
    pub(crate) is_proven: bool,
}

/// What a renewal does if the master lacks its lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MissingLease {
    Lost,
    /// Nobody else can have been granted it during the pause, so it is put back.
    Restored,
    /// It may yet be restored, so renewals are not sent.
    Undecided,
}

/// The rule.
pub(crate) fn decide(facts: &Facts, now: Instant) -> Gate {
    let is_proven = facts.proven.is_some_and(|asked| now < asked + PROOF_LIFE);
    let all_acknowledge = facts.acknowledging >= facts.replicas;
    let has_begun = !matches!(facts.start, Start::Unproven { .. });
    let writes = has_begun && (is_proven || all_acknowledge || facts.proves_on_demand);

    let grants = match facts.start {
        _ if !writes => Err(Refusal::Unproven),
        Start::Restarted(end) if now < end => Err(Refusal::RestartPause),
        Start::Promoted(end) if now < end => Err(Refusal::PromotionPause),
        _ => Ok(()),
    };
    let missing_lease = match facts.start {
        Start::Unproven { was_promoted: true } => MissingLease::Undecided,
        Start::Promoted(end) if now < end => MissingLease::Restored,
        _ => MissingLease::Lost,
    };
    // With a proof to fall back on, a distant replica need not slow every grant.
    let worth_waiting_for = if is_proven {
        facts.prompt
    } else {
        facts.acknowledging
    };
    Gate {
        grants,
        writes,
        missing_lease,
        wait_for: worth_waiting_for.min(facts.replicas),
        full_time_at: facts.replicas,
        is_proven,
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unproven => {
                "nothing proves that it is still the master, and another server may have been promoted"
            }
            Self::RestartPause => "it has just started, and earlier holders get a moment to stop",
            Self::PromotionPause => {
                "it has just become master, and the old master's holders get a moment to stop"
            }
        })
    }
}
