//! The releases and records that a replica may still lack.
//!
//! A release waits for no acknowledgement. If it is lost in a failover, the new master keeps the
//! lock for the rest of its lease, and a lost record lets its work run again. So they are kept until
//! every replica has them, and are sent again whenever the connection ends.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::name::LockName;
use crate::store::redis::protocol::call::Call;
use crate::store::{Command, Op, Reply};

/// Past this, for records and for the rest alike, the oldest entries are dropped. They are the
/// likeliest to have reached whichever replica is promoted.
const MAX_BYTES: usize = 16 << 20;
/// A record's own time is far longer than any failover.
const LONGEST_KEPT: Duration = Duration::from_mins(5);

#[derive(Default)]
pub(super) struct Backlog {
    releases: Log,
    /// Apart, because they are larger and are kept for longer.
    records: Log,
}

#[derive(Default)]
struct Log {
    /// In the order in which they were answered.
    entries: VecDeque<Entry>,
    bytes: usize,
}

struct Entry {
    command: Command,
    answered: Instant,
    give_up: Instant,
    bytes: usize,
}

impl Backlog {
    pub(super) fn keep(&mut self, call: &Call, answered: Instant) {
        let log = match call.command.op {
            Op::Record(_) => &mut self.records,
            _ => &mut self.releases,
        };
        let bytes = call.bytes();
        while log.bytes + bytes > MAX_BYTES && log.drop_oldest() {}
        let give_up = call
            .give_up
            .unwrap_or(answered + call.command.ttl.min(LONGEST_KEPT));
        log.entries.push_back(Entry {
            command: call.command.clone(),
            answered,
            give_up,
            bytes,
        });
        log.bytes += bytes;
    }

    /// Keeps a record that has been deleted from being sent again.
    pub(super) fn drop_record(&mut self, name: &LockName) {
        let records = &mut self.records;
        records.entries.retain(|entry| entry.command.name != *name);
        records.bytes = records.entries.iter().map(|entry| entry.bytes).sum();
    }

    /// Drops those that were answered before `time`, which every replica has.
    pub(super) fn mark_replicated(&mut self, time: Instant) {
        self.releases.drop_while(|entry| entry.answered < time);
        self.records.drop_while(|entry| entry.answered < time);
    }

    /// Drops those that are too old to matter.
    pub(super) fn expire(&mut self, now: Instant) {
        for log in [&mut self.releases, &mut self.records] {
            log.drop_while(|entry| entry.give_up <= now);
            if log.entries.is_empty() {
                *log = Log::default();
            }
        }
    }

    /// The releases come first, since a record may have to follow that of an earlier claim.
    pub(super) fn into_calls(self) -> impl Iterator<Item = Call> {
        let entries = self
            .releases
            .entries
            .into_iter()
            .chain(self.records.entries);
        entries.map(|entry| Call {
            give_up: Some(entry.give_up),
            ..Call::new(entry.command, Reply::Nobody)
        })
    }
}

impl Log {
    /// Returns false if there is none.
    fn drop_oldest(&mut self) -> bool {
        let Some(oldest) = self.entries.pop_front() else {
            return false;
        };
        self.bytes -= oldest.bytes;
        true
    }

    fn drop_while(&mut self, is_done: impl Fn(&Entry) -> bool) {
        while self.entries.front().is_some_and(&is_done) {
            self.drop_oldest();
        }
    }
}
