//! What a store tells about the locks that it holds.

use std::time::Duration;

use crate::kind::Kind;
use crate::name::LockName;

/// A held lock, as the store sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LockInfo {
    /// The name, without the key prefix.
    pub name: LockName,
    /// A fair lock is stored as a plain one, and is shown as that.
    pub kind: Kind,
    /// Up to 16 holders, each as `<client id>:<number>`. A process logs its client id when it
    /// connects.
    pub holders: Vec<String>,
    /// The time left unless the lock is renewed.
    pub ttl: Duration,
}

impl LockInfo {
    pub(super) const MAX_HOLDERS: usize = 16;
}

/// One page of [`Locks::list`](crate::Locks::list).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Page {
    /// The locks on this page. It may be empty even though more pages follow.
    pub locks: Vec<LockInfo>,
    /// The cursor of the next page, or `None` after the last.
    pub next: Option<String>,
}

pub(super) const BAD_CURSOR: crate::Error =
    crate::Error::Unsupported("the cursor did not come from this listing");
