//! Work that runs once for a key, and whose result every caller gets.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::locks::Locks;
use crate::config::{LeaseChoice, clamp_duration};
use crate::engine::{AcquireError, Engine, Label, LockRequest, Purpose};
use crate::error::{Cause, Error};
use crate::name::{LockName, Space};
use crate::scope::{self, Claim};

/// A record's first byte says whether JSON follows, or the reason why the result was not kept.
const KEPT: u8 = b'1';
const NOT_KEPT: u8 = b'0';

/// Runs some work once for a key, across all replicas. Make one with [`Locks::once`].
///
/// The first caller runs the work, and its result is stored in Redis as JSON, unencrypted. Every caller
/// gets that result, whether it was waiting or comes later.
///
/// ```
/// use std::time::Duration;
///
/// # async fn refresh(_: u64) -> std::io::Result<String> { Ok("token".into()) }
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (locks, user) = (axum_lock::Locks::in_memory(), 7);
/// let token: String = locks
///     .once(("refresh", user))
///     .keep_for(Duration::from_mins(1))
///     .run(async || refresh(user).await)
///     .await?;
/// # Ok(()) }
/// ```
#[must_use = "nothing happens until `run` or `forget` is awaited"]
pub struct Once {
    engine: Arc<Engine>,
    key: LockName,
    request: LockRequest,
    keep: Duration,
    result_limit: usize,
}

/// Why [`Once::run`] has no result.
#[derive(Clone, Debug)]
pub enum OnceError<E> {
    /// This caller ran the work, and the work failed. Nothing was stored.
    Work(E),
    /// The crate could not give a result, as when the wait ran out, Redis was unavailable or the work lost
    /// its lock.
    Lock(Error),
}

impl Locks {
    /// Runs some work once for `key`, and gives every caller its result. See [`Once`].
    ///
    /// A key is written like a lock's name, but it is separate from the lock of that name.
    #[track_caller]
    pub fn once(&self, key: impl Into<LockName>) -> Once {
        let key = key.into();
        let name = Space::Once.name_for(&key);
        let mut request = LockRequest::new(&self.engine.settings, [name], Label::fixed("(once)"));
        request.purpose = Purpose::Claim;
        Once {
            engine: self.engine.clone(),
            key,
            request,
            keep: Duration::from_hours(24),
            result_limit: 1 << 20,
        }
    }
}

impl Once {
    /// How long the result is kept. After that, the next caller runs the work again. The default is
    /// 24 hours.
    pub fn keep_for(mut self, keep: Duration) -> Self {
        self.keep = clamp_duration(keep).max(Duration::from_millis(1));
        self
    }

