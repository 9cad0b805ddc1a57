//! Leases: taking, keeping and releasing them. The engine knows an owner only as an [`OwnerLink`].
//!
//! A [`LockRequest`] joins its name's *queue* in this process and gets a *permit*, which lets it ask
//! the *store*. If the store refuses, the request takes a place in the store's line, which all
//! processes share, until a release passes the lock to it. The grant becomes a [`Lease`], which the
//! *watchdog* renews. When its holder is done, the lease is handed over to the next waiter in the
//! queue, or else released. Readers that arrive together share one holder in the store.
//!
//! # Invariants
//!
//! 1. A lease is relied on only until a time that is counted from when this process *sent*
//!    something, less a margin. So it always ends here before it ends in the store.
//! 2. A lease that anyone may have seen as lost stays lost.
//! 3. A serial is never used again once its release has been submitted, so a late release frees
//!    nothing else.
//! 4. A permit moves from the waiter to the lease, and from there to the pending release. Its queue
//!    counts it until it is dropped. The next waiter may be let in sooner, but never before the
//!    release has been submitted.
//! 5. Signals only shorten waits. Every waiter also asks again by the clock.
//!
//! # The order of the mutexes
//!
//! An owner's holds, a shard of the queues, a lease's state, and then that of its seat or its group. The store's
//! mutexes come after a shard, and a subscription's inboxes come last. The store may answer a command
//! before it returns, so no command is submitted under a shard or a lease's state.

mod acquire;
mod activity;
mod alarm;
mod fairness;
mod lease;
mod pass;
mod policy;
mod queue;
mod readers;
mod release;
mod renew;
mod request;
mod schedule;
mod share;
mod shared;
mod shutdown;
#[cfg(test)]
mod shuttle_tests;
mod subscription;
mod taker;
mod telemetry;
mod token;
mod validity;
mod waiter;
mod watchdog;

pub(crate) use self::activity::Holding;
pub(crate) use self::alarm::WaitAlarm;
pub(crate) use self::lease::Lease;
pub(crate) use self::policy::Purpose;
pub use self::release::Release;
pub(crate) use self::release::Report;
pub(crate) use self::request::{AcquireError, Deadline, LockRequest, MAX_ASK_PAUSE, within};
pub(crate) use self::shared::Engine;
pub(crate) use self::taker::{OwnerLink, Presence, RequestLabel, Role, Taker, current_task};
pub(crate) use self::telemetry::{HoldMeter, Label, WaitMeter};
