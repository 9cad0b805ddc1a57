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

/// A request for one or more locks. Await it to get a [`Guard`], or [`run`](Self::run) some work
/// under it.
///
/// It can be cancelled at any point, and then leaves nothing held.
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
    /// Takes a lock for this owner, when awaited. If the owner holds it, this re-enters at once.
    #[track_caller]
    pub fn lock(&self, name: impl Into<LockName>) -> Acquire {
        self.lock_all([name])
    }

    /// Takes all of the locks for this owner, or none.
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
    /// Without it, a request uses what is left of its wait, and an owner that already holds a lock
    /// uses the default wait. Anyone else waits until cancelled, through an outage too.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.request.wait = Some(clamp_duration(wait));
        self
    }

    /// Tries once.
    pub fn no_wait(self) -> Self {
        self.wait(Duration::ZERO)
    }

    /// Takes a lease of this length, of at least 10 ms, that is never renewed. The lock is lost
    /// shortly before it ends. Re-entry keeps the lease that the owner has.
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

    /// Takes another kind than [`Kind::Plain`].
    pub fn kind(mut self, kind: Kind) -> Self {
        self.kind = kind;
        self
    }

    /// Takes one of `limit` permits instead of the lock, so that at most that many run at once. A wait
    /// that runs out ends in [`Error::NoPermit`].
    ///
    /// A name's permits have nothing to do with its lock. A permit's token tells the order of the
    /// grants, but cannot fence, since several holders are at work together.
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

    /// Takes the locks, runs `work` under them, and releases them.
    ///
    /// Code inside `work` that asks for one of these names re-enters it, at no round trip. If
    /// several branches ask at once, they enter one at a time.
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
    /// If the locks were not taken, and then `work` is not called. Or [`Error::Lost`] if one of them
    /// was lost, and then `work` was dropped where it was waiting.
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
