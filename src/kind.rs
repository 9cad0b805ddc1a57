//! The kinds of lock.

use std::fmt;

/// Who is let in, and in what order. Any two kinds on one name exclude each other, except
/// [`Read`](Self::Read) and `Read`.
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
}

impl Kind {
    pub(crate) fn is_exclusive(self) -> bool {
        self != Self::Read
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain => "plain",
            Self::Fair => "fair",
            Self::Read => "read",
            Self::Write => "write",
        })
    }
}
