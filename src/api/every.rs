//! A periodic job, each of whose ticks runs on one replica.
//!
//! When a tick is due, every replica takes the job's lock in turn and reads the job's [`Mark`]. The
//! first finds the tick open, runs it and raises the mark, and the others find it finished. If the
//! runner dies, the next in line gets the lock and finds the tick unfinished.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::job::{self, JobOutcome};
use super::locks::Locks;
use super::ticks::{Mark, Timetable};
use crate::backoff::Backoff;
use crate::config::{LeaseChoice, clamp_duration};
use crate::engine::{Engine, Label, LockRequest, MAX_ASK_PAUSE, Role};
use crate::error::Error;
use crate::fleet::{Fleet, JobEntry};
use crate::name::LockName;
use crate::scope::{self, Guard};
use crate::store::Failure;

/// A long sleep looks at the clock this often, since the clock may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// How long a new replica leaves the ticks from before its start to any older replica. One that is up
/// asks for the lock several times in this time.
const GIVE_WAY: Duration = Duration::from_secs(2);
/// A mark is kept for two periods and this long.
const MARK_LIFE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// Runs some work once for each tick of a period, on one replica. Make one with [`Locks::every`].
///
/// Ticks fall on the multiples of the period since the Unix epoch, so an hourly job runs on the hour and
/// a daily one at midnight UTC. They run in order, one at a time, under the lock of the job's name.
///
/// ```
/// use std::time::{Duration, SystemTime};
///
/// # async fn pay_interest(_: SystemTime) -> std::io::Result<()> { Ok(()) }
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let locks = axum_lock::Locks::in_memory();
/// let hour = Duration::from_secs(60 * 60);
/// let nightly = locks.every("interest", 24 * hour).offset(2 * hour);
/// let job = tokio::spawn(nightly.run(async |tick| pay_interest(tick.scheduled()).await));
/// // Serve requests, and then:
/// locks.shutdown().await;
/// job.await??;
/// # Ok(()) }
/// ```
#[must_use = "no tick runs until `run` is awaited"]
pub struct Every {
    engine: Arc<Engine>,
    fleet: Arc<Fleet>,
    name: LockName,
    request: LockRequest,
    timetable: Timetable,
}

/// One run of a periodic job.
#[derive(Clone, Debug)]
pub struct Tick {
    scheduled: SystemTime,
    fence: i64,
}

impl Tick {
    /// When the tick was due. This is the same on every replica and in every attempt, so it can serve
    /// as the tick's id.
    pub fn scheduled(&self) -> SystemTime {
        self.scheduled
    }

    /// The fencing token of the job's lock. See [`Guard::fence`].
    pub fn fence(&self) -> i64 {
        self.fence
    }
}

impl Locks {
    /// Runs some work once for each `period`, on one replica. See [`Every`].
    #[track_caller]
    pub fn every(&self, name: impl Into<LockName>, period: Duration) -> Every {
        let name = name.into();
        Every {
            engine: self.engine.clone(),
            fleet: self.fleet.clone(),
            request: LockRequest {
                role: Role::Tick,
                ..LockRequest::new(&self.engine.settings, [&name], Label::fixed("(tick)"))
            },
            name,
            timetable: Timetable {
                period: millis(period),
                offset: 0,
            },
        }
    }
}

fn millis(duration: Duration) -> u64 {
    clamp_duration(duration).as_millis() as u64
}

impl Every {
    /// Moves each tick later by this much. A daily job with an offset of two hours runs at 02:00 UTC.
    pub fn offset(mut self, offset: Duration) -> Self {
        self.timetable.offset = millis(offset);
        self
    }

    /// How long it takes until another replica takes over the tick of one that has crashed. The default
    /// is the [lease](crate::Builder::lease) of the `Locks`.
    pub fn renewed_lease(mut self, lease: Duration) -> Self {
        self.request.lease = LeaseChoice::Renewed(clamp_duration(lease));
        self
    }

    /// Calls `work` for each tick that falls to this replica, until [`Locks::shutdown`].
    ///
    /// A tick that is late, as after a slow tick or an outage of Redis, still runs. Of the ticks that
    /// passed while no replica was up, only the last runs. If the work fails or panics, that is logged,
    /// and it is tried again until the next tick is due.
    ///
    /// # Errors
    ///
    /// If the period is under a millisecond, or the lock can never be taken, as when its name is empty.
    /// An outage is waited out.
    pub async fn run<R: JobOutcome>(
        self,
        work: impl AsyncFn(Tick) -> R + Clone,
    ) -> Result<(), Error> {
        if self.timetable.period == 0 {
            return Err(Error::Unsupported("a job's period must be at least 1 ms"));
        }
        let runner = Runner {
            first: self.timetable.last_by(self.now()),
            known: Mark::default(),
            gave_way_at: None,
            entry: self.fleet.add_job(&self.name, Some(self.timetable.period)),
            job: &self,
            work,
        };
        let Err(error) = runner.run().await;
        job::ended_by(error)
    }

