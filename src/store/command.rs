//! The commands that every backend serves, and their answers.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::listing::LockInfo;
use super::proof::Provisional;
use crate::error::{Cause, Error};
use crate::kind::Kind;
use crate::name::LockName;

/// How long a place in a line lasts after it was last asked for. `lua/line.lua` has the same.
pub(crate) const PLACE_LIFE: Duration = Duration::from_millis(2500);

/// A lease's identity in the store. It is never used again once its release has been submitted,
/// so a release that arrives late frees nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Holder {
    pub(crate) client: Uuid,
    pub(crate) serial: u64,
}

impl Holder {
    /// Appends the holder as Redisson spells one: `<client uuid>:<number>`.
    pub(super) fn write(&self, field: &mut String) {
        field.push_str(
            self.client
                .hyphenated()
                .encode_lower(&mut Uuid::encode_buffer()),
        );
        field.push(':');
        field.push_str(itoa::Buffer::new().format(self.serial));
    }

    pub(crate) fn parse(field: &str) -> Option<Self> {
        let (client, serial) = field.split_once(':')?;
        Some(Self {
            client: client.parse().ok()?,
            serial: serial.parse().ok()?,
        })
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut field = String::new();
        self.write(&mut field);
        f.write_str(&field)
    }
}

/// One step on one name. Every command is safe to run twice, and to arrive late.
#[derive(Clone, Debug)]
pub(crate) struct Command {
    pub(crate) op: Op,
    pub(crate) name: LockName,
    pub(crate) holder: Holder,
    pub(crate) kind: Kind,
    /// The lease; for [`Op::Record`], how long the record is kept.
    pub(crate) ttl: Duration,
}

impl Command {
    /// A command that concerns no holder.
    pub(crate) fn on(name: LockName, op: Op) -> Self {
        Self {
            op,
            name,
            holder: Holder::default(),
            kind: Kind::Plain,
            ttl: Duration::ZERO,
        }
    }

    pub(crate) fn with(&self, op: Op) -> Self {
        Self {
            op,
            name: self.name.clone(),
            ..*self
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// Answers `Granted`, `Busy` or `SplitVote`.
    Acquire(LineUse),
    /// A plain acquire, unless the name holds a record.
    Claim,
    /// Answers `Recorded` or `NotHeld`, after a `LargeRecord` of this size.
    Fetch { size: usize },
    /// Answers `Extended` or `NotHeld`. It extends the lease to `ttl`, and never shortens it.
    Renew,
    /// Answers `Released` or `NotHeld`. The store keeps trying for `ttl` after a failure.
    Release(ReleaseMode),
    /// Turns a write lease into a read lease. It is retried as a release is.
    Downgrade,
    /// Adds the holder to a lock that this host holds, and answers as `Renew` does.
    Join(Box<Holder>),
    /// Replaces a claim with its record. A store that is full answers `NoRoom`, unless the record
    /// is tiny.
    Record(Bytes),
    /// Deletes a record, and answers `Done` or `NotHeld`. It leaves a claim alone.
    Forget,
    /// Answers `Granted` with a number that is above `floor` and every earlier grant's.
    Fence { floor: u64 },
    /// Answers `Mark` with the name's mark, or 0. It decides who may run, so it is refused whenever
    /// an acquire would be.
    ReadMark,
    /// Makes the name's mark at least this, and keeps it for `ttl`.
    RaiseMark(u64),
    /// Answers `Held` or `NotHeld`. With the kind of a permit, it looks at permits.
    Inspect,
    /// Frees the lock, whoever holds it, and broadcasts who that was on this channel.
    Break(LockName),
}

/// What an acquire does about the name's line of waiters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LineUse {
    /// The cheapest, for a name that nobody is thought to wait for. It is granted if it is free.
    Skip,
    /// It is granted only in its turn.
    Respect,
    /// The same, and if it is refused it takes or keeps a place.
    Join,
}

/// What a release does for the waiters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReleaseMode {
    /// Nothing.
    Quiet,
    /// The cheapest that wakes them. The first to ask then passes the lock to the head of the line.
    Announce,
    /// It passes the lock to the head of the line in the same step. If the holder has a place and
    /// not the lock, it gives the place up.
    PassOn {
        /// Others in this process are about to ask for the lock.
        is_wanted: bool,
    },
}

/// A refusal.
#[derive(Clone, Debug)]
pub(crate) struct Busy {
    /// Ask again after this long at the latest.
    pub(crate) retry_after: Duration,
    pub(crate) place: Option<Place>,
}

/// A place in a line. It lasts for [`PLACE_LIFE`], and so does an offer of the lock to it.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    /// Lower numbers are served first. A holder that loses its place gets a new number.
    pub(crate) number: u64,
    pub(crate) provisional: Option<Provisional>,
}

impl Answer {
    pub(crate) fn busy(retry_after: Duration) -> Self {
        Self::Busy(Busy {
            retry_after,
            place: None,
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Answer {
    Done,
    NotHeld,
    /// The number is above that of every earlier grant of the name.
    Granted(u64, Option<Provisional>),
    /// The holder has the lease, for the time that it asked.
    Extended(Option<Provisional>),
    /// A new master lacked the lease, and has it now.
    Restored(Option<Provisional>),
    Busy(Busy),
    /// Some members of a quorum granted the name, but no majority did. The rest may have gone to a caller
    /// that has no majority either.
    SplitVote {
        retry_after: Duration,
    },
    Recorded(Bytes),
    /// The name has a record, which is too large to come back among locks.
    LargeRecord {
        size: usize,
    },
    NoRoom,
    Mark(u64),
    /// At least this many processes watch the name. After an offer it is a guess, and is above one.
    Released {
        listeners: u32,
    },
    Held(Box<LockInfo>),
}

#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// The command did not leave this process.
    NotSent(Cause),
    /// The command may or may not have run.
    Unknown(Cause),
    NotALock,
    /// The store's tasks have ended with their runtime, so no later command can work.
    Stopped,
}

impl Failure {
    pub(crate) fn into_cause(self) -> Cause {
        match self {
            Self::NotSent(cause) | Self::Unknown(cause) => cause,
            Self::NotALock => Cause::new(Error::NotALock),
            Self::Stopped => Cause::new(
                "the tokio runtime on which this Locks was connected has shut down: connect on one \
                 that lasts as long as the Locks",
            ),
        }
    }

    pub(crate) fn unexpected() -> Self {
        Self::Unknown(Cause::new("the store's answer does not fit the command"))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NotALock => Self::NotALock,
            failure => Self::Unavailable(failure.into_cause()),
        }
    }
}

pub(crate) type Outcome = Result<Answer, Failure>;

/// Where an outcome goes.
pub(crate) enum Reply {
    Nobody,
    /// A store may skip a command whose waiter has left, and releases a grant that finds none.
    Waiter(oneshot::Sender<Outcome>),
    /// Runs on the store's task, so it must be brief.
    Callback(Box<dyn FnOnce(Outcome) + Send>),
}

impl Reply {
    pub(crate) fn callback(callback: impl FnOnce(Outcome) + Send + 'static) -> Self {
        Self::Callback(Box::new(callback))
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        matches!(self, Self::Waiter(sender) if sender.is_closed())
    }

    /// Delivers the outcome, and returns false if its waiter has left.
    pub(crate) fn send(self, outcome: Outcome) -> bool {
        match self {
            Self::Nobody => {}
            Self::Waiter(sender) => return sender.send(outcome).is_ok(),
            Self::Callback(callback) => callback(outcome),
        }
        true
    }
}
