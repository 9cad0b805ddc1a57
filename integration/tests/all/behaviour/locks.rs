use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use axum_lock::{Error, Kind, Owner, Release};
use futures_util::future::join_all;
use integration::history::assert_serial;
use integration::{eventually, ms, within};
use tokio::task::yield_now;

use super::Pair;
use crate::support::{LEASE, Log, SOON, assert_busy, queue};

super::cases![
    a_sets_token_is_good_for_each_of_its_rows,
    holders_never_overlap_and_tokens_rise,
    a_counter_loses_updates_only_without_the_lock,
    an_owner_re_enters_and_keeps_its_token,
    two_branches_of_one_owner_share_a_lock,
    a_wait_is_none_limited_or_endless,
    waiters_in_a_process_go_in_order,
    cancelling_at_any_point_leaves_nothing,
    a_hold_survives_five_leases,
    a_fixed_lease_ends_and_its_holder_is_told_first,
    crossed_sets_do_not_deadlock,
    a_failed_set_leaves_nothing_held,
    a_forced_release_tells_the_holder_and_spares_the_successor,
    held_locks_can_be_inspected_and_listed,
    braces_in_names_work,
    a_busy_process_lets_another_in,
    shutdown_refuses_newcomers_and_waits_for_holders,
];

async fn holders_never_overlap_and_tokens_rise(Pair { a, b }: Pair) {
    let log = Log::default();
    let task = |index: usize| {
        let (locks, log) = ([&a, &b][index % 2].clone(), log.clone());
        tokio::spawn(async move {
            for _ in 0..40 {
                log.hold(&locks.lock("x").await.unwrap(), false, yield_now())
                    .await;
            }
        })
    };
    join_all((0..16).map(task)).await;
    assert_eq!(log.len(), 16 * 40);
    assert_serial(&log.holds());
}

async fn a_counter_loses_updates_only_without_the_lock(Pair { a, b }: Pair) {
    for locked in [false, true] {
        let counter = Arc::new(AtomicU64::new(0));
        let add = async |index: usize| {
            let _guard = if locked {
                Some([&a, &b][index % 2].lock("x").await.unwrap())
            } else {
                None
            };
            let seen = counter.load(SeqCst);
            yield_now().await;
            counter.store(seen + 1, SeqCst);
        };
        join_all((0..20).map(add)).await;
        assert_eq!(counter.load(SeqCst) == 20, locked);
    }
}

async fn an_owner_re_enters_and_keeps_its_token(Pair { a, b }: Pair) {
    let owner = Owner::new(&a);
    let outer = owner.lock("x").await.unwrap();
    let waiter = queue(&a, a.lock("x")).await;
    let inner = owner.lock("x").no_wait().await.unwrap();
    assert_eq!((inner.hold_count(), inner.fence()), (2, outer.fence()));
    assert_eq!(outer.release().await, Release::Released);
    assert_eq!(inner.hold_count(), 1);
    assert_busy(b.lock("x").no_wait().await);
    let fence = inner.fence();
    drop(inner);
    assert!(waiter.await.unwrap().unwrap().fence() > fence);
}

async fn two_branches_of_one_owner_share_a_lock(Pair { a, b }: Pair) {
    let (holder, owner) = (b.lock("x").await.unwrap(), Owner::new(&a));
    let (first, second) = (
        queue(&a, owner.lock("x")).await,
        queue(&a, owner.lock("x")).await,
    );
    drop(holder);
    let (first, second) = (
        first.await.unwrap().unwrap(),
        second.await.unwrap().unwrap(),
    );
    assert_eq!((first.fence(), first.hold_count()), (second.fence(), 2));
}

async fn a_wait_is_none_limited_or_endless(Pair { a, b }: Pair) {
    let holder = a.lock("x").await.unwrap();
    for locks in [&a, &b] {
        assert_busy(locks.lock("x").no_wait().await);
        let start = std::time::Instant::now();
        assert_busy(locks.lock("x").wait(ms(1500)).await);
        assert!(start.elapsed() >= ms(1500));
    }
    let endless = queue(&b, b.lock("x")).await;
    drop(holder);
    drop(within(SOON, "the waiter", endless).await.unwrap().unwrap());
}

