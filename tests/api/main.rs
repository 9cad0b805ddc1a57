//! The public API in one process, on the embedded store. Most tests run on tokio's paused clock.

#[cfg(feature = "serde")]
mod config;
mod connections;
mod idempotency;
mod jobs;
mod naming;
mod once;
mod operations;
mod payloads;
mod permits;
mod recording;
mod reentry;
mod schedules;
#[cfg(feature = "webhooks")]
mod senders;
mod streams;
mod supervision;
mod support;
mod tenants;
mod uploads;
mod warnings;
#[cfg(feature = "webhooks")]
mod webhooks;
