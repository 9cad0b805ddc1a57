//! `Locks` outside a request.

use std::time::Duration;

use axum_lock::{Error, Locks, Owner};
use tokio::runtime::Builder;
use tokio::time::{Instant, timeout};

use crate::support::secs;

#[tokio::test(start_paused = true)]
async fn a_job_waits_and_holds_without_limit_unless_it_already_holds() {
    let locks = Locks::in_memory();
    let held = locks.lock("a").await.unwrap();
    let waiter = tokio::spawn(timeout(secs(3600), locks.lock("a")));
    assert!(waiter.await.unwrap().is_err() && !held.is_lost());

    let (owner, start) = (Owner::new(&locks), Instant::now());
    let _first = owner.lock("b").await.unwrap();
    assert!(matches!(owner.lock("a").await, Err(Error::Busy)));
    assert_eq!(start.elapsed().as_secs(), 10);
}

#[tokio::test(start_paused = true)]
async fn an_endless_set_does_not_sit_on_its_first_name() {
    let locks = Locks::in_memory();
    let last = locks.lock("b").await.unwrap();
    let mut set = locks.lock_all(["a", "b"]).into_future();
    assert!(futures_util::poll!(&mut set).is_pending());
    let set = tokio::spawn(set);
    drop(locks.lock("a").wait(secs(11)).await.unwrap());
    drop(last);
    assert!(set.await.unwrap().is_ok());
}

#[tokio::test]
async fn bad_orders_are_refused_at_once() {
    let locks = Locks::in_memory();
    assert!(matches!(locks.lock("").await, Err(Error::EmptyName)));
    assert!(matches!(
        locks.lock(("cart", "")).await,
        Err(Error::EmptyName)
    ));
    assert!(matches!(
        locks.lock_all([""; 0]).await,
        Err(Error::EmptyName)
    ));
    assert!(matches!(
        locks.lock("%%fence").await,
        Err(Error::ReservedName)
    ));
    assert!(matches!(
        locks.lock("x".repeat(513)).await,
        Err(Error::NameTooLong(512))
    ));
    assert!(matches!(
        locks.lock_all((0_u64..).map(|index| ("n", index))).await,
        Err(Error::TooManyNames(64))
    ));
    assert!(matches!(
        locks.lock("x").fixed_lease(Duration::ZERO).await,
        Err(Error::Unsupported(_))
    ));
    assert!(
        locks
            .lock("x".repeat(512))
            .wait(Duration::MAX)
            .fixed_lease(Duration::MAX)
            .await
            .is_ok()
    );
}

#[tokio::test(start_paused = true)]
async fn shutdown_takes_a_jobs_lock_after_the_default_wait() {
    let (locks, start) = (Locks::in_memory(), Instant::now());
    let guard = locks.lock("job").await.unwrap();
    locks.shutdown().await;
    assert_eq!(
        (
            guard.is_lost(),
            start.elapsed().as_secs(),
            locks.status().names
        ),
        (true, 10, 0)
    );
}

#[test]
fn locks_outlive_a_runtime() {
    let locks = Locks::in_memory();
    for _ in 0..2 {
        let runtime = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let guard = runtime.block_on(async {
            let guard = locks.lock("x").no_wait().await.unwrap();
            assert!(timeout(secs(100), guard.lost()).await.is_err());
            guard
        });
        drop(runtime);
        drop(guard);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_stops_being_endless_when_another_branch_holds() {
    let locks = Locks::in_memory();
    let (owner, _held) = (Owner::new(&locks), locks.lock("a").await.unwrap());
    let (first, second) =
        tokio::join!(owner.lock("a").into_future(), owner.lock("b").into_future());
    assert!(matches!(first, Err(Error::Busy)) && second.is_ok());
}

#[test]
fn the_watchdog_stays_on_the_runtime_that_made_the_locks() {
    let runtime = || Builder::new_current_thread().enable_time().build().unwrap();
    let (main, idle) = (runtime(), runtime());
    let locks = main.block_on(async { Locks::in_memory() });
    drop(idle.block_on(locks.lock("x").into_future()).unwrap());
    main.block_on(async {
        let guard = locks
            .lock("x")
            .fixed_lease(Duration::from_millis(100))
            .await
            .unwrap();
        assert!(timeout(secs(30), locks.lock("x")).await.is_ok() && guard.is_lost());
    });
}
