//! Idempotency records, each until it expires.

use std::collections::BTreeSet;

use ahash::HashMap;
use bytes::Bytes;
use tokio::time::Instant;

use crate::name::LockName;

/// What a record costs beyond its own bytes.
const OVERHEAD: usize = 256;

#[derive(Default)]
pub(super) struct Records {
    by_name: HashMap<LockName, (Bytes, Instant)>,
    by_expiry: BTreeSet<(Instant, LockName)>,
    pub(super) bytes: usize,
}

impl Records {
    pub(super) fn get(&mut self, name: &LockName, now: Instant) -> Option<Bytes> {
        while self.by_expiry.first().is_some_and(|(end, _)| *end <= now)
            && let Some((_, expired)) = self.by_expiry.pop_first()
            && let Some((record, _)) = self.by_name.remove(&expired)
        {
            self.bytes -= record.len() + OVERHEAD;
        }
        self.by_name.get(name).map(|(record, _)| record.clone())
    }

    /// Returns whether there was a record.
    pub(super) fn remove(&mut self, name: &LockName, now: Instant) -> bool {
        let Some((record, end)) = self.by_name.remove(name) else {
            return false;
        };
        self.by_expiry.remove(&(end, name.clone()));
        self.bytes -= record.len() + OVERHEAD;
        now < end
    }

    /// The name must have no record.
    pub(super) fn insert(&mut self, name: &LockName, record: Bytes, end: Instant) {
        self.bytes += record.len() + OVERHEAD;
        self.by_expiry.insert((end, name.clone()));
        self.by_name.insert(name.clone(), (record, end));
    }
}
