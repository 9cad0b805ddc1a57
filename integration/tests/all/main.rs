//! Everything that needs real servers or several processes. One binary keeps the link time down.

mod behaviour;
mod support;
