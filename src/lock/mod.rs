//! The core, which knows neither HTTP nor Redis.
//!
//! An [`Owner`] counts re-entry. For a name that it does not hold, it takes a ticket in that name's
//! queue, and the admitted ticket asks the store for a lease. The watchdog renews the lease until
//! the last [`Guard`] on it is dropped, and the engine then hands it over or gives it back.

mod acquire;
mod builder;
mod claim;
mod engine;
mod guard;
mod lease;
mod locks;
mod order;
mod owner;
mod pass;
mod queue;
mod scope;
mod shutdown;
mod telemetry;
mod ticket;
mod watchdog;

pub use self::acquire::Acquire;
pub use self::builder::Builder;
pub(crate) use self::builder::{checked_lease, reachable};
pub(crate) use self::claim::{Claim, Claimed};
pub use self::guard::{Guard, Release};
pub use self::locks::{Locks, Status};
pub(crate) use self::order::{Names, Order};
pub use self::owner::Owner;
pub use self::pass::Pass;
pub(crate) use self::scope::{Guards, Scope, ScopeTerms};
pub(crate) use self::telemetry::Label;