async fn waiters_in_a_process_go_in_order(Pair { a, .. }: Pair) {
    let holder = a.lock("x").await.unwrap();
    let mut waiters = Vec::new();
    for _ in 0..300 {
        waiters.push(queue(&a, a.lock("x")).await);
    }
    let mut last = holder.fence();
    drop(holder);
    for waiter in waiters {
        let fence = waiter.await.unwrap().unwrap().fence();
        assert!(fence > std::mem::replace(&mut last, fence));
    }
}

async fn cancelling_at_any_point_leaves_nothing(Pair { a, b }: Pair) {
    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..120 {
        let mut holder = if rng.bool() {
            Some([&a, &b][round % 2].lock("x").await.unwrap())
        } else {
            None
        };
        let mut acquire = a
            .lock_all(["x", "y"].into_iter().take(rng.usize(1..=2)))
            .into_future();
        for _ in 0..rng.usize(1..6) {
            if futures_util::poll!(&mut acquire).is_ready() {
                break;
            }
            holder.take_if(|_| rng.bool());
            if rng.bool() {
                yield_now().await
            } else {
                tokio::time::sleep(ms(1)).await
            }
        }
    }
    drop(
        within(SOON, "the last acquire", b.lock_all(["x", "y"]))
            .await
            .unwrap(),
    );
}

async fn a_hold_survives_five_leases(Pair { a, b }: Pair) {
    let holder = a.lock("x").await.unwrap();
    assert_busy(b.lock("x").wait(5 * LEASE).await);
    assert_eq!(holder.release().await, Release::Released);
}

async fn a_fixed_lease_ends_and_its_holder_is_told_first(Pair { a, b }: Pair) {
    let holder = a.lock("x").fixed_lease(ms(1000)).await.unwrap();
    let successor = within(SOON, "the successor", b.lock("x")).await.unwrap();
    assert!(holder.is_lost() && successor.fence() > holder.fence());
    holder.lost().await;
    assert_eq!(holder.release().await, Release::Lost);
    assert_busy(a.lock("x").no_wait().await);
    assert_eq!(successor.release().await, Release::Released);
}

async fn crossed_sets_do_not_deadlock(Pair { a, b }: Pair) {
    let log = Log::default();
    let transfer = async |index: usize| {
        let names = [["p", "q"], ["q", "p"], ["p", "p"]][index % 3];
        for _ in 0..10 {
            let guard = [&a, &b][index % 2].lock_all(names).await.unwrap();
            assert_eq!(guard.fence_of(names[0]), Some(guard.fence()));
            log.hold(&guard.owner().lock("p").await.unwrap(), false, yield_now())
                .await;
        }
    };
    join_all((0..12).map(transfer)).await;
    assert_eq!(log.len(), 120);
    assert_serial(&log.holds());
}

async fn a_failed_set_leaves_nothing_held(Pair { a, b }: Pair) {
    let _holder = b.lock("q").await.unwrap();
    for wait in [ms(0), ms(2000)] {
        assert_busy(a.lock_all(["p", "q", "r"]).wait(wait).await);
        eventually("the others are free", async || {
            !b.is_locked("p").await.unwrap() && !b.is_locked("r").await.unwrap()
        })
        .await;
    }
}

async fn a_forced_release_tells_the_holder_and_spares_the_successor(Pair { a, b }: Pair) {
    let owner = Owner::new(&a);
    let stale = owner.lock("x").await.unwrap();
    assert!(b.force_release("x").await.unwrap());
    let successor = b.lock("x").await.unwrap();
    within(SOON, "the loss", stale.lost()).await;
    assert_busy(owner.lock("x").no_wait().await);
    assert_eq!(successor.release().await, Release::Released);

    // The same owner takes the name again while its stale guard is still around.
    let fresh = owner.lock("x").await.unwrap();
    assert_eq!(stale.release().await, Release::Lost);
    assert_busy(b.lock("x").wait(2 * LEASE).await);
    assert_eq!(fresh.release().await, Release::Released);
    assert!(!b.force_release("y").await.unwrap());
}

