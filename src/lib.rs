#![doc = include_str!("guide/front.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(
    missing_debug_implementations,
    unreachable_pub,
    clippy::missing_errors_doc
)]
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
// Some of its examples need these features, so without them its doctests are left out.
#[cfg(any(
    all(doc, not(doctest)),
    all(doctest, feature = "sentinel", feature = "tls", feature = "webhooks")
))]
#[cfg_attr(docsrs, doc(auto_cfg = false))]
pub mod guide;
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

/// Compiles the README's examples.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
