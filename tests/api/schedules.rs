//! Periodic jobs and leaders.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use axum_lock::{Error, Locks, Tick};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::support::{Gate, secs};

const HOUR: Duration = secs(3600);

/// The hour of each tick that has started.
#[derive(Clone, Default)]
struct Hours(Arc<Mutex<Vec<u64>>>);

impl Hours {
    fn note(&self, tick: &Tick) -> usize {
        let since_epoch = tick
            .scheduled()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap();
        assert_eq!(since_epoch.as_millis() % HOUR.as_millis(), 60_000);
        self.0.lock().unwrap().push(since_epoch.as_secs() / 3600);
        self.seen().len()
    }

    /// Counted from the first.
    fn seen(&self) -> Vec<u64> {
        let hours = self.0.lock().unwrap();
        hours.iter().map(|hour| hour - hours[0]).collect()
    }

    async fn until(&self, count: usize) {
        let end = Instant::now() + 24 * HOUR;
        while self.seen().len() < count {
            assert!(
                Instant::now() < end,
                "the ticks have stopped at {:?}",
                self.seen()
            );
            sleep(secs(1)).await;
        }
    }

    fn job(&self, locks: &Locks, work: Duration) -> JoinHandle<Result<(), Error>> {
        let hours = self.clone();
        tokio::spawn(
            locks
                .every("job", HOUR)
                .offset(secs(60))
                .run(async move |tick| {
                    hours.note(&tick);
                    sleep(work).await;
                }),
        )
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_replica_finishes_a_dead_ones_tick_and_then_runs_only_the_last_that_was_missed() {
    let (locks, hours) = (Locks::in_memory(), Hours::default());
    let dying = hours.job(&locks, secs(10));
    hours.until(2).await;
    dying.abort();
    sleep(5 * HOUR).await;
    let _later = hours.job(&locks, secs(10));
    hours.until(5).await;
    assert_eq!(hours.seen(), [0, 1, 1, 6, 7]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_costs_no_tick() {
    let ((locks, faults), hours) = (Locks::builder().in_memory_with_faults(), Hours::default());
    let _old = hours.job(&locks, secs(0));
    hours.until(1).await;
    faults.set_down(true);
    sleep(4 * HOUR).await;
    faults.set_down(false);
    hours.until(6).await;
    assert_eq!(hours.seen(), [0, 1, 2, 3, 4, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_tick_that_fails_is_tried_again_until_the_next_is_due() {
    let (locks, hours) = (Locks::in_memory(), Hours::default());
    let job = locks.every("job", HOUR).offset(secs(60)).run(async |tick| {
        assert_ne!(hours.note(&tick), 1, "the first attempt panics");
        if hours.seen().last() == Some(&1) {
            Err("this tick always fails")
        } else {
            Ok(())
        }
    });
    tokio::select! {
        ended = job => panic!("{ended:?}"),
        () = sleep(4 * HOUR) => {}
    }
    let attempts = |hour| {
        hours
            .seen()
            .into_iter()
            .filter(|seen| *seen == hour)
            .count()
    };
    assert!(attempts(0) == 2 && (10..30).contains(&attempts(1)) && attempts(2) == 1);
}

#[tokio::test(start_paused = true)]
async fn shutdown_lets_a_tick_finish_and_ends_the_jobs() {
    let (locks, hours) = (Locks::in_memory(), Hours::default());
    let jobs = [hours.job(&locks, secs(5)), hours.job(&locks, secs(5))];
    hours.until(1).await;
    let start = Instant::now();
    locks.shutdown().await;
    assert!((secs(4)..secs(6)).contains(&start.elapsed()));
    for job in jobs {
        job.await.unwrap().unwrap();
    }
    assert!(
        Locks::in_memory()
            .every("job", secs(0))
            .run(async |_| ())
            .await
            .is_err()
    );
    assert!(matches!(
        Locks::in_memory()
            .leader("")
            .run(async |_| loop {
                sleep(HOUR).await
            })
            .await,
        Err(Error::EmptyName)
    ));
}

#[tokio::test(start_paused = true)]
async fn a_leader_steps_down_once_its_work_has_ended() {
    for (grace, lasts) in [(0, 0), (2, 2), (8, 3)] {
        let (locks, gate) = (Locks::in_memory(), Gate::opened());
        let (inner, started) = (locks.clone(), gate.clone());
        // The work borrows from a task that must be `Send`.
        let job = tokio::spawn(async move {
            let leader = inner.leader("job").grace(secs(grace));
            leader
                .run(async |_| {
                    started.pass().await;
                    inner.shutting_down().await;
                    inner.lock("job").run(|_| sleep(secs(3))).await
                })
                .await
        });
        gate.until_runs((1, 1)).await;
        let start = Instant::now();
        locks.shutdown().await;
        assert_eq!(
            (
                start.elapsed().as_secs(),
                locks.is_locked("job").await.unwrap()
            ),
            (lasts, false)
        );
        job.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_whose_work_keeps_failing_stands_again_about_once_a_second() {
    let (locks, gate) = (Locks::in_memory(), Gate::opened());
    let leader = locks.leader("job").run(async |_| {
        gate.pass().await;
        Err("it fails")
    });
    assert!(tokio::time::timeout(secs(60), leader).await.is_err());
    assert!((60..130).contains(&gate.runs().0));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_outlives_the_replicas_under_which_it_grew() {
    let (locks, hours) = (Locks::in_memory(), Hours::default());
    let slow = hours.job(&locks, 10 * HOUR);
    hours.until(1).await;
    sleep(4 * HOUR).await;
    slow.abort();
    sleep(secs(60)).await;
    let _restarted = hours.job(&locks, secs(0));
    hours.until(7).await;
    assert_eq!(hours.seen(), [0, 0, 1, 2, 3, 4, 5]);
}
