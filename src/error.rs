//! Why a lock was not taken, or a connection not made.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

/// Why a lock was not taken.
///
/// A handler can return it with `?`: it answers as the layers do. Its text names no address or
/// holder; what Redis said is in its [`source`](std::error::Error::source).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// Someone else held the lock for the whole wait.
    Busy,
    /// All of the name's permits were in use for the whole wait.
    NoPermit,
    /// Redis gave no answer that can be relied on.
    Unavailable(Cause),
    /// The name already has as many waiters in this process as the limit allows.
    TooManyWaiters,
    /// More names were asked for than the limit, which this holds.
    TooManyNames(usize),
    /// The name has more bytes than the limit, which this holds.
    NameTooLong(usize),
    /// No name was given, or a name or one of its parts is empty.
    EmptyName,
    /// The name starts with `%%`, which the crate keeps for its own keys.
    ReservedName,
    /// The lock's key holds something else in Redis. It is left as it is.
    NotALock,
    /// The owner holds a read lock on this name. Two readers that both waited to write would
    /// deadlock, so this is refused at once.
    Upgrade,
    /// For the whole of the default wait, the lock was held by another guard of the same request or
    /// task. If that guard is further up the call stack, no wait is long enough: take it with
    /// [`run`](crate::Acquire::run), inside which the lock is re-entered.
    #[non_exhaustive]
    SelfBlocked {
        /// Where the guard that is in the way was taken.
        held_at: &'static Location<'static>,
        /// Where the lock was asked for again.
        asked_at: &'static Location<'static>,
    },
    /// The hold has ended: its lease ran out, its key was removed, or it passed the longest hold.
    Lost,
    /// The work of [`Locks::once`](crate::Locks::once) is done, but its result cannot be given, for this
    /// reason. It does not run again until its record expires or is [forgotten](crate::Once::forget).
    NoResult(Cause),
    /// What was asked cannot be served, for the reason given.
    Unsupported(&'static str),
    /// [`Locks::shutdown`](crate::Locks::shutdown) has been called.
    ShuttingDown,
}

impl Error {
    /// Its text, or what Redis said if that is the cause. It may name an address.
    pub(crate) fn for_operator(&self) -> String {
        match self {
            Self::Unavailable(cause) => cause.to_string(),
            error => error.to_string(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Busy => f.write_str("the lock is held by someone else"),
            Self::NoPermit => f.write_str("the limit on how many may run at once has been reached"),
            Self::NoResult(reason) => write!(
                f,
                "the work is done, but its result cannot be given: {reason}"
            ),
            Self::Unavailable(_) => f.write_str("the lock store is unavailable"),
            Self::TooManyWaiters => f.write_str("too many are already waiting for this lock"),
            Self::TooManyNames(limit) => write!(f, "more than {limit} locks were asked for"),
            Self::NameTooLong(limit) => write!(f, "the lock name is over {limit} bytes"),
            Self::EmptyName => {
                f.write_str("no lock is named, or a name or one of its parts is empty")
            }
            Self::ReservedName => f.write_str("lock names that start with `%%` are reserved"),
            Self::NotALock => f.write_str("the lock's key holds something that is not a lock"),
            Self::Upgrade => {
                f.write_str("a read lock cannot be upgraded; take the write lock first")
            }
            Self::SelfBlocked { held_at, asked_at } => write!(
                f,
                "the lock asked for at {asked_at} is held by the guard that the same request or task \
                 took at {held_at}. To re-enter it, take the outer one with `.run(..)`, or the inner \
                 one with `guard.owner().lock(..)`. To wait longer for it, set `.wait(..)`"
            ),
            Self::Lost => f.write_str("the lock was lost"),
            Self::Unsupported(reason) => f.write_str(reason),
            Self::ShuttingDown => f.write_str("the service is shutting down"),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Unavailable(cause) => Some(cause),
            _ => None,
        }
    }
}

/// What went wrong with Redis. It may name an address, so it is for logs and not for clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause(Arc<str>);

impl Cause {
    pub(crate) fn new(text: impl fmt::Display) -> Self {
        Self(text.to_string().into())
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Cause {}

/// Why [`Locks::connect`](crate::Locks::connect) failed. It names the cause and shows no secret.
#[derive(Clone)]
pub struct ConnectError {
    pub(crate) cause: Cause,
    transient: bool,
}

impl ConnectError {
    /// A mistake in the address, the credentials or the server's settings.
    pub(crate) fn lasting(text: impl fmt::Display) -> Self {
        Self {
            cause: Cause::new(text),
            transient: false,
        }
    }

    pub(crate) fn transient(text: impl fmt::Display) -> Self {
        Self {
            cause: Cause::new(text),
            transient: true,
        }
    }

    /// Whether trying again later may succeed with nothing changed, as when Redis is still starting.
    pub fn is_transient(&self) -> bool {
        self.transient
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)
    }
}

// `main` prints the error that it returns with `Debug`.
impl fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectError({self})")
    }
}

impl std::error::Error for ConnectError {}
