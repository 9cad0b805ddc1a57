//! Who goes next, across processes and beside waiters that are not in the line.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum_lock::{Kind, Locks};
use futures_util::future::join_all;
use integration::deployment::{Deployment, Topology};
use integration::java::Java;
use integration::proxy::Proxy;
use integration::replica::{Replica, released_program};
use integration::server::Server;
use integration::{eventually, ms, within};
use tokio::time::sleep;

use crate::support::*;

/// Runs one client for each handle until there have been `grants`, and returns who got each.
///
/// A process joins the line only once it has subscribed. So the count starts when each has had a grant.
async fn take_turns(handles: &[Locks], work: Duration, grants: usize) -> Vec<usize> {
    let order = std::sync::Mutex::new(Vec::new());
    let started = std::sync::Mutex::new(BTreeSet::new());
    let client = async |(index, locks): (usize, &Locks)| {
        while order.lock().unwrap().len() < grants {
            let _guard = locks.lock("hot").wait(ms(60_000)).await.unwrap();
            started.lock().unwrap().insert(index);
            if started.lock().unwrap().len() == handles.len() {
                order.lock().unwrap().push(index);
            }
            sleep(work).await;
        }
    };
    join_all(handles.iter().enumerate().map(client)).await;
    order.into_inner().unwrap()
}

#[tokio::test]
async fn ten_processes_are_served_in_rounds() {
    for topology in [Topology::Single, Topology::Replica, Topology::Cluster] {
        let deployment = Deployment::start(topology).await;
        let handles = join_all((0..10).map(|_| connect(deployment.url()))).await;
        let order = take_turns(&handles, ms(20), 80).await;
        for process in 0..10 {
            let longest_gap = order
                .split(|holder| *holder == process)
                .map(<[_]>::len)
                .max();
            assert!(longest_gap <= Some(13), "{order:?}");
        }
        eventually("no key is left", async || deployment.lock_keys().is_empty()).await;
    }
}

#[tokio::test]
async fn a_far_process_gets_its_share() {
    let server = Server::start("").await;
    let proxy = Proxy::start(server.port);
    let handles = join_all([server.url(), server.url(), proxy.url()].map(connect)).await;
    proxy.delay(ms(3));
    let order = take_turns(&handles, ms(10), 150).await;
    let share = |process| order.iter().filter(|holder| **holder == process).count();
    assert!(share(2) * 5 >= share(0).max(share(1)) * 4, "{order:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn of_callers_that_will_not_wait_for_a_free_set_exactly_one_wins() {
    let server = Server::start("").await;
    let handles = [connect(server.url()).await, connect(server.url()).await];
    for round in 0..300 {
        let ask = |index: usize| {
            let names = ["a", "b", "c"].map(|name| (name, round));
            tokio::spawn(handles[index % 2].lock_all(names).no_wait().into_future())
        };
        let results = join_all((0..10).map(ask)).await;
        assert_eq!(
            results
                .iter()
                .filter(|result| matches!(result, Ok(Ok(_))))
                .count(),
            1
        );
    }
}

/// Keeps `shared` held without a gap, by four tasks on each handle, while `outsider` runs.
async fn under_load(handles: &[Locks], kind: Kind, outsider: impl Future<Output = ()>) {
    let (is_done, grants) = (AtomicBool::new(false), AtomicUsize::new(0));
    let task = async |index: usize| {
        while !is_done.load(SeqCst) {
            let _guard = handles[index % handles.len()]
                .lock("shared")
                .kind(kind)
                .await
                .unwrap();
            grants.fetch_add(1, SeqCst);
            sleep(ms(3 + index as u64)).await;
        }
    };
    let outsider = async {
        eventually("the load has begun", async || grants.load(SeqCst) > 30).await;
        outsider.await;
        is_done.store(true, SeqCst);
    };
    tokio::join!(join_all((0..4 * handles.len()).map(task)), outsider);
}

#[tokio::test]
async fn a_plain_waiter_is_served_among_overlapping_readers() {
    let server = Server::start("").await;
    let handles = [connect(server.url()).await, connect(server.url()).await];
    let plain = async { drop(handles[0].lock("shared").wait(SOON).await.unwrap()) };
    under_load(&handles, Kind::Read, plain).await;
}

/// The load never stops, so a waiter that it starves is not served at all.
#[tokio::test]
async fn java_and_this_crate_get_turns_under_each_others_load() {
    let server = Server::start("").await;
    let mut java = Java::start(server.url(), "AUTO").await;
    let handles = [connect(server.url()).await, connect(server.url()).await];
    for (ours, theirs) in [
        (Kind::Plain, "plain"),
        (Kind::Read, "write"),
        (Kind::Write, "write"),
    ] {
        let mut waits = Vec::new();
        under_load(&handles, ours, async {
            for _ in 0..10 {
                let command = format!("lock {theirs} lock:shared");
                waits.push(timed(within(SOON, "Java's turn", java.ask(&command))).await);
                java.ask(&format!("unlock {theirs} lock:shared")).await;
                sleep(ms(20)).await;
            }
        })
        .await;
        println!("Java's {theirs} under our {ours}: {waits:?}");
    }

    let bare = Locks::builder()
        .prefix("")
        .connect(server.url())
        .await
        .unwrap();
    for (ours, theirs) in [(Kind::Plain, "plain"), (Kind::Write, "write")] {
        java.send(&format!("load {theirs} one 1 4 2000 5000"));
        eventually("Java is busy", async || {
            bare.is_locked("hot").await.unwrap()
        })
        .await;
        let mut waits = Vec::new();
        for _ in 0..3 {
            waits.push(
                timed(async { drop(bare.lock("hot").kind(ours).wait(ms(3000)).await.unwrap()) })
                    .await,
            );
            sleep(ms(20)).await;
        }
        println!("our {ours} under Java's {theirs}: {waits:?}");
        java.answer().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_released_version_and_this_one_both_get_turns() {
    let released = released_program();
    let server = Server::start("").await;
    let mut all = replicas(2, &server.url(), &[]).await;
    all.push(Replica::start(&released, &server.url(), &[]).await);
    for route in ["layer", "fair"] {
        let served = [const { AtomicUsize::new(0) }; 3];
        // Everyone goes on until the slowest has been served often enough.
        let client = async |index: usize| {
            while served.iter().any(|count| count.load(SeqCst) < 20) {
                all[index % 3]
                    .client
                    .post(&format!("/{route}/1?ms=5"))
                    .await
                    .hold();
                served[index % 3].fetch_add(1, SeqCst);
            }
        };
        within(6 * SOON, "everyone's turns", join_all((0..6).map(client))).await;
        println!("{route}: {served:?}");
    }
}

#[tokio::test]
async fn a_readers_failure_is_not_given_as_a_later_writers_reason() {
    let (_server, proxy) = proxied().await;
    let locks = connect(proxy.url()).await;
    let _reader = locks.lock("a").kind(Kind::Read).await.unwrap();
    proxy.cut();
    assert_unavailable(locks.lock("a").kind(Kind::Read).no_wait().await);
    proxy.heal();
    eventually("it is back", async || {
        locks.lock("b").no_wait().await.is_ok()
    })
    .await;
    assert_busy(locks.lock("a").kind(Kind::Write).wait(ms(2000)).await);
    assert_busy(locks.lock("a").no_wait().await);
}
