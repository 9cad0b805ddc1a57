//! The public way to ask for locks.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::config::{LeaseChoice, clamp_duration};
use crate::engine::{Engine, Label, LockRequest};
use crate::error::Error;
use crate::kind::Kind;
use crate::name::LockName;
use crate::scope::{self, Asker, Guard, Owner, Scope};

/// A request for one or more locks, as [`Locks::lock`](crate::Locks::lock) returns it. Await it to get a
/// [`Guard`], or [`run`](Self::run) some work under it.
///
/// You can cancel it at any point by dropping it, and it then leaves no lock held.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), axum_lock::Error> {
/// # let locks = axum_lock::Locks::in_memory();
/// use axum_lock::{Error, Kind};
///
/// let _writer = locks.lock("catalogue").kind(Kind::Write).await?;
/// let reader = locks.lock("catalogue").kind(Kind::Read).no_wait().await;
/// assert!(matches!(reader, Err(Error::Busy)));
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Awaiting it fails with [`Error::Busy`] if the wait runs out, and with [`Error::Unavailable`] if Redis does
/// not answer within the wait. [`Error`] lists the other causes, such as a name that is too long.
#[must_use = "no lock is taken until this is awaited"]
pub struct Acquire {
    on_behalf_of: OnBehalfOf,
    request: LockRequest,
    kind: Kind,
}

enum OnBehalfOf {
    /// Whoever polls the future.
    Caller(Arc<Engine>),
    Named(Owner),
}

impl Owner {
    /// Asks for a lock on behalf of this owner. If the owner already holds it, this re-enters it at once.
    #[track_caller]
    pub fn lock(&self, name: impl Into<LockName>) -> Acquire {
        self.lock_all([name])
    }

    /// Asks for several locks on behalf of this owner, and takes either all of them or none.
    #[track_caller]
    pub fn lock_all(&self, names: impl IntoIterator<Item: Into<LockName>>) -> Acquire {
        let request = LockRequest::new(&self.engine().settings, names, Label::JOB);
        Acquire {
            on_behalf_of: OnBehalfOf::Named(self.clone()),
            request,
            kind: Kind::Plain,
        }
    }
}

impl Acquire {
    #[track_caller]
    pub(super) fn for_caller(
        engine: &Arc<Engine>,
        names: impl IntoIterator<Item: Into<LockName>>,
    ) -> Self {
        let request = LockRequest::new(&engine.settings, names, Label::JOB);
        Self {
            on_behalf_of: OnBehalfOf::Caller(engine.clone()),
            request,
            kind: Kind::Plain,
        }
    }

    /// Gives up with [`Error::Busy`] after this long.
    ///
    /// Without this, a request under a layer waits for what is left of its 10 s. A job waits for 10 s if it
    /// is inside a `run`, or uses an [`Owner`] that already holds a lock. Those times come from the
    /// [`wait`](crate::Builder::wait) setting. Any other caller waits until it is cancelled, even through an
    /// outage of Redis.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.request.wait = Some(clamp_duration(wait));
        self
    }

    /// Fails with [`Error::Busy`] at once if someone else holds the lock.
    pub fn no_wait(self) -> Self {
        self.wait(Duration::ZERO)
    }

    /// Takes the lock for at most this long, which must be at least 10 ms. The lease is never renewed, and
    /// the lock is lost shortly before it ends. This has no effect on a lock that is re-entered.
    pub fn fixed_lease(mut self, lease: Duration) -> Self {
        self.request.lease = LeaseChoice::Fixed(clamp_duration(lease));
        self
    }

    /// Takes a lease of this length, of at least 10 ms, in place of the [usual one](crate::Builder::lease).
    /// It is renewed for as long as the lock is held, so it only says how long the lock outlives a crash.
    pub fn renewed_lease(mut self, lease: Duration) -> Self {
        self.request.lease = LeaseChoice::Renewed(clamp_duration(lease));
        self
    }

    /// Takes a fair, read or write lock instead of a [plain](Kind::Plain) one.
    pub fn kind(mut self, kind: Kind) -> Self {
        self.kind = kind;
        self
    }

    /// Takes one of `limit` [permits](crate::guide::permits) instead of the lock, so that at most that many
    /// callers run at once. A wait that runs out ends in [`Error::NoPermit`].
    ///
    /// A name's permits are separate from its lock. Do not use a permit's token for fencing, because several
    /// holders work at once.
    ///
    /// ```
    /// # async fn export() {}
    /// # #[tokio::main] async fn main() -> Result<(), axum_lock::Error> {
    /// # let (locks, tenant) = (axum_lock::Locks::in_memory(), 7);
    /// locks.lock(("export", tenant)).permits(3).run(|_permit| export()).await?;
    /// # Ok(()) }
    /// ```
    pub fn permits(self, limit: u32) -> Self {
        self.kind(Kind::Permits(limit))
    }

    /// Takes the locks, runs `work` under them, releases them, and returns what `work` returned.
    ///
    /// Code inside `work` that asks for one of these names re-enters it, without asking Redis. If several
    /// concurrent branches ask, they enter one at a time.
    ///
    /// ```
    /// use axum_lock::{Error, Locks};
    ///
    /// async fn credit(locks: &Locks) -> Result<(), Error> {
    ///     let _guard = locks.lock("account:7").await?;
    ///     // Read the balance, and write it back.
    ///     Ok(())
    /// }
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// # let locks = Locks::in_memory();
    /// locks.lock("account:7").run(|_guard| credit(&locks)).await??;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if the locks could not be taken, and then `work` is not called. Fails with [`Error::Lost`] if
    /// one of them was lost, and then `work` has been dropped at the `await` that it had reached.
    pub async fn run<F: Future>(self, work: impl FnOnce(Guard) -> F) -> Result<F::Output, Error> {
        scope::run(self.await?, work).await
    }
}

impl IntoFuture for Acquire {
    type Output = Result<Guard, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self {
            on_behalf_of,
            mut request,
            kind,
        } = self;
        request.set_kind(kind);
        match on_behalf_of {
            OnBehalfOf::Caller(engine) => {
                Box::pin(async move { Ok(scope::take_for_caller(&engine, &request).await?) })
            }
            OnBehalfOf::Named(owner) => Box::pin(async move {
                let scope = Scope::current(owner.engine()).filter(|scope| scope.owner == owner);
                let asker = Asker {
                    owner: &owner,
                    scope: scope.as_deref(),
                    names_owner: true,
                };
                Ok(scope::take(&request, asker).await?)
            }),
        }
    }
}

impl fmt::Debug for Acquire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire")
            .field("names", &self.request.names)
            .field("kind", &self.kind)
            .finish_non_exhaustive()
    }
}