async fn held_locks_can_be_inspected_and_listed(Pair { a, b }: Pair) {
    assert!(b.inspect(("n", 0)).await.unwrap().is_none());
    // So many short leases can run out on a busy machine, and this is not about renewal.
    let lease = 40 * LEASE;
    let take = async |index| a.lock(("n", index)).fixed_lease(lease).await.unwrap();
    let _guards = join_all((0..700).map(take)).await;
    let lock = b.inspect(("n", "000")).await.unwrap().unwrap();
    assert!(
        lock.kind == Kind::Plain && !lock.ttl.is_zero() && lock.ttl <= lease,
        "{lock:?}"
    );
    assert!(lock.holders.len() == 1 && lock.holders[0].starts_with(&a.status().client.to_string()));

    let (mut names, mut cursor) = (std::collections::BTreeSet::new(), None);
    loop {
        let page = b.list(cursor.as_deref()).await.unwrap();
        assert!(page.locks.len() < 700);
        names.extend(page.locks.into_iter().map(|lock| lock.name));
        cursor = page.next;
        if cursor.is_none() {
            break;
        }
    }
    assert_eq!(names, (0..700).map(|index| ("n", index).into()).collect());
}

async fn braces_in_names_work(Pair { a, b }: Pair) {
    let kinds = [Kind::Plain, Kind::Fair, Kind::Read, Kind::Write];
    for name in ["a{b", "a{}b", "a}b", "{a}", "a:{7}:b", "é \n"] {
        for kind in kinds.into_iter().filter(|kind| a.supports(*kind)) {
            let holder = a.lock(name).kind(kind).await.unwrap();
            assert_busy(b.lock(name).no_wait().await);
            let waiter = queue(
                &b,
                b.lock(name).kind(if kind == Kind::Read {
                    Kind::Write
                } else {
                    kind
                }),
            )
            .await;
            assert_eq!(holder.release().await, Release::Released);
            assert_eq!(
                waiter.await.unwrap().unwrap().release().await,
                Release::Released
            );
        }
    }
}

async fn a_busy_process_lets_another_in(Pair { a, b }: Pair) {
    for tasks in [1, 8] {
        let log = Log::default();
        let hog = |_| {
            let (a, log) = (a.clone(), log.clone());
            tokio::spawn(async move {
                loop {
                    log.hold(
                        &a.lock("x").await.unwrap(),
                        false,
                        tokio::time::sleep(ms(2)),
                    )
                    .await;
                }
            })
        };
        let hogs: Vec<_> = (0..tasks).map(hog).collect();
        eventually("the hogs are going", async || log.len() > 5).await;
        for _ in 0..3 {
            drop(b.lock("x").wait(SOON).await.unwrap());
        }
        hogs.iter().for_each(|hog| hog.abort());
    }
}

async fn shutdown_refuses_newcomers_and_waits_for_holders(Pair { a, b }: Pair) {
    let holder = a.lock("x").await.unwrap();
    let waiter = queue(&a, a.lock("x")).await;
    let mut shutdown = std::pin::pin!(a.shutdown());
    assert!(futures_util::poll!(&mut shutdown).is_pending());
    assert!(matches!(a.lock("y").await, Err(Error::ShuttingDown)) && a.status().ready.is_err());
    drop(holder.owner().lock("y").await.unwrap());
    drop(holder);
    shutdown.await;
    assert!(matches!(waiter.await.unwrap(), Err(Error::ShuttingDown)));
    assert!(!b.is_locked("x").await.unwrap());
}

async fn a_sets_token_is_good_for_each_of_its_rows(Pair { a, b }: Pair) {
    let rows = std::sync::Mutex::new([0; 4]);
    let client = async |seed: u64| {
        let (locks, mut rng) = ([&a, &b][seed as usize % 2], fastrand::Rng::with_seed(seed));
        for _ in 0..25 {
            let both = [rng.usize(..4), rng.usize(..4)];
            let guard = locks.lock_all(both.map(|row| ("row", row))).await.unwrap();
            tokio::task::yield_now().await;
            let mut rows = rows.lock().unwrap();
            assert!(both.iter().all(|row| rows[*row] < guard.fence()));
            both.iter().for_each(|row| rows[*row] = guard.fence());
        }
    };
    futures_util::future::join_all((0..12).map(client)).await;
}
