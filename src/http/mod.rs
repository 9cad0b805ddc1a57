//! The layers and extractors, which know requests and responses and nothing of Redis.

mod admin;
mod body;
mod context;
mod future;
mod grpc;
pub(crate) mod idempotency;
pub(crate) mod json;
mod label;
mod layer;
mod lockable;
mod locked;
mod lookahead;
mod media;
mod naming;
mod pace;
mod params;
mod rejection;
mod service;
pub(crate) mod template;
#[cfg(feature = "tonic")]
mod tonic;
mod upload;

pub use self::admin::Admin;
pub use self::future::ResponseFuture;
pub use self::layer::LockLayer;
pub use self::lockable::Lockable;
pub use self::locked::{Locked, LockedRejection};
pub use self::params::PathParams;
pub use self::rejection::Rejection;
pub use self::service::LockService;
