//! Wake-ups, round trips, and what is left behind.

use std::time::Duration;

use axum_lock::{Kind, Locks};
use futures_util::future::join_all;
use integration::server::Server;
use integration::{eventually, ms};

use crate::support::*;

#[tokio::test]
async fn a_release_wakes_another_process_by_message() {
    let server = Server::start("").await;
    let (a, b) = (connect(server.url()).await, connect(server.url()).await);
    for kind in [Kind::Plain, Kind::Fair, Kind::Read, Kind::Write] {
        assert_woken_by_message(async || {
            let holder = a.lock("x").kind(kind).await.unwrap();
            let waiter = queue(&b, b.lock("x")).await;
            until_asleep(&server, "lock:x").await;
            let woken =
                timed(async { (drop(holder), waiter.await.unwrap().unwrap().release().await) })
                    .await;
            eventually("the waiter has unsubscribed", async || {
                server.listeners("lock:x") == 0
            })
            .await;
            woken
        })
        .await;
    }
}

#[tokio::test]
async fn a_release_before_the_subscription_is_not_missed() {
    let (server, proxy) = proxied().await;
    let (a, b) = (connect(server.url()).await, connect(proxy.url()).await);
    proxy.delay(ms(30));
    assert_woken_by_message(async || {
        let holder = a.lock("x").await.unwrap();
        let calls = script_calls(&server);
        let waiter = queue(&b, b.lock("x")).await;
        while script_calls(&server) == calls {
            tokio::task::yield_now().await;
        }
        drop(holder);
        timed(async { drop(waiter.await.unwrap().unwrap()) }).await
    })
    .await;
}

fn script_calls(server: &Server) -> String {
    server
        .run::<String>("INFO commandstats")
        .lines()
        .filter(|line| line.starts_with("cmdstat_eval"))
        .collect()
}

#[tokio::test]
async fn cancelling_the_waiter_that_was_woken_lets_the_next_in() {
    let server = Server::start("").await;
    let (a, b) = (connect(server.url()).await, connect(server.url()).await);
    for holding in [&a, &b] {
        assert_woken_by_message(async || {
            let holder = holding.lock("x").await.unwrap();
            let mut woken = b.lock("x").into_future();
            assert!(futures_util::poll!(&mut woken).is_pending());
            let next = queue(&b, b.lock("x")).await;
            holder.release().await;
            timed(async { (drop(woken), next.await.unwrap().unwrap().release().await) }).await
        })
        .await;
    }
}

#[tokio::test]
async fn a_killed_subscriber_comes_back_and_its_waiters_try_again() {
    let server = Server::start("").await;
    let (a, b) = (connect(server.url()).await, connect(server.url()).await);
    assert_woken_by_message(async || {
        let _holders = a.lock_all(["x", "y"]).await.unwrap();
        let waiters = [queue(&b, b.lock("x")).await, queue(&b, b.lock("y")).await];
        until_asleep(&server, "lock:y").await;
        server.exec("DEL lock:x lock:y");
        assert!(server.run::<u32>("CLIENT KILL TYPE pubsub") > 0);
        timed(join_all(waiters.map(async |waiter| {
            waiter.await.unwrap().unwrap().release().await
        })))
        .await
    })
    .await;
}

#[tokio::test]
async fn round_trips_are_few() {
    let (_server, proxy) = proxied().await;
    let locks = connect(proxy.url()).await;
    proxy.take_script_count();
    let guard = locks.lock("x").await.unwrap();
    drop(guard.owner().lock("x").await.unwrap());
    assert_eq!(proxy.take_script_count(), 1, "an acquire and a re-entry");
    let _set = locks
        .lock_all((0..64).map(|index| ("n", index)))
        .await
        .unwrap();
    assert_eq!(proxy.take_script_count(), 1, "a set");
    join_all((0..1000).map(async |_| drop(locks.lock("hot").await.unwrap()))).await;
    assert!(proxy.take_script_count() < 200, "hand-over");
}

#[tokio::test(flavor = "multi_thread")]
async fn contended_and_cancelled_names_leave_nothing_behind() {
    let server = Server::start("").await;
    let (a, b) = (connect(server.url()).await, connect(server.url()).await);
    let tasks = || {
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks()
    };
    let round = async |a: &Locks, b: &Locks, round: u32| {
        let names = || (0..1000).map(|index| ("n", round, index));
        let holders = join_all(names().map(|name| a.lock(name).into_future())).await;
        let waiters: Vec<_> = names()
            .map(|name| tokio::spawn(b.lock(name).into_future()))
            .collect();
        eventually("all are waiting", async || b.status().waiting == 1000).await;
        waiters.iter().step_by(2).for_each(|waiter| waiter.abort());
        drop(holders);
        assert_eq!(
            join_all(waiters)
                .await
                .into_iter()
                .flatten()
                .flatten()
                .count(),
            500
        );
    };
    round(&a, &b, 0).await;
    let before = tasks();
    for index in 1..100 {
        round(&a, &b, index).await;
    }
    until_idle(&a).await;
    until_idle(&b).await;
    until_no_keys(&server).await;
    eventually("no channel is left", async || {
        server.lock_channels().is_empty()
    })
    .await;
    eventually("no task is left", async || tasks() <= before + 1).await;
    drop((a, b));
    eventually("the connections are closed", async || {
        tasks() == 0 && server.info("connected_clients") == Some(1)
    })
    .await;
}

#[tokio::test]
async fn a_dead_readers_hold_ends_with_its_own_lease() {
    let (server, proxy) = proxied().await;
    let (dying, living) = (
        connect_short(proxy.url()).await,
        connect(server.url()).await,
    );
    let dead = dying.lock("x").kind(Kind::Read).await.unwrap();
    let alive = living.lock("x").kind(Kind::Read).await.unwrap();
    proxy.cut();
    dead.lost().await;
    assert!(Duration::from_millis(server.run("PTTL lock:x")) > SOON);
    drop(alive);
    drop(
        living
            .lock("x")
            .kind(Kind::Write)
            .wait(SOON / 2)
            .await
            .unwrap(),
    );
}
