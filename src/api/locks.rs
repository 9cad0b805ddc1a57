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

/// The handle through which an application takes its locks.
///
/// Make one at start-up, with [`connect`](Self::connect) or [`in_memory`](Self::in_memory), and clone it
/// wherever you need it. Clones are cheap, and share the connections to Redis and the task that renews
/// leases. The [guide to locks](crate::guide::locks) shows how to use it.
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

/// The state of a [`Locks`] in this process, as [`Locks::status`] returns it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// `Ok` if a lock can be granted now, so a readiness probe can return this. Otherwise the error's
    /// [`source`](std::error::Error::source) says what is wrong.
    pub ready: Result<(), Error>,
    /// `Ok` unless a replica of Redis is not acknowledging writes. Locks are still granted then, but
    /// a holder that loses touch with Redis is stopped after 3 s instead of at the end of its lease.
    pub replication: Result<(), Cause>,
    /// The id of this `Locks`. The id of each of its holders in a [`LockInfo`] starts with it.
    pub client: Uuid,
    /// How many locks this process holds.
    pub held: usize,
    /// How many callers in this process are waiting for a lock.
    pub waiting: usize,
    /// How many names have a holder or a waiter in this process.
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

    /// Asks for a lock. Await the result to get a [`Guard`](crate::Guard), or call [`run`](Acquire::run) on
    /// it.
    ///
    /// Inside a layer, an extractor or a `run` that holds the name, this
    /// [re-enters](crate::guide::locks#re-entry) the lock at once. Otherwise it waits for the current holder.
    /// [`Acquire::wait`] says for how long.
    #[track_caller]
    pub fn lock(&self, name: impl Into<LockName>) -> Acquire {
        self.lock_all([name])
    }

    /// Asks for several locks, and takes either all of them or none. Two such calls cannot deadlock with each
    /// other, whatever the order of their names.
    #[track_caller]
    pub fn lock_all(&self, names: impl IntoIterator<Item: Into<LockName>>) -> Acquire {
        self.fleet.start(&self.engine);
        Acquire::for_caller(&self.engine, names)
    }

    /// The owner of the request or the `run` in which this is called, or a new owner outside both. Give it to
    /// a spawned task to let that task re-enter the same locks.
    pub fn owner(&self) -> Owner {
        Scope::current(&self.engine).map_or_else(|| Owner::new(self), |scope| scope.owner.clone())
    }

    /// Whether anyone holds the lock, in any process. The answer may be out of date by the time that you get
    /// it, so use [`no_wait`](Acquire::no_wait) to take a lock only if it is free.
    ///
    /// # Errors
    ///
    /// Fails if the name is empty, reserved or too long, if its key is not a lock, or if Redis is
    /// unavailable.
    pub async fn is_locked(&self, name: impl Into<LockName>) -> Result<bool, Error> {
        Ok(self.inspect(name).await?.is_some())
    }

    /// The lock's kind, its holders and the time left of its lease, or `None` if nobody holds it.
    ///
    /// # Errors
    ///
    /// Fails if the name is empty, reserved or too long, if its key is not a lock, or if Redis is
    /// unavailable.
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

    /// One page of the locks that are held under the prefix, including Java's. Pass `None` for the first
    /// page, and then each page's [`next`](Page::next). As with Redis's `SCAN`, a lock may appear twice.
    ///
    /// # Errors
    ///
    /// Fails if the cursor did not come from an earlier page, or if Redis is unavailable.
    pub async fn list(&self, cursor: Option<&str>) -> Result<Page, Error> {
        self.engine
            .store
            .backend()
            .list(cursor.unwrap_or_default())
            .await
    }

    /// Releases a lock whoever holds it, and returns whether it was held. It does not release permits.
    ///
    /// The holder is told at once, in whichever process it is, and is stopped. A holder that does not get
    /// that message, such as one in Java or in release 0.1.0, runs on until its next renewal. Only the
    /// fencing token protects you meanwhile.
    ///
    /// # Errors
    ///
    /// Fails if the name is empty, reserved or too long, if its key is not a lock, or if Redis is
    /// unavailable.
    pub async fn force_release(&self, name: impl Into<LockName>) -> Result<bool, Error> {
        let name = name.into();
        self.engine.check_name(name.as_str())?;
        tracing::warn!(?name, "forcing the release of a lock");
        Fleet::force_release(&self.engine, name).await
    }

    /// Whether this deployment supports a kind of lock. A quorum supports only [`Kind::Plain`], and every
    /// other deployment supports all kinds.
    pub fn supports(&self, kind: Kind) -> bool {
        self.engine.check_kind(kind).is_ok()
    }

    /// Whether locks can be granted, and how many are held and awaited in this process. This does not ask
    /// Redis.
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

    /// Refuses new callers, waits for the handlers that are running, and releases every lock.
    ///
    /// Call it after your server has stopped. axum's graceful shutdown waits for open connections, but not
    /// for a handler whose client has disconnected. This also ends periodic jobs and leaders. Any other job
    /// that still holds a lock after 10 s (the [`wait`](crate::Builder::wait) setting) loses it.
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
    /// Makes an owner that holds no locks yet.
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
