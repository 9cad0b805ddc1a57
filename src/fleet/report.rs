//! The messages between processes. They are JSON, and a later version may add fields to them.

use serde::{Deserialize, Serialize};

use crate::engine::Role;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    Question {
        asker: String,
        id: u64,
        about: Question,
    },
    Answer {
        id: u64,
        report: Box<Report>,
    },
    /// `lua/admin.lua` sends this.
    ForcedRelease {
        name: String,
        holders: Vec<String>,
    },
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Question {
    /// Who holds and awaits these stored names.
    pub(super) names: Vec<String>,
    /// If set: the busiest of the names that have this text in them, the hottest names, and the jobs.
    pub(super) search: Option<String>,
    /// The busiest of the permits and the claims.
    pub(super) permits_and_claims: bool,
    /// Who waits while holding something.
    pub(super) blocked: bool,
}

/// One process's answer.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Report {
    pub(super) process: Process,
    pub(super) names: Vec<NameReport>,
    pub(super) busiest: Vec<Busy>,
    pub(super) hot: Vec<Hot>,
    pub(super) jobs: Vec<Job>,
    pub(super) blocked: Vec<Blocked>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Process {
    pub(super) client: String,
    pub(super) host: String,
    pub(super) pid: u32,
    pub(super) version: String,
    /// Why it cannot grant locks, if it cannot.
    pub(super) reason: Option<String>,
    /// Why a replica of Redis is not acknowledging, if one is not.
    pub(super) warning: Option<String>,
    /// These two are counted only for a search.
    pub(super) held: usize,
    pub(super) waiting: usize,
}

#[derive(Deserialize, Serialize)]
pub(super) struct NameReport {
    pub(super) name: String,
    /// The oldest few of each, and then how many there are.
    pub(super) holders: Vec<Caller>,
    pub(super) waiters: Vec<Caller>,
    pub(super) holding: usize,
    pub(super) waiting: usize,
}

/// A holder or a waiter.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Caller {
    pub(super) label: String,
    pub(super) request_id: Option<String>,
    pub(super) kind: String,
    pub(super) limit: Option<u32>,
    pub(super) role: Role,
    /// How long it has held or waited.
    pub(super) ms: u64,
    /// For a holder: its id in the store, and what is left of its lease in milliseconds.
    pub(super) lease: Option<(String, u64)>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Busy {
    pub(super) name: String,
    pub(super) is_awaited: bool,
    /// Its longest wait, or without one its longest hold.
    pub(super) ms: u64,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Hot {
    pub(super) name: String,
    /// The time that callers spent waiting in each recent interval, the oldest first.
    pub(super) waited_ms: Vec<u64>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Job {
    pub(super) name: String,
    /// `None` for a leader.
    pub(super) period_ms: Option<u64>,
    /// When the last tick that it ran was due, in Unix milliseconds.
    pub(super) last_tick: Option<u64>,
    /// When its work last failed in this process, in Unix milliseconds, and why.
    pub(super) failure: Option<(u64, String)>,
}

/// A wait of a request or a task that holds other names.
#[derive(Deserialize, Serialize)]
pub(super) struct Blocked {
    /// Tells it from the process's other requests and tasks.
    pub(super) party: u64,
    pub(super) caller: Caller,
    pub(super) waits_for: String,
    pub(super) holds: Vec<String>,
}
