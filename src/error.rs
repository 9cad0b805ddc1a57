//! Why a lock was not taken, or a connection not made.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

/// Why a lock was not taken, or was lost.
///
/// A handler can return it with `?`, which gives the same [responses](crate::guide::locks#responses) as the
/// layers give. Its text is safe to show to clients. Any details from Redis are in its
/// [`source`](std::error::Error::source).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// Someone else held the lock for the whole wait.
    Busy,
    /// All of the name's permits were in use for the whole wait.
    NoPermit,
    /// Redis could not be reached, did not answer in time, or may not grant locks at the moment.
    Unavailable(Cause),
    /// The name already has [`max_waiters`](crate::Builder::max_waiters) waiters in this process.
    TooManyWaiters,
    /// Too many names were asked for. The field is the limit, [`max_names`](crate::Builder::max_names).
    TooManyNames(usize),
    /// The name is too long. The field is the limit in bytes, [`max_name_len`](crate::Builder::max_name_len).
    NameTooLong(usize),
    /// No name was given, or a name or one of its parts is empty.
    EmptyName,
    /// The name starts with `%%`, which the crate keeps for its own keys.
    ReservedName,
    /// The lock's key in Redis holds some other data, which has been left unchanged.
    NotALock,
    /// The caller holds a read lock on this name and asked for another kind. Two readers that both waited to
    /// write would deadlock, so this is refused at once.
    Upgrade,
    /// The caller waited for a guard that its own request or task holds, and gave up after 10 s (the
    /// [`wait`](crate::Builder::wait) setting).
    ///
    /// This usually means that a function holds a guard and calls a helper that locks the same name. Take the
    /// outer lock with [`run`](crate::Acquire::run), inside which the helper can re-enter it.
    #[non_exhaustive]
    SelfBlocked {
        /// Where the guard that is in the way was taken.
        held_at: &'static Location<'static>,
        /// Where the lock was asked for again.
        asked_at: &'static Location<'static>,
    },
    /// The lock was lost: its lease ran out, its key was removed, or it was held for longer than the maximum
    /// hold time.
    Lost,
    /// The work of [`Locks::once`](crate::Locks::once) is done, but its result cannot be returned. The field
    /// says why. The work does not run again until its record expires or is [forgotten](crate::Once::forget).
    NoResult(Cause),
    /// The request cannot be served as it was made, as with a fair lock on a quorum. The field says why.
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
                "the work is done, but its result cannot be returned: {reason}"
            ),
            Self::Unavailable(_) => f.write_str("the lock store is unavailable"),
            Self::TooManyWaiters => {
                f.write_str("too many callers are already waiting for this lock")
            }
            Self::TooManyNames(limit) => write!(f, "more than {limit} locks were asked for"),
            Self::NameTooLong(limit) => write!(f, "the lock name is over {limit} bytes"),
            Self::EmptyName => {
                f.write_str("no lock is named, or a name or one of its parts is empty")
            }
            Self::ReservedName => f.write_str("lock names that start with `%%` are reserved"),
            Self::NotALock => f.write_str("the lock's key in Redis holds data that is not a lock"),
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

    /// Whether a later attempt may succeed without any change on your side, as when Redis is still starting.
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
