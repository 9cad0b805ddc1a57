//! Everything that needs real servers or several processes. One binary keeps the link time down.

mod behaviour;
mod connecting;
mod failover;
mod faults;
mod idempotency;
mod java;
mod model;
mod processes;
mod redis;
mod support;
mod waking;