    /// Sets how long to wait for another caller's run before giving up with [`Error::Busy`]. [The
    /// guide](crate::guide::jobs#run-once) has the defaults.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.request.wait = Some(clamp_duration(wait));
        self
    }

    /// How long the others wait for a run whose process has crashed. The default is the
    /// [lease](crate::Builder::lease) of the `Locks`.
    pub fn renewed_lease(mut self, lease: Duration) -> Self {
        self.request.lease = LeaseChoice::Renewed(clamp_duration(lease));
        self
    }

    /// The most bytes of JSON that a result may have. The default is 1 MiB.
    pub fn result_limit(mut self, bytes: usize) -> Self {
        self.result_limit = bytes;
        self
    }

    /// Returns the stored result. If there is none, this runs `work` and stores what it returns, or
    /// waits for the caller that is doing so.
    ///
    /// If `work` fails or panics, or this future is dropped while it runs, nothing is stored and the
    /// next caller runs its own work.
    ///
    /// # Errors
    ///
    /// Fails with [`OnceError::Work`] if this caller ran the work and it failed. Otherwise it fails as taking
    /// a lock does, or with [`Error::NoResult`] if the work is done but its result was too large, cannot be
    /// written as JSON, or does not decode as `T`. If the work has finished but another caller has
    /// claimed the key meanwhile, the error is [`Error::Lost`], and the result may still be stored for later callers.
    pub async fn run<T, E, F>(self, work: impl FnOnce() -> F) -> Result<T, OnceError<E>>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, E>>,
    {
        self.engine.check_name(self.key.as_str())?;
        let record = match scope::take_for_caller(&self.engine, &self.request).await {
            Err(AcquireError::Refused(error)) => return Err(error.into()),
            Err(AcquireError::Recorded(record)) => record,
            Ok(guard) => {
                let outcome = scope::inside(&guard, work).await?;
                let outcome = outcome.map(|result| encode(&result, self.result_limit));
                let claim = Claim::new(guard);
                match outcome {
                    Ok(record) => {
                        let no_room = not_kept("Redis had no room for it");
                        if claim
                            .done(no_room, self.keep)
                            .store(Some(record.clone()))
                            .await
                            .is_err()
                        {
                            return Err(Error::Lost.into());
                        }
                        record
                    }
                    Err(error) => {
                        claim.release().await;
                        return Err(OnceError::Work(error));
                    }
                }
            }
        };
        // The caller that ran the work reads the record too, so a result that does not survive JSON shows at once.
        Ok(decode(&record)?)
    }

    /// Deletes the stored result, so that the next caller runs the work again. Returns whether there
    /// was one. A run that is under way is left alone.
    ///
    /// # Errors
    ///
    /// If the key is empty or too long, or Redis is unavailable. On a quorum, every member must answer.
    pub async fn forget(self) -> Result<bool, Error> {
        self.engine.check_name(self.key.as_str())?;
        scope::forget(&self.engine, Space::Once.name_for(&self.key)).await
    }
}

fn encode(result: &impl Serialize, limit: usize) -> Bytes {
    let mut record = vec![KEPT];
    match serde_json::to_writer(&mut record, result) {
        Err(error) => not_kept(format_args!(
            "it cannot be written as JSON: {:.200}",
            error.to_string()
        )),
        Ok(()) if record.len() - 1 > limit => not_kept(format_args!(
            "it has {} bytes, and the limit is {limit}",
            record.len() - 1
        )),
        Ok(()) => record.into(),
    }
}

fn not_kept(reason: impl fmt::Display) -> Bytes {
    format!("{}{reason}", char::from(NOT_KEPT)).into()
}

fn decode<T: DeserializeOwned>(record: &[u8]) -> Result<T, Error> {
    let reason = match record {
        [KEPT, json @ ..] => match serde_json::from_slice(json) {
            Ok(result) => return Ok(result),
            // The error's own text may quote the result, which may be a secret.
            Err(error) => format!(
                "it does not decode as `{}`, at byte {}",
                std::any::type_name::<T>(),
                error.column()
            ),
        },
        [NOT_KEPT, reason @ ..] => String::from_utf8_lossy(reason).into_owned(),
        _ => "it was stored by a later version".to_owned(),
    };
    Err(Error::NoResult(Cause::new(reason)))
}

impl fmt::Debug for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Once")
            .field("key", &self.key)
            .field("keep", &self.keep)
            .finish_non_exhaustive()
    }
}

impl<E: From<Error>> OnceError<E> {
    /// Converts this to the work's own error type, if that can be made from an [`Error`]. Write
    /// `.map_err(OnceError::merge)?` to keep the causes of either error.
    pub fn merge(self) -> E {
        match self {
            Self::Work(error) => error,
            Self::Lock(error) => error.into(),
        }
    }
}

impl<E> From<Error> for OnceError<E> {
    fn from(error: Error) -> Self {
        Self::Lock(error)
    }
}

impl<E: fmt::Display> fmt::Display for OnceError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Work(error) => error.fmt(f),
            Self::Lock(error) => error.fmt(f),
        }
    }
}

// `E` need not be an `Error`, since neither `Box<dyn Error>` nor `anyhow::Error` is one.
impl<E: fmt::Debug + fmt::Display> std::error::Error for OnceError<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Work(_) => None,
            Self::Lock(error) => error.source(),
        }
    }
}
