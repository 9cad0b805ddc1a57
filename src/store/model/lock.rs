//! One held lock.

use smallvec::SmallVec;
use tokio::time::Instant;

use crate::kind::Kind;
use crate::name::LockName;
use crate::store::command::Holder;
use crate::store::listing::LockInfo;

pub(super) struct Lock {
    /// A fair lock is stored as a plain one.
    pub(super) kind: Kind,
    /// When each holder's lease ends, sorted by holder.
    holders: SmallVec<(Holder, Instant), 1>,
    /// The latest end that any holder has had. The lock lasts until then unless all are released.
    pub(super) end: Instant,
}

impl Lock {
    pub(super) fn new(kind: Kind, now: Instant) -> Self {
        let kind = if kind == Kind::Fair {
            Kind::Plain
        } else {
            kind
        };
        Self {
            kind,
            holders: SmallVec::new(),
            end: now,
        }
    }

    fn position(&self, holder: Holder) -> Result<usize, usize> {
        self.holders
            .binary_search_by_key(&holder, |(holder, _)| *holder)
    }

    /// A reader lasts as long as its own lease, and any other holder as long as the lock.
    fn lasts(&self, end: Instant, now: Instant) -> bool {
        self.kind.is_exclusive() || now < end
    }

    pub(super) fn has(&self, holder: Holder, now: Instant) -> bool {
        self.position(holder)
            .is_ok_and(|at| self.lasts(self.holders[at].1, now))
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        now >= self.end || !self.holders.iter().any(|(_, end)| self.lasts(*end, now))
    }

    /// Adds a holder, or extends its lease. No lease is shortened.
    pub(super) fn extend(&mut self, holder: Holder, end: Instant) {
        match self.position(holder) {
            Ok(at) => self.holders[at].1 = end.max(self.holders[at].1),
            Err(at) => self.holders.insert(at, (holder, end)),
        }
        self.end = self.end.max(end);
    }

    pub(super) fn remove(&mut self, holder: Holder) -> bool {
        self.position(holder)
            .map(|at| self.holders.remove(at))
            .is_ok()
    }

    pub(super) fn info(&self, name: &LockName, now: Instant) -> LockInfo {
        let holders = self.holders.iter().take(LockInfo::MAX_HOLDERS);
        LockInfo {
            name: name.clone(),
            kind: self.kind,
            holders: holders.map(|(holder, _)| holder.to_string()).collect(),
            ttl: self.end.saturating_duration_since(now),
        }
    }
}
