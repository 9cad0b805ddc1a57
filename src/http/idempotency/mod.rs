//! Idempotent endpoints: one mechanism, under an API policy or a webhook policy.

mod extract;
pub(crate) mod fingerprint;
pub(crate) mod key;
mod layer;
mod policy;
pub(crate) mod record;
mod replay;
mod service;
#[cfg(feature = "webhooks")]
pub mod webhook;

pub use self::extract::{DoNotRecord, Idempotency};
pub use self::layer::IdempotencyLayer;
pub use self::replay::RecordState;
pub use self::service::IdempotencyService;
