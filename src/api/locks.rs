//! The handle that users hold.

use std::fmt;
use std::sync::Arc;

use uuid::Uuid;

use super::acquire::Acquire;
use super::body_budget::BodyBudget;
use crate::config::Settings;
use crate::engine::Engine;
use crate::error::{Cause, Error};
use crate::fleet::{Activity, Fleet};
use crate::kind::Kind;
use crate::name::{LockName, Space};
use crate::scope::{Owner, Scope};
use crate::store::{Backend, LockInfo, Page, ReconnectEpoch, Store};

/// One application's locks: its connections, its queues and its watchdog. Clones share them.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), axum_lock::Error> {
/// let locks = axum_lock::Locks::in_memory();
/// let guard = locks.lock(("account", 7)).await?;
/// assert!(locks.is_locked("account:7").await?);
/// guard.release().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Locks {
    pub(crate) engine: Arc<Engine>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) body_budget: Arc<BodyBudget>,
}

/// A snapshot of [`Locks`], taken without a round trip.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// `Ok` if a lock can be granted now, which is the answer to a readiness probe. The reason why
    /// not is the error's [`source`](std::error::Error::source).
    pub ready: Result<(), Error>,
    /// `Ok` unless a replica of Redis is not acknowledging writes. Locks are still granted then, but
    /// a holder that loses touch with Redis is stopped after 3 s instead of at the end of its lease.
    pub replication: Result<(), Cause>,
    /// What this process's holders start with in a [`LockInfo`].
    pub client: Uuid,
    /// The leases that this process holds.
    pub held: usize,
    /// The callers in this process that wait for a lock.
    pub waiting: usize,
    /// The names that have a holder or a waiter in this process.
    pub names: usize,
}

impl Locks {
    pub(crate) fn new(
        store: Arc<dyn Backend>,
        epoch: Arc<ReconnectEpoch>,
        settings: Settings,
    ) -> Self {
        let engine = Engine::new(Store::new(store), epoch, settings);
        // Here rather than at the first lock, which may be taken on a runtime that then sits idle.
        engine.start_watchdog();
        let fleet = Fleet::new(&engine);
        fleet.start(&engine);
        Self {
            engine,
            fleet,
            body_budget: BodyBudget::new(settings.body_budget),
        }
    }

    /// Takes a lock, when awaited.
    ///
    /// Inside a layer, an extractor or a [`run`](Acquire::run) that holds the name, this re-enters
    /// it. Otherwise each call is another holder, and waits for the one before it. A request waits
    /// for what is left of its wait, and a job or a spawned task until it is cancelled.
    #[track_caller]
    pub fn lock(&self, name: impl Into<LockName>) -> Acquire {
        self.lock_all([name])
    }

    /// Takes all of the locks or none. Sets that overlap cannot deadlock, whatever their order.
    #[track_caller]
    pub fn lock_all(&self, names: impl IntoIterator<Item: Into<LockName>>) -> Acquire {
        self.fleet.start(&self.engine);
        Acquire::for_caller(&self.engine, names)
    }

    /// The owner of the request or the `run` around this call, or else a new one. Hand it to a spawned
    /// task to let that task re-enter.
    pub fn owner(&self) -> Owner {
        Scope::current(&self.engine).map_or_else(|| Owner::new(self), |scope| scope.owner.clone())
    }

    /// Whether anyone holds the lock, in any process.
    pub async fn is_locked(&self, name: impl Into<LockName>) -> Result<bool, Error> {
        Ok(self.inspect(name).await?.is_some())
    }

    /// The lock's kind, holders and remaining TTL, if anyone holds it.
    pub async fn inspect(&self, name: impl Into<LockName>) -> Result<Option<LockInfo>, Error> {
        let name = name.into();
        self.engine.check_name(name.as_str())?;
        Ok(self.engine.store.inspect(name).await?)
    }

    /// Who holds `name` and who waits for it, in all processes. There is one entry for each use that the
    /// name has at the moment: as a lock, for permits, as the key of a `once`, or as the id of a running
    /// idempotent request.
    ///
    /// It asks the other processes, and gives them 400 ms to answer.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), axum_lock::Error> {
    /// # let locks = axum_lock::Locks::in_memory();
    /// let _guard = locks.lock(("account", 7)).await?;
    /// for activity in locks.who(("account", 7)).await? {
    ///     println!("{} wait for {:?}", activity.waiting, activity.held_by);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the name is empty, reserved or too long, or Redis is unavailable.
    pub async fn who(&self, name: impl Into<LockName>) -> Result<Vec<Activity>, Error> {
        let name = name.into();
        self.engine.check_name(name.as_str())?;
        self.fleet
            .activities(&self.engine, &Space::ALL.map(|space| space.name_for(&name)))
            .await
    }

    /// One page of the locks that are held under the prefix, Java's included. Start with no
    /// cursor, and go on with [`Page::next`]. As with `SCAN`, a lock may appear twice.
    pub async fn list(&self, cursor: Option<&str>) -> Result<Page, Error> {
        self.engine
            .store
            .backend()
            .list(cursor.unwrap_or_default())
            .await
    }

    /// Frees a lock whoever holds it, and returns whether it was held. It does not free permits.
    ///
    /// Its holder is told at once, in whichever process it is, and is stopped. A holder that cannot be told,
    /// such as Java or release 0.1.0, runs on until its next renewal, and then only the fencing token protects.
    pub async fn force_release(&self, name: impl Into<LockName>) -> Result<bool, Error> {
        let name = name.into();
        self.engine.check_name(name.as_str())?;
        tracing::warn!(?name, "forcing the release of a lock");
        Fleet::force_release(&self.engine, name).await
    }

    /// Whether this deployment serves a kind of lock. A quorum serves only plain ones, and no permits.
    pub fn supports(&self, kind: Kind) -> bool {
        self.engine.check_kind(kind).is_ok()
    }

    /// Whether locks can be granted, and how many are held and awaited here.
    pub fn status(&self) -> Status {
        let census = self.engine.census();
        Status {
            ready: self.engine.readiness(),
            replication: self.engine.store.backend().replication(),
            client: self.engine.client,
            held: census.held,
            waiting: census.waiting,
            names: census.names,
        }
    }

    /// Refuses new callers, waits for the handlers that are running, and releases everything.
    ///
    /// Call it after the server has stopped: a graceful shutdown waits for connections, but not for
    /// a handler whose client has hung up. A job that still holds a lock after the default wait
    /// loses it.
    pub async fn shutdown(&self) {
        self.engine.shut_down().await;
    }

    /// Completes once [`shutdown`](Self::shutdown) has been called. A job can watch this to end at a
    /// point of its own choosing.
    pub async fn shutting_down(&self) {
        self.engine.closing().await;
    }

    #[cfg(feature = "webhooks")]
    pub(crate) fn longest_hold(&self) -> std::time::Duration {
        self.engine.settings.longest_hold
    }

    pub(crate) fn max_name_len(&self) -> usize {
        self.engine.settings.max_name_len
    }

    /// Why only plain locks are served, if that is so.
    pub(crate) fn plain_only(&self) -> Option<&'static str> {
        self.engine.plain_only()
    }
}

impl Owner {
    /// An owner that holds nothing yet.
    pub fn new(locks: &Locks) -> Self {
        Self::of(locks.engine.clone())
    }
}

impl fmt::Debug for Locks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locks")
            .field("settings", &self.engine.settings)
            .finish_non_exhaustive()
    }
}
