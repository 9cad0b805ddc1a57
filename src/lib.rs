#![doc = include_str!("../README.md")]
#![warn(missing_debug_implementations, unreachable_pub)]
#![cfg_attr(
    not(any(test, fuzzing)),
    warn(clippy::unwrap_used, clippy::expect_used)
)]

mod api;
mod backoff;
mod config;
mod engine;
mod error;
mod fleet;
mod http;
mod kind;
mod name;
mod platform;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod properties;
mod scope;
#[cfg(test)]
mod simulation;
mod store;

pub use deadpool_redis;

pub use self::api::{
    Acquire, Builder, Every, Faults, JobOutcome, Leader, Locks, Once, OnceError, Status, Tick,
};
pub use self::engine::Release;
pub use self::error::{Cause, ConnectError, Error};
pub use self::fleet::{Activity, Party};
#[cfg(feature = "webhooks")]
pub use self::http::idempotency::webhook;
pub use self::http::idempotency::{
    DoNotRecord, Idempotency, IdempotencyLayer, IdempotencyService, RecordState,
};
pub use self::http::{
    Admin, LockLayer, LockService, Lockable, Locked, LockedRejection, PathParams, Rejection,
    ResponseFuture,
};
pub use self::kind::Kind;
pub use self::name::LockName;
pub use self::scope::{Guard, Owner, Pass};
pub use self::store::redis::{Address, Credentials};
pub use self::store::{LockInfo, Page};

/// Compiles the snippets in `docs/`.
#[cfg(all(doctest, feature = "sentinel", feature = "tls", feature = "webhooks"))]
#[doc = include_str!("../docs/deployments.md")]
#[doc = include_str!("../docs/grpc.md")]
#[doc = include_str!("../docs/idempotency.md")]
#[doc = include_str!("../docs/jobs.md")]
#[doc = include_str!("../docs/kinds.md")]
#[doc = include_str!("../docs/locks.md")]
#[doc = include_str!("../docs/names.md")]
#[doc = include_str!("../docs/operations.md")]
#[doc = include_str!("../docs/permits.md")]
#[doc = include_str!("../docs/redisson.md")]
#[doc = include_str!("../docs/webhooks.md")]
struct Docs;
