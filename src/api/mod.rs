//! The handle, its builder, and the request for a lock. This is the only place that chooses a store.

mod acquire;
mod body_budget;
mod builder;
#[cfg(feature = "serde")]
mod deserialize;
mod faults;
mod locks;

pub use self::acquire::Acquire;
pub(crate) use self::body_budget::Charge;
pub use self::builder::Builder;
pub use self::faults::Faults;
pub use self::locks::{Locks, Status};
