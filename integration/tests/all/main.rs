//! Everything that needs real servers or several processes. One binary keeps the link time down.

mod behaviour;
mod campaign;
mod connecting;
mod failover;
mod faults;
mod health;
mod hosts;
mod idempotency;
mod installing;
mod isolation;
mod java;
mod jobs;
mod limits;
mod logins;
mod model;
mod order;
mod page;
mod partitions;
mod processes;
mod readers;
mod redis;
mod replicas;
mod support;
mod tls;
mod upgrading;
mod waking;
