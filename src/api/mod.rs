//! The handle, its builder, and what it offers: locks and jobs. This is the only place that chooses a store.

mod acquire;
mod body_budget;
mod builder;
#[cfg(feature = "serde")]
mod deserialize;
mod every;
mod faults;
mod job;
mod leader;
mod locks;
mod once;
mod ticks;

pub use self::acquire::Acquire;
pub(crate) use self::body_budget::Charge;
pub use self::builder::Builder;
pub use self::every::{Every, Tick};
pub use self::faults::Faults;
pub use self::job::JobOutcome;
pub use self::leader::Leader;
pub use self::locks::{Locks, Status};
pub use self::once::{Once, OnceError};
