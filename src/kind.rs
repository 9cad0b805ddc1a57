//! The kinds of lock.

use std::fmt;

/// The [kind of a lock](crate::guide::kinds), which says who is let in and in what order.
///
/// Any two kinds of lock on one name exclude each other, except for two readers. A name's permits are
/// separate from its lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// One holder at a time. Replicas take turns, and each serves its own waiters in the order of their
    /// arrival. This is the default, and the fastest kind.
    #[default]
    Plain,
    /// One holder at a time, strictly in the order of arrival across all replicas.
    Fair,
    /// Any number of readers at once. Readers that come after a waiting writer wait for it.
    Read,
    /// One writer, who excludes all readers. It may also take a read guard, and becomes a reader if it then
    /// drops its write guard.
    Write,
    /// One of this many permits, in arrival order across processes. See
    /// [`Acquire::permits`](crate::Acquire::permits).
    Permits(u32),
}

impl Kind {
    /// A permit counts as exclusive: it is passed to one waiter, and re-entered by one branch at a time.
    pub(crate) fn is_exclusive(self) -> bool {
        self != Self::Read
    }

    pub(crate) fn permit_limit(self) -> Option<u32> {
        match self {
            Self::Permits(limit) => Some(limit),
            _ => None,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain => "plain",
            Self::Fair => "fair",
            Self::Read => "read",
            Self::Write => "write",
            Self::Permits(_) => "permits",
        })
    }
}
