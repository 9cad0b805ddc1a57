//! A command on its way to Redis.

use std::sync::Arc;

use tokio::time::Instant;

use crate::kind::Kind;
use crate::store::{BATCH_SIZE, Command, LineUse, Op, Provisional, ReleaseMode, Reply};

/// A larger record travels on a connection of its own, so that it never delays a lock.
const SMALL_RECORD: usize = 2 * 1024;

pub(crate) struct Call {
    pub(crate) command: Command,
    pub(crate) reply: Reply,
    /// How many times it has been sent again at once, as for a redirect.
    pub(crate) hops: u8,
    pub(crate) packing: Packing,
    /// It follows an `ASK` redirect.
    pub(crate) asking: bool,
    pub(crate) follow_up: Option<Box<FollowUp>>,
    /// Set once it is being retried with nobody waiting: when to stop.
    pub(crate) give_up: Option<Instant>,
    /// Counts the releases that a shutdown waits for.
    pub(crate) _owed: Option<Arc<()>>,
}

/// How a call shares a script call. While a slot moves, Redis refuses a script unless all its keys
/// are on one node, so each refusal takes the call one step down this list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    Shared,
    Alone,
    /// Alone, and with no key but the lock's. What needs another key has to wait.
    LockKeyOnly,
}

/// What the script's first answer showed to be needed for a second.
pub(crate) enum FollowUp {
    /// These readers are in the way, with these hold counts. A script may touch only the keys that
    /// it was given, so it takes a second call to look at their markers and drop the dead ones.
    Readers(Vec<(String, u32)>),
    /// The lock was granted, with this backing, but the fencing counter was on another node.
    Token(Option<Provisional>),
}

impl Call {
    pub(crate) fn new(command: Command, reply: Reply) -> Self {
        Self {
            command,
            reply,
            hops: 0,
            packing: Packing::Shared,
            asking: false,
            follow_up: None,
            give_up: None,
            _owed: None,
        }
    }

    /// Whether its success is a promise that a failover must keep.
    pub(crate) fn is_promise(&self) -> bool {
        use Op::{Acquire, Claim, Fence, Forget, Join, RaiseMark, Record, Renew};
        matches!(
            self.command.op,
            Acquire(_) | Claim | Fence { .. } | Forget | Join(_) | RaiseMark(_) | Record(_) | Renew
        )
    }

    /// Whether it may let a new holder in.
    pub(crate) fn is_acquire(&self) -> bool {
        matches!(self.command.op, Op::Acquire(_) | Op::Claim)
    }

    /// Whether it ends a lease, a part of one, or some work. A master that misses it keeps a name
    /// blocked, or lets the work run again.
    pub(crate) fn is_ending(&self) -> bool {
        matches!(
            self.command.op,
            Op::Release(_) | Op::Downgrade | Op::Record(_) | Op::RaiseMark(_)
        )
    }

    pub(super) fn uses_line(&self) -> bool {
        matches!(
            self.command.op,
            Op::Acquire(LineUse::Respect | LineUse::Join) | Op::Release(ReleaseMode::PassOn { .. })
        )
    }

    pub(crate) fn is_fetching_token(&self) -> bool {
        matches!(self.follow_up.as_deref(), Some(FollowUp::Token(_)))
    }

    /// The size of the record that it carries or fetches.
    fn record_bytes(&self) -> usize {
        match &self.command.op {
            Op::Record(record) => record.len(),
            Op::Fetch { size } => *size,
            _ => 0,
        }
    }

    pub(crate) fn is_bulky(&self) -> bool {
        self.record_bytes() > SMALL_RECORD
    }

    /// About how many bytes it takes on the wire.
    pub(crate) fn bytes(&self) -> usize {
        let name_copies = if self.uses_line() { 5 } else { 2 };
        name_copies * (40 + self.command.name.as_str().len()) + self.record_bytes()
    }

    /// Its share of a script call's time, in plain commands.
    pub(super) fn weight(&self) -> usize {
        match &self.command.op {
            Op::Record(record) => 2 + record.len() / 1024,
            // It is sent apart from the script, so it must be alone in its group.
            Op::Fetch { .. } => BATCH_SIZE + 1,
            // It may have to read a record of any size.
            Op::Claim => 16,
            _ if self.uses_line() => 4,
            _ if self.command.kind != Kind::Plain => 2,
            _ => 1,
        }
    }
}