    fn now(&self) -> u64 {
        self.engine.store.backend().unix_time().as_millis() as u64
    }

    async fn sleep_until(&self, time: u64) {
        while let left @ 1.. = time.saturating_sub(self.now()) {
            sleep(Duration::from_millis(left).min(LONGEST_SLEEP)).await;
        }
    }
}

/// One replica's part in a job.
struct Runner<'a, W> {
    job: &'a Every,
    entry: JobEntry,
    work: W,
    /// The last tick that was due when this replica started. It runs no earlier one, except to finish it.
    first: u64,
    /// The greatest mark that it has seen. It stands in for the stored one if Redis loses that.
    known: Mark,
    /// The mark at which it last left the earlier ticks to an older replica.
    gave_way_at: Option<Mark>,
}

impl<R: JobOutcome, W: AsyncFn(Tick) -> R + Clone> Runner<'_, W> {
    async fn run(mut self) -> Result<Infallible, Error> {
        let (job, engine) = (self.job, &self.job.engine);
        let mut backoff = Backoff::default();
        loop {
            let guard = job::take(engine, &job.request).await?;
            let turn = scope::inside(&guard, || self.take_turn(&guard)).await;
            guard.release().await;
            let wake = match turn {
                Ok(Ok(wake)) => {
                    backoff = Backoff::default();
                    wake
                }
                Ok(Err(Error::Unavailable(_))) | Err(_) => {
                    job.now() + millis(backoff.next(MAX_ASK_PAUSE))
                }
                Ok(Err(error)) => return Err(error),
            };
            job::unless_closing(engine, job.sleep_until(wake)).await?;
        }
    }

    /// Runs one tick, if one is due. Returns when to take the next turn.
    async fn take_turn(&mut self, guard: &Guard) -> Result<u64, Error> {
        let job = self.job;
        let stored = Mark(job.engine.store.read_mark(job.name.clone()).await?);
        self.known = self.known.max(stored);
        if self.known == Mark::default() {
            // A new job starts with its next tick.
            self.known = Mark::finished(self.first);
        }
        if self.known > stored {
            self.store(self.known).await?;
        }

        let mut tick = job.timetable.next_after(self.known);
        if tick < self.first && !self.known.is_unfinished() {
            // If the mark then stands still, no replica is left that was up for these ticks.
            if self.gave_way_at.replace(self.known) != Some(self.known) {
                return Ok(job.now() + millis(GIVE_WAY));
            }
            let skipped = (self.first - tick) / job.timetable.period;
            tracing::warn!(name = ?job.name, skipped, "skipping ticks that passed while no replica was up");
            tick = self.first;
        }
        if tick > job.now() {
            return Ok(tick);
        }

        self.store(Mark::started(tick)).await?;
        self.run_tick(tick, guard).await?;
        self.known = Mark::finished(tick);
        self.entry.set_last_tick(tick);
        // The lock is kept until the mark is stored, or the next replica would run the tick again.
        let mut backoff = Backoff::default();
        while self.store(self.known).await.is_err() {
            sleep(backoff.next(MAX_ASK_PAUSE)).await;
        }
        Ok(job.timetable.next_after(self.known))
    }

    /// Tries until the work succeeds or the next tick is due.
    async fn run_tick(&mut self, time: u64, guard: &Guard) -> Result<(), Error> {
        let (job, period) = (self.job, self.job.timetable.period);
        let tick = Tick {
            scheduled: SystemTime::UNIX_EPOCH + Duration::from_millis(time),
            fence: guard.fence(),
        };
        let mut backoff = Backoff::default();
        while let Some(error) = job::attempt(self.work.clone(), tick.clone()).await {
            self.entry.set_error(Some(&error));
            let pause = backoff.next(Duration::from_millis(period) / 4);
            if job.now() + millis(pause) >= time + period {
                tracing::error!(name = ?job.name, tick = time, error, "a tick failed, and is given up");
                return Ok(());
            }
            tracing::warn!(name = ?job.name, tick = time, error, "a tick failed, and will be tried again");
            job::unless_closing(&job.engine, sleep(pause)).await?;
        }
        self.entry.set_error(None);
        Ok(())
    }

    fn store(&self, mark: Mark) -> impl Future<Output = Result<(), Failure>> + use<R, W> {
        let Every {
            engine,
            name,
            timetable,
            ..
        } = self.job;
        let keep = MARK_LIFE + Duration::from_millis(2 * timetable.period);
        engine.store.raise_mark(name.clone(), mark.0, keep)
    }
}

impl fmt::Debug for Every {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Every")
            .field("name", &self.name)
            .field("timetable", &self.timetable)
            .finish_non_exhaustive()
    }
}
