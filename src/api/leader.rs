//! Work that runs on one replica at a time, for as long as the application does.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::job::{self, JobOutcome};
use super::locks::Locks;
use crate::backoff::Backoff;
use crate::config::{LeaseChoice, clamp_duration};
use crate::engine::{Engine, Label, LockRequest, Role};
use crate::error::Error;
use crate::fleet::Fleet;
use crate::name::LockName;
use crate::scope::{self, Guard};

/// The longest pause before a leader whose work has ended stands again. The pauses grow
/// towards it for as long as the work keeps ending sooner than this.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// Elects one replica to run some work. Make one with [`Locks::leader`].
///
/// The leader holds the lock of that name. If it loses the lock, its work is dropped, and it
/// waits for the lock again like the other replicas.
///
/// ```
/// use std::time::Duration;
///
/// # async fn relay(_: i64) -> std::io::Result<()> { std::future::pending().await }
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let locks = axum_lock::Locks::in_memory();
/// let leader = locks.leader("outbox").renewed_lease(Duration::from_secs(5));
/// let job = tokio::spawn(leader.run(async |guard| relay(guard.fence()).await));
/// // Serve requests, and then:
/// locks.shutdown().await;
/// job.await??;
/// # Ok(()) }
/// ```
#[must_use = "nobody stands for election until `run` is awaited"]
pub struct Leader {
    engine: Arc<Engine>,
    fleet: Arc<Fleet>,
    request: LockRequest,
    grace: Duration,
}

impl Locks {
    /// Runs some work on one replica at a time. See [`Leader`].
    #[track_caller]
    pub fn leader(&self, name: impl Into<LockName>) -> Leader {
        Leader {
            engine: self.engine.clone(),
            fleet: self.fleet.clone(),
            request: LockRequest {
                role: Role::Leader,
                ..LockRequest::new(&self.engine.settings, [name], Label::fixed("(leader)"))
            },
            grace: Duration::ZERO,
        }
    }
}

impl Leader {
    /// How long there is no leader after the leader has crashed. The default is the
    /// [lease](crate::Builder::lease) of the `Locks`.
    pub fn renewed_lease(mut self, lease: Duration) -> Self {
        self.request.lease = LeaseChoice::Renewed(clamp_duration(lease));
        self
    }

    /// How long the work may go on after [`Locks::shutdown`] has been called, up to the
    /// [wait](crate::Builder::wait) of the `Locks`. By default it is dropped at once. Work that wants to
    /// finish a step watches [`Locks::shutting_down`], and returns.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = clamp_duration(grace);
        self
    }

    /// Calls `work` each time that this replica becomes the leader, until [`Locks::shutdown`].
    ///
    /// If the work returns, fails or panics, the replica releases the lock and asks again after a pause of
    /// at most a second. The lock is released only once the work has ended or has been dropped.
    ///
    /// # Errors
    ///
    /// If the lock can never be taken, as when its name is empty. An outage is waited out.
    pub async fn run<R: JobOutcome>(
        self,
        work: impl AsyncFn(Guard) -> R + Clone,
    ) -> Result<(), Error> {
        let Err(error) = self.stand(work).await;
        job::ended_by(error)
    }

    async fn stand<R: JobOutcome>(
        &self,
        work: impl AsyncFn(Guard) -> R + Clone,
    ) -> Result<Infallible, Error> {
        let (engine, name) = (&self.engine, self.request.names.first());
        let name = name.ok_or(Error::EmptyName)?;
        let entry = self.fleet.add_job(name, None);
        let mut backoff = Backoff::default();
        loop {
            let guard = job::take(engine, &self.request).await?;
            tracing::info!(?name, fence = guard.fence(), "became the leader");
            let (start, work) = (Instant::now(), work.clone());
            let term = scope::inside(&guard, async || {
                tokio::select! {
                    biased;
                    () = self.end_of_grace() => None,
                    failure = job::attempt(work, guard.clone()) => failure,
                }
            });
            match term.await {
                Ok(None) => tracing::info!(?name, "stepped down as the leader"),
                Ok(Some(error)) => {
                    entry.note_failure(&error);
                    tracing::error!(?name, error, "the leader's work failed");
                }
                Err(_) => tracing::warn!(?name, "the leader lost its lock, and was stopped"),
            }
            guard.release().await;
            if start.elapsed() > MAX_PAUSE {
                backoff = Backoff::default();
            }
            job::unless_closing(engine, sleep(backoff.next(MAX_PAUSE))).await?;
        }
    }

    async fn end_of_grace(&self) {
        self.engine.closing().await;
        if !self.grace.is_zero() {
            sleep(self.grace).await;
        }
    }
}

impl fmt::Debug for Leader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Leader").field(&self.request.names).finish()
    }
}
