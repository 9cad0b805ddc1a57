use std::convert::Infallible;
use std::future::pending;

use axum_lock::{Activity, Locks};
use integration::{eventually, ms, within};

use super::Pair;
use crate::support::{SOON, queue};

super::cases![
    any_process_says_who_holds_and_who_waits,
    a_forced_release_stops_its_holder_at_once
];

/// Kvrocks delivers no messages, so there each process knows only its own holders.
fn is_kvrocks() -> bool {
    std::env::var("REDIS_SERVER").is_ok_and(|program| program.ends_with("kvrocks"))
}

async fn until_seen(locks: &Locks, is_right: impl Fn(&[Activity]) -> bool) {
    eventually("the other process has answered", async || {
        is_right(&locks.who("x").await.unwrap())
    })
    .await;
}

async fn any_process_says_who_holds_and_who_waits(Pair { a, b }: Pair) {
    let (holder, line) = (a.lock("x").await.unwrap(), line!());
    if is_kvrocks() {
        assert!(a.who("x").await.unwrap()[0].held_by[0].pid.is_some());
        return assert!(
            b.who("x").await.unwrap()[0].held_by[0]
                .label
                .starts_with("no answer")
        );
    }
    let waiters = [queue(&a, a.lock("x")).await, queue(&b, b.lock("x")).await];
    until_seen(&b, |seen| {
        seen[0].waiting == 2
            && seen[0]
                .held_by
                .first()
                .is_some_and(|party| party.pid.is_some())
    })
    .await;
    let seen = a.who("x").await.unwrap();
    let party = &seen[0].held_by[0];
    assert_eq!(
        (&party.label, party.pid),
        (&format!("{}:{line}", file!()), Some(std::process::id()))
    );
    assert!(
        party.held_ms.is_some() && seen[0].waiters[0].waited_ms.is_some() && party.host.is_some()
    );
    waiters.iter().for_each(|waiter| waiter.abort());
    drop(holder);

    let running = a.once("x").run(pending::<Result<(), Infallible>>);
    let _permit = a.lock("x").permits(3).await;
    let kinds = if a.supports(axum_lock::Kind::Permits(3)) {
        &["permits", "once"][..]
    } else {
        &["once"]
    };
    let is_right = |seen: &[Activity]| {
        let has_answered = |activity: &Activity| {
            activity.holders.len() == 1 && activity.held_by.iter().any(|party| party.pid.is_some())
        };
        seen.iter().map(|activity| &activity.kind).eq(kinds) && seen.iter().all(has_answered)
    };
    tokio::select! {
        _ = running => unreachable!(),
        () = until_seen(&b, is_right) => {}
    }
}

async fn a_forced_release_stops_its_holder_at_once(Pair { a, b }: Pair) {
    if is_kvrocks() {
        let guard = a.lock("x").await.unwrap();
        assert!(b.force_release("x").await.unwrap());
        return within(SOON, "its next renewal", guard.lost()).await;
    }
    // Its next renewal is 100 s away.
    let guard = a.lock("x").renewed_lease(ms(300_000)).await.unwrap();
    until_seen(&b, |seen| {
        seen[0].held_by.iter().any(|party| party.pid.is_some())
    })
    .await;
    assert!(b.force_release("x").await.unwrap());
    within(SOON, "the notice", guard.lost()).await;
}
