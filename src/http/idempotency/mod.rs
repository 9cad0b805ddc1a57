//! Idempotent endpoints: one mechanism, under an API policy or a webhook policy.

mod extract;
pub(crate) mod key;
mod layer;
mod policy;
pub(crate) mod record;
mod service;
#[cfg(feature = "webhooks")]
pub mod webhook;

pub use self::extract::{DoNotRecord, Idempotency};
pub use self::layer::IdempotencyLayer;
pub use self::service::IdempotencyService;
