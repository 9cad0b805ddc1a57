//! Proof of holding.

use std::fmt;

use futures_util::future::try_join_all;
use smallvec::SmallVec;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::holds::HeldLock;
use super::owner::Owner;
use super::pass::Pass;
use crate::engine::{HoldMeter, Purpose, Release};
use crate::error::Error;
use crate::name::{LockName, Space};

/// Holds one or more locks until it is dropped. Dropping it sends the release in the background, and does not
/// block.
///
/// A clone shares the same locks, which are released when the last clone is dropped. In a handler under a
/// [`LockLayer`](crate::LockLayer), `Guard` is also an extractor, which gives you a clone of the layer's
/// guard.
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard {
    owner: Owner,
    /// The first is the name that was given first.
    pub(super) locks: SmallVec<HeldLock, 1>,
    pub(super) meter: HoldMeter,
}

impl Guard {
    /// The owner must already count `locks`.
    pub(super) fn new(owner: &Owner, locks: SmallVec<HeldLock, 1>) -> Self {
        Self {
            owner: owner.clone(),
            locks,
            meter: HoldMeter::default(),
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = LockName> {
        self.locks.iter().map(|held| held.lease.name.clone())
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.locks.iter().all(|held| held.entrant.is_exclusive)
    }

    pub(super) fn absorb(&mut self, mut other: Self) {
        self.locks.append(&mut other.locks);
    }

    /// Makes the greatest of a set's tokens good for all of its names: it is above those of their
    /// earlier holders already, and their later holders' must be above it. `has_waited` is false
    /// if all of them came at the first try.
    pub(super) async fn unify_tokens(&mut self, has_waited: bool) -> Result<(), Error> {
        let Some(top) = self.locks.iter().max_by_key(|held| held.fence) else {
            return Ok(());
        };
        let (source, fence) = (top.lease.name.clone(), top.fence);
        let engine = self.owner.engine();
        // A name that was re-entered keeps the token that the code around this has seen.
        let is_new = |held: &HeldLock| {
            held.lease.purpose == Purpose::Lock && self.owner.guards_on(held) == 1
        };
        let lower = self.locks.iter().filter(|held| held.fence < fence);
        try_join_all(lower.map(|held| {
            engine.keep_tokens_above(&held.lease, (&source, fence), !has_waited && is_new(held))
        }))
        .await?;
        for held in self.locks.iter_mut().filter(|held| held.fence < fence) {
            if is_new(held) {
                held.lease.raise_fence(fence);
                held.fence = fence;
            } else {
                held.lease.end_streak();
            }
        }
        Ok(())
    }

    /// The [fencing token](crate::guide::concepts#fencing-tokens): a number that is greater than that of
    /// every earlier holder of this name. Send it with each write, and have your database refuse a token that
    /// is lower than the last one that it saw.
    ///
    /// A guard on several locks has one token, which is valid for each of them. The exception is a name that
    /// was already held by the code around this guard. If that code goes on writing with its own token
    /// afterwards, use [`fence_of`](Self::fence_of) for that name.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), axum_lock::Error> {
    /// # let locks = axum_lock::Locks::in_memory();
    /// let outer = locks.lock("a").await?;
    /// let both = outer.owner().lock_all(["a", "b"]).await?;
    /// assert!(both.fence() > outer.fence());
    /// // A write to `a` with `both.fence()` would make the database refuse `outer`'s later writes.
    /// assert_eq!(both.fence_of("a"), Some(outer.fence()));
    /// # Ok(()) }
    /// ```
    pub fn fence(&self) -> i64 {
        self.locks.iter().map(|held| held.fence).max().unwrap_or(0)
    }

    /// The fencing token for one of the guard's names, or `None` if it has no such name. It differs from
    /// [`fence`](Self::fence) only for a name that was re-entered, and is then the outer guard's token.
    pub fn fence_of(&self, name: impl Into<LockName>) -> Option<i64> {
        let name = name.into();
        self.locks
            .iter()
            .find(|held| Space::of(&held.lease.name).1 == name.as_str())
            .map(|held| held.fence)
    }

    /// The owner of these locks. Give it to a helper or a spawned task, which can then re-enter them with
    /// [`Owner::lock`].
    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    /// How many guards the owner has on this lock, counting re-entries. If this guard has several locks, it
    /// counts those on the first.
    pub fn hold_count(&self) -> u32 {
        self.locks
            .first()
            .map_or(0, |held| self.owner.guards_on(held))
    }

    /// Whether any of the locks has been lost, so that someone else may be about to hold it.
    pub fn is_lost(&self) -> bool {
        let now = Instant::now();
        self.locks.iter().any(|held| held.lease.is_lost(now))
    }

    /// Completes when any of the locks is lost, which is before its lease can run out in Redis.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), axum_lock::Error> {
    /// # let locks = axum_lock::Locks::in_memory();
    /// # async fn rebuild_index() {}
    /// let guard = locks.lock("index").await?;
    /// tokio::select! {
    ///     biased;
    ///     () = guard.lost() => eprintln!("stopped: the lock was lost"),
    ///     () = rebuild_index() => {}
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn lost(&self) {
        self.owner.wait_for(|| self.is_lost()).await;
    }

    /// Makes a [`Pass`] with which another service can re-enter this guard's locks.
    ///
    /// # Errors
    ///
    /// Fails if the lock is lost, Redis is unavailable, the deployment is a quorum, or the guard holds a
    /// permit.
    pub async fn pass(&self) -> Result<Pass, Error> {
        let engine = self.owner.engine();
        let entries = self
            .locks
            .iter()
            .map(|held| engine.issue_pass(&held.lease, held.fence));
        Ok(Pass::new(try_join_all(entries).await?))
    }

    /// Releases the locks as dropping the guard does, but waits for Redis's answer and says how it went.
    pub async fn release(mut self) -> Release {
        let lost = self.is_lost();
        self.meter.finish(|| lost);
        let leave = |held: HeldLock| {
            let (report, heard) = oneshot::channel();
            self.owner.leave(&held, Some(report));
            heard
        };
        let reports: SmallVec<_, 1> = self.locks.drain(..).map(leave).collect();
        let mut worst = if lost {
            Release::Lost
        } else {
            Release::Released
        };
        for report in reports {
            match report.await {
                Ok(Release::Lost) => worst = Release::Lost,
                Ok(Release::Unknown) if worst == Release::Released => worst = Release::Unknown,
                // No report comes when there was nothing to send.
                _ => {}
            }
        }
        worst
    }
}

impl Clone for Guard {
    fn clone(&self) -> Self {
        self.locks.iter().for_each(|held| self.owner.share(held));
        Self::new(&self.owner, self.locks.clone())
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let locks = &self.locks;
        self.meter
            .finish(|| locks.iter().any(|held| held.lease.is_lost(Instant::now())));
        locks.iter().for_each(|held| self.owner.leave(held, None));
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Guard ")?;
        f.debug_map()
            .entries(self.locks.iter().map(|held| (&held.lease.name, held.fence)))
            .finish()
    }
}
