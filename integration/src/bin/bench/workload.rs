//! What is run, and by whom.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The limit of a workload whose kind is `permits`. `Load.java` has the same.
pub const PERMITS: u32 = 8;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Peer {
    Ours,
    /// This crate, without replica acknowledgement.
    Unacknowledged,
    Embedded,
    Rslock,
    Rlock,
    /// rlock, releasing when its guard is dropped.
    RlockOnDrop,
    Redisson,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ours | Self::Unacknowledged | Self::Embedded => "axum-lock",
            Self::Rslock => "rslock",
            Self::Rlock => "rlock",
            Self::RlockOnDrop => "rlock, on drop",
            Self::Redisson => "Redisson",
        })
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Names {
    /// Never the same twice.
    Distinct,
    One,
    /// At random among 10,000.
    Uniform,
    /// Among 10,000, with the chance of the nth in proportion to 1/n.
    Skewed,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Action {
    Lock,
    /// This many names at once.
    Set(usize),
    /// A lock, and ten re-entries.
    Reenter,
    /// A request through `IdempotencyLayer` to a handler that echoes this many bytes.
    First(usize),
    Replay(usize),
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Workload {
    pub clients: usize,
    /// For each client.
    pub tasks: usize,
    pub names: Names,
    pub name_len: usize,
    pub action: Action,
    pub kind: String,
    pub work_micros: u64,
    /// Through a link that adds 1 ms to each round trip.
    pub delayed: bool,
}

impl Workload {
    pub fn distinct(tasks: usize) -> Self {
        let kind = "plain".to_owned();
        Self {
            clients: 1,
            tasks,
            names: Names::Distinct,
            name_len: 0,
            action: Action::Lock,
            kind,
            work_micros: 0,
            delayed: false,
        }
    }

    /// Three clients on one name.
    pub fn contended(tasks: usize) -> Self {
        Self {
            clients: 3,
            names: Names::One,
            ..Self::distinct(tasks)
        }
    }

    /// How many may hold one name at once.
    pub fn capacity(&self) -> u32 {
        match self.kind.as_str() {
            "read" => u32::MAX,
            "permits" => PERMITS,
            _ => 1,
        }
    }

    pub fn delayed(self) -> Self {
        Self {
            delayed: true,
            ..self
        }
    }

    pub fn kind(self, kind: &str) -> Self {
        Self {
            kind: kind.to_owned(),
            ..self
        }
    }
}

/// One run, for a worker process.
#[derive(Deserialize, Serialize)]
pub struct Job {
    pub peer: Peer,
    pub url: String,
    pub workload: Workload,
    pub millis: u64,
}
