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
    /// Hand-written, with none of a library's features.
    Floor,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ours | Self::Unacknowledged | Self::Embedded => "axum-lock",
            Self::Rslock => "rslock",
            Self::Rlock => "rlock",
            Self::RlockOnDrop => "rlock, on drop",
            Self::Redisson => "Redisson",
            Self::Floor => "floor",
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
    /// A lock that is taken with `run`, which waits for its release.
    Run,
    /// This many names at once.
    Set(usize),
    /// A lock, and ten re-entries.
    Reenter,
    /// This many locks, held for the whole run.
    Hold(usize),
    /// A request through a layer, to a handler that echoes a body of this many bytes.
    Request(Route, Payload, usize),
    /// `Locks::once` with a result of this many bytes, for a new key or for one that is stored.
    Once {
        is_stored: bool,
        size: usize,
    },
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Route {
    /// Under `LockLayer`, which reads a part of the name from a JSON body.
    Locked,
    /// With `Locked<Json<_>>`, which parses the body.
    Extracted,
    /// Under `IdempotencyLayer`, as a new signed delivery.
    Webhook,
    /// Under `IdempotencyLayer`, with a new key.
    First,
    Replay,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Payload {
    Bytes,
    Json,
    Grpc,
}

impl Action {
    /// Whether a task asks for one name again and again.
    pub fn repeats(self) -> bool {
        matches!(
            self,
            Self::Request(Route::Replay, ..)
                | Self::Once {
                    is_stored: true,
                    ..
                }
        )
    }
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
    /// Each client is a process of its own, except Java's.
    #[serde(default)]
    pub as_processes: bool,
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
            as_processes: false,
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

    /// Processes with one task each, on one name, 1 ms from Redis.
    pub fn replicas(count: usize, work_millis: u64) -> Self {
        Self {
            clients: count,
            work_micros: 1000 * work_millis,
            as_processes: true,
            ..Self::contended(1).delayed()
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
    /// Which of the run's processes this is.
    #[serde(default)]
    pub process: usize,
    /// When all of them begin, in Unix microseconds.
    #[serde(default)]
    pub start: u64,
}

impl Job {
    pub fn new(peer: Peer, url: String, workload: Workload, millis: u64) -> Self {
        Self {
            peer,
            url,
            workload,
            millis,
            process: 0,
            start: 0,
        }
    }
}
