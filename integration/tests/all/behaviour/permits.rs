use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum_lock::{Error, Guard, Locks};
use futures_util::future::join_all;
use integration::history::most_at_once;
use integration::{eventually, ms};
use tokio::time::sleep;

use super::Pair;
use crate::support::{LEASE, Log, queue};

super::cases![
    the_limit_is_reached_and_never_passed,
    permits_are_renewed_and_are_not_the_lock,
    lowering_the_limit_evicts_nobody_and_raising_it_lets_in_more,
    a_waiter_that_gives_up_holds_nobody_back,
];

async fn try_take(locks: &Locks, limit: u32) -> Option<Guard> {
    match locks.lock("x").permits(limit).no_wait().await {
        Err(Error::NoPermit) => None,
        result => Some(result.unwrap()),
    }
}

async fn the_limit_is_reached_and_never_passed(Pair { a, b }: Pair) {
    // The last limit is no limit, which shows that the test can fail.
    for (limit, expected) in [(1, 1..2), (3, 3..4), (100, 4..13)] {
        let (log, entered) = (Log::default(), AtomicUsize::new(0));
        // The first holders stay until there are enough of them, so that no overlap is left to chance.
        let work = async || {
            entered.fetch_add(1, SeqCst);
            eventually("the others have entered", async || {
                entered.load(SeqCst) >= expected.start
            })
            .await;
            sleep(ms(30)).await;
        };
        let client = async |index: usize| {
            for _ in 0..3 {
                let permit = [&a, &b][index % 2].lock("x").permits(limit).await.unwrap();
                log.hold(&permit, false, work()).await;
            }
        };
        join_all((0..12).map(client)).await;
        assert!(expected.contains(&most_at_once(&log.holds())), "{limit}");
    }
}

async fn permits_are_renewed_and_are_not_the_lock(Pair { a, b }: Pair) {
    let held = [
        try_take(&a, 2).await.unwrap(),
        try_take(&b, 2).await.unwrap(),
    ];
    let _lock = b.lock("x").no_wait().await.unwrap();
    sleep(2 * LEASE).await;
    assert!(try_take(&b, 2).await.is_none() && !held.iter().any(Guard::is_lost));
    assert!(held[0].fence_of("x") < held[1].fence_of("x"));
}

async fn lowering_the_limit_evicts_nobody_and_raising_it_lets_in_more(Pair { a, b }: Pair) {
    let [first, second] = [
        try_take(&a, 2).await.unwrap(),
        try_take(&a, 2).await.unwrap(),
    ];
    assert!(try_take(&b, 1).await.is_none() && try_take(&b, 0).await.is_none());
    try_take(&b, 3).await.unwrap().release().await;
    first.release().await;
    assert!(try_take(&b, 1).await.is_none() && !second.is_lost());
    second.release().await;
    assert!(try_take(&b, 1).await.is_some());
}

async fn a_waiter_that_gives_up_holds_nobody_back(Pair { a, b }: Pair) {
    let _held = try_take(&a, 2).await.unwrap();
    let strict = queue(&b, b.lock("x").permits(1)).await;
    assert!(try_take(&b, 2).await.is_none());
    strict.abort();
    assert!(strict.await.is_err() && try_take(&b, 2).await.is_some());
}
