//! A periodic job, each of whose ticks runs on one replica.
//!
//! When a tick is due, every replica takes the job's lock in turn and reads the job's [`Mark`]. The
//! first finds the tick open, runs it and raises the mark, and the others find it finished. If the
//! runner dies, the next in line gets the lock and finds the tick unfinished.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use tokio::time::sleep;

use super::job::{self, JobOutcome};
use super::locks::Locks;
use super::ticks::{Mark, Timetable};
use crate::backoff::Backoff;
use crate::config::{LeaseChoice, clamp_duration};
use crate::engine::{Engine, Label, LockRequest, MAX_ASK_PAUSE, Role};
use crate::error::Error;
use crate::fleet::{Fleet, JobEntry};
use crate::name::{LockName, RESERVED};
use crate::scope::{self, Guard};
use crate::store::Pending;

/// A long sleep looks at the clock this often, since the clock may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_mins(1);
/// Each replica says this often that it is up.
const HEARTBEAT: Duration = Duration::from_secs(30);
/// If no replica has been up for longer than this, the ticks of that time are skipped. A restart is shorter.
const LONGEST_ABSENCE: Duration = Duration::from_secs(120);
/// After an outage of Redis, the replicas that were up have said so within this time.
const TIME_TO_BEAT: Duration = Duration::from_secs(3);
/// A replica tries a tick this often before it gives the tick up, even if the next is due.
const MIN_ATTEMPTS: u8 = 3;
/// A mark is kept for two periods and this long.
const MARK_LIFE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// Runs some work once for each tick of a period, on one replica. Make one with [`Locks::every`].
///
/// A tick is a time at which the job is due.
/// Ticks fall on the multiples of the period since the Unix epoch, so an hourly job runs on the hour and
/// a daily one at midnight UTC. They run in order, one at a time, under the lock of the job's name.
///
/// ```
/// use std::time::{Duration, SystemTime};
///
/// # async fn pay_interest(_: SystemTime) -> std::io::Result<()> { Ok(()) }
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let locks = axum_lock::Locks::in_memory();
/// let hour = Duration::from_hours(1);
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

    /// Calls `work` for each tick that this replica gets to run, until [`Locks::shutdown`].
    ///
    /// A tick that is late, as after a slow tick or a restart, still runs. If all replicas were down for
    /// more than two minutes, only the latest tick that they missed is run. If the work fails or panics, that is
    /// logged, and it is tried again until the next tick is due, but at least three times.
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
        let has_joined = Notify::new();
        let runner = Runner {
            last_before_start: self.timetable.last_by(self.now()),
            skips_before: None,
            has_joined: &has_joined,
            has_looked_before: false,
            progress: Mark::default(),
            failures: (0, Backoff::default()),
            entry: self.fleet.add_job(&self.name, Some(self.timetable.period)),
            job: &self,
            work,
        };
        tokio::select! {
            biased;
            Err(error) = runner.run() => job::ended_by(error),
            never = self.keep_beating(&has_joined) => match never {},
        }
    }

    /// The name whose mark is the last time at which a replica was up.
    fn heartbeat_name(&self) -> LockName {
        format!("{RESERVED}up:{}", self.name).into()
    }

    /// It starts once the replica has read the last beat, which its own would hide.
    async fn keep_beating(&self, has_joined: &Notify) -> Infallible {
        has_joined.notified().await;
        loop {
            let beat = self.engine.store.raise_mark(
                self.heartbeat_name(),
                self.now(),
                2 * LONGEST_ABSENCE,
            );
            sleep(if beat.await.is_ok() {
                HEARTBEAT
            } else {
                TIME_TO_BEAT / 4
            })
            .await;
        }
    }

    fn raise_mark(&self, mark: Mark) -> Pending<()> {
        let keep = MARK_LIFE + Duration::from_millis(2 * self.timetable.period);
        self.engine
            .store
            .raise_mark(self.name.clone(), mark.0, keep)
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
    last_before_start: u64,
    /// The ticks before this one passed while no replica was up. It is `None` until the first turn.
    skips_before: Option<u64>,
    /// Is told when that is known.
    has_joined: &'a Notify,
    has_looked_before: bool,
    /// The greatest mark that it has seen. It stands in for the stored one if Redis loses that.
    progress: Mark,
    /// The last tick that has failed here, and the pauses after its failures.
    failures: (u64, Backoff),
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
        if self.skips_before.is_none() && !self.join(stored).await? {
            return Ok(job.now() + millis(TIME_TO_BEAT));
        }
        self.catch_up_with(stored).await?;
        let tick = job.timetable.next_after(self.progress);
        if tick > job.now() {
            return Ok(tick);
        }
        job.raise_mark(Mark::started(tick)).await?;
        if let Some(retry) = self.run_tick(tick, guard).await? {
            return Ok(retry);
        }
        self.entry.set_last_tick(tick);
        self.progress = Mark::finished(tick);
        self.skip_absence();
        // The lock is kept until the mark is stored, or the next replica would run the tick again.
        let mut backoff = Backoff::default();
        while job.raise_mark(self.progress).await.is_err() {
            sleep(backoff.next(MAX_ASK_PAUSE)).await;
        }
        Ok(job.timetable.next_after(self.progress))
    }

    /// Finds out whether any replica has been up lately. Returns false if it must look again.
    async fn join(&mut self, stored: Mark) -> Result<bool, Error> {
        let job = self.job;
        let last_beat = job.engine.store.read_mark(job.heartbeat_name()).await?;
        let was_absent = job.now().saturating_sub(last_beat) > millis(LONGEST_ABSENCE + HEARTBEAT);
        let has_backlog =
            stored != Mark::default() && job.timetable.next_after(stored) < self.last_before_start;
        if was_absent && has_backlog && !std::mem::replace(&mut self.has_looked_before, true) {
            return Ok(false);
        }
        self.skips_before = Some(if was_absent {
            self.last_before_start
        } else {
            0
        });
        self.has_joined.notify_one();
        Ok(true)
    }

    /// Brings its own mark and the stored one to the same value.
    async fn catch_up_with(&mut self, stored: Mark) -> Result<(), Error> {
        let job = self.job;
        self.progress = self.progress.max(stored);
        if self.progress == Mark::default() {
            // A new job starts with its next tick.
            self.progress = Mark::finished(self.last_before_start);
        }
        self.skip_absence();
        if self.progress > stored {
            job.raise_mark(self.progress).await?;
        }
        let next = job.timetable.next_after(self.progress);
        if next > job.now() + job.timetable.period + millis(LONGEST_ABSENCE) {
            tracing::error!(name = ?job.name, next, "a replica whose clock is far ahead has run this job's next ticks");
        }
        Ok(())
    }

    /// A tick whose runner died is finished first.
    fn skip_absence(&mut self) {
        let (timetable, end) = (self.job.timetable, self.skips_before.unwrap_or(0));
        let next = timetable.next_after(self.progress);
        if next < end && !self.progress.is_unfinished() {
            let skipped = (end - next) / timetable.period;
            tracing::warn!(name = ?self.job.name, skipped, "skipping ticks that passed while no replica was up");
            self.progress = Mark::finished(end - timetable.period);
        }
    }

    /// Returns when to try again, unless the tick is done or given up. Other replicas may try meanwhile.
    async fn run_tick(&mut self, time: u64, guard: &Guard) -> Result<Option<u64>, Error> {
        let (job, period) = (self.job, self.job.timetable.period);
        let tick = Tick {
            scheduled: SystemTime::UNIX_EPOCH + Duration::from_millis(time),
            fence: guard.fence(),
        };
        if self.failures.0 != time {
            self.failures = (time, Backoff::default());
        }
        while let Some(error) = job::attempt(self.work.clone(), tick.clone()).await {
            self.entry.note_failure(&error);
            // The shutdown may be why it failed, so the tick is left to another replica.
            job.engine.check_open()?;
            let pause = self.failures.1.next(Duration::from_millis(period) / 4);
            let retry = job.now() + millis(pause);
            let is_overdue = retry >= time + period;
            if is_overdue && self.failures.1.failures() >= MIN_ATTEMPTS {
                tracing::error!(name = ?job.name, tick = time, error, "a tick failed, and is given up");
                break;
            }
            tracing::warn!(name = ?job.name, tick = time, error, "a tick failed, and will be tried again");
            if !is_overdue {
                return Ok(Some(retry));
            }
            // The lock is kept, or every replica would make its attempts while the next tick waits.
            sleep(pause).await;
        }
        Ok(None)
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
