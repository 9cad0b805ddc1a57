//! The layers and extractors, which know requests and responses and nothing of Redis.

mod admin;
mod body;
mod context;
mod future;
pub(crate) mod idempotency;
pub(crate) mod json;
mod layer;
mod locked;
mod lookahead;
mod naming;
mod rejection;
mod service;
pub(crate) mod template;
mod upload;

pub use self::admin::Admin;
pub use self::future::ResponseFuture;
pub use self::layer::LockLayer;
pub use self::locked::{Lockable, Locked, LockedRejection};
pub use self::rejection::Rejection;
pub use self::service::LockService;
