//! The kinds of lock.

use std::fmt;

/// Who is let in, and in what order. Any two kinds of lock on one name exclude each other, except
/// [`Read`](Self::Read) and `Read`. A name's permits have nothing to do with its lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// One holder: in arrival order within a process, with processes taking turns. The fastest.
    #[default]
    Plain,
    /// One holder, in arrival order across processes.
    Fair,
    /// Any number of readers. A waiting writer holds back the readers that come after it.
    Read,
    /// One holder, who may also read, and who becomes a reader by dropping the write guard first.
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
