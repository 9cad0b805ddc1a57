use std::convert::Infallible;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum_lock::{Error, Locks, OnceError};
use futures_util::future::join_all;
use integration::{eventually, ms};
use tokio::time::sleep;

use super::Pair;
use crate::support::LEASE;

super::cases![
    once_gives_every_caller_the_one_result_after_a_failure,
    a_result_that_is_too_large_is_an_error_and_not_a_second_run,
    each_tick_runs_once_and_in_order_even_if_some_are_slow,
    a_leader_that_loses_its_lock_is_stopped_and_stands_again,
    a_renewed_lease_of_its_own_is_short_and_lasts,
];

async fn once_gives_every_caller_the_one_result_after_a_failure(Pair { a, b }: Pair) {
    let runs = AtomicUsize::new(0);
    let call = |index: usize| {
        [&a, &b][index % 2].once("key").run(async || {
            let run = runs.fetch_add(1, SeqCst);
            sleep(ms(100)).await;
            if run == 0 {
                Err("the first run fails")
            } else {
                Ok(run)
            }
        })
    };
    let results: Vec<_> = join_all((0..40).map(call))
        .await
        .into_iter()
        .flatten()
        .collect();
    assert_eq!(
        (results, call(0).await.unwrap(), runs.load(SeqCst)),
        (vec![1; 39], 1, 2)
    );
    // A quorum's slowest member may get the record after it was forgotten.
    eventually("it runs again", async || {
        b.once("key").forget().await.unwrap() && call(0).await.unwrap() == 2
    })
    .await;
}

async fn a_result_that_is_too_large_is_an_error_and_not_a_second_run(Pair { a, b }: Pair) {
    for (length, fits) in [(500_000, true), (2_000_000, false)] {
        let runs = AtomicUsize::new(0);
        for locks in [&a, &b] {
            let result = locks.once(("key", length)).run(async || {
                runs.fetch_add(1, SeqCst);
                Ok::<_, Infallible>("x".repeat(length))
            });
            match result.await {
                Ok(text) => assert!(fits && text.len() == length),
                Err(error) => {
                    assert!(!fits && matches!(error, OnceError::Lock(Error::NoResult(_))))
                }
            }
        }
        assert_eq!(runs.load(SeqCst), 1);
    }
}

async fn each_tick_runs_once_and_in_order_even_if_some_are_slow(Pair { a, b }: Pair) {
    let (ticks, inside, period) = (Mutex::new(Vec::new()), AtomicUsize::new(0), ms(40));
    let job = |locks: &Locks| {
        locks.every("job", period).run(async |tick| {
            let overlaps = inside.fetch_add(1, SeqCst) > 0;
            sleep(if ticks.lock().unwrap().len() == 3 {
                5 * period
            } else {
                Duration::ZERO
            })
            .await;
            ticks.lock().unwrap().push((tick.scheduled(), overlaps));
            inside.fetch_sub(1, SeqCst);
        })
    };
    tokio::select! {
        ended = join_all([&a, &b, &b].map(job)) => panic!("{ended:?}"),
        () = eventually("twenty have run", async || ticks.lock().unwrap().len() >= 20) => {}
    }
    let ticks = ticks.into_inner().unwrap();
    assert!(
        ticks
            .windows(2)
            .all(|pair| pair[1] == (pair[0].0 + period, false)),
        "{ticks:?}"
    );
}

async fn a_leader_that_loses_its_lock_is_stopped_and_stands_again(Pair { a, b }: Pair) {
    let (terms, alive) = (Mutex::new(Vec::new()), std::sync::Arc::new(()));
    let leader = a.leader("job").run(async |guard| {
        let _alive = alive.clone();
        terms
            .lock()
            .unwrap()
            .push((guard.fence(), std::sync::Arc::strong_count(&alive)));
        std::future::pending::<()>().await;
    });
    let depose = async {
        for count in 1..=2 {
            eventually("it leads", async || terms.lock().unwrap().len() == count).await;
            b.force_release("job").await.unwrap();
        }
    };
    tokio::select! {
        ended = leader => panic!("{ended:?}"),
        () = depose => {}
    }
    let terms = terms.into_inner().unwrap();
    assert!(terms[0].0 < terms[1].0 && terms[1].1 == 2, "{terms:?}");
}

async fn a_renewed_lease_of_its_own_is_short_and_lasts(Pair { a, b }: Pair) {
    let lease = LEASE - ms(300);
    let guard = a.lock("x").renewed_lease(lease).await.unwrap();
    for _ in 0..5 {
        assert!(b.inspect("x").await.unwrap().unwrap().ttl <= lease);
        sleep(lease / 2).await;
    }
    assert!(!guard.is_lost());
}
