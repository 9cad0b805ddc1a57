//! Several `replica` processes on one Redis.

use axum::body::Bytes;
use futures_util::future::join_all;
use integration::history::{Hold, assert_serial, violations};
use integration::replica::Replica;
use integration::server::Server;
use integration::{eventually, ms, unix_micros, within};

use crate::support::*;

async fn start(variables: &[(&str, u64)]) -> (Server, Vec<Replica>) {
    let server = Server::start("").await;
    let replicas = replicas(3, &server.url(), variables).await;
    (server, replicas)
}

/// Has 18 clients call these routes in turn, on all the replicas.
async fn hammer(replicas: &[Replica], lines: &[&str]) -> Vec<Hold> {
    let client = async |index: usize| {
        let mut holds = Vec::new();
        for line in lines.iter().cycle().skip(index).take(20) {
            let reply = replicas[index % 3]
                .client
                .send(
                    &format!("{line}?ms=1"),
                    &[("x-resource", "07")],
                    Bytes::new(),
                )
                .await;
            if !(reply.status == 409 && line.contains("nowait")) {
                holds.push(Hold {
                    shared: line.contains("read"),
                    ..reply.hold()
                });
            }
        }
        holds
    };
    join_all((0..18).map(client)).await.concat()
}

#[tokio::test]
async fn every_route_on_three_processes_is_one_lock() {
    let (server, replicas) = start(&[]).await;
    assert!(
        !violations(&hammer(&replicas, &["POST /plain/7"]).await).is_empty(),
        "without the lock, holds overlap"
    );
    let lines = [
        "POST /layer/7",
        "POST /nowait/007",
        "POST /header",
        "POST /closure/+7",
        "POST /extract/%37",
        "POST /nested/7",
        "POST /pair/7/8",
        "POST /pair/7/6",
        "GET /stream/7",
        "POST /fair/7",
        "POST /read/7",
        "POST /write/7",
    ];
    assert_serial(&hammer(&replicas, &lines).await);
    within(SOON, "the releases", until_no_keys(&server)).await;
}

#[tokio::test]
async fn a_client_is_never_refused_because_of_its_own_last_request() {
    let (_server, replicas) = start(&[]).await;
    for index in 0..300 {
        assert_eq!(
            replicas[index % 3].client.post("/nowait/1").await.status,
            200
        );
    }
}

#[tokio::test]
async fn a_killed_holders_successor_starts_within_a_lease() {
    let (server, mut replicas) = start(&[("LEASE_MS", 2000)]).await;
    tokio::spawn(replicas[0].client.post("/layer/1?ms=60000"));
    eventually("the lock is held", async || server.run("EXISTS lock:res:1")).await;
    let successor = tokio::spawn(replicas[1].client.post("/layer/1"));
    replicas[0].process.kill();
    let killed = unix_micros();
    assert!(successor.await.unwrap().hold().start < killed + 2_000_000 + SLACK_MICROS);
}

#[tokio::test]
async fn a_handler_holds_for_five_leases() {
    let (server, replicas) = start(&[("LEASE_MS", 2000), ("WAIT_MS", 30_000)]).await;
    let long = tokio::spawn(replicas[0].client.post("/layer/1?ms=10000"));
    eventually("the lock is held", async || server.run("EXISTS lock:res:1")).await;
    assert_serial(&[
        replicas[1].client.post("/layer/1").await.hold(),
        long.await.unwrap().hold(),
    ]);
}

#[tokio::test]
async fn a_paused_holder_does_not_finish_after_its_lease() {
    let (_server, mut replicas) = start(&[("LEASE_MS", WINDOW_MS * 3 / 2)]).await;
    let paused = tokio::spawn(replicas[0].client.post(&format!("/layer/1?ms={WINDOW_MS}")));
    eventually("the handler runs", async || {
        replicas[0].status("held").await == 1
    })
    .await;
    replicas[0].process.signal("STOP");
    assert_eq!(replicas[1].client.post("/layer/1").await.status, 200);
    replicas[0].process.signal("CONT");
    assert_eq!(paused.await.unwrap().status, 503);
}

#[tokio::test]
async fn sigterm_finishes_a_detached_handler_and_releases() {
    let (server, mut replicas) = start(&[]).await;
    let sent = unix_micros();
    let request = tokio::spawn(replicas[0].client.post("/layer/1?ms=1500"));
    eventually("the handler runs", async || {
        replicas[0].status("held").await == 1
    })
    .await;
    request.abort();
    replicas[0].process.signal("TERM");
    eventually("the process has ended", async || {
        replicas[0].process.exit_status().is_some()
    })
    .await;
    assert!(replicas[0].process.exit_status().unwrap().success() && server.lock_keys().is_empty());
    assert!(unix_micros() > sent + 1_500_000);
}

#[tokio::test]
async fn fair_order_is_arrival_order_with_waiters_cancelled_and_killed() {
    let (server, mut replicas) = start(&[("WAIT_MS", 30_000)]).await;
    let locks = connect(server.url()).await;
    let holder = locks.lock("res:1").await.unwrap();
    let in_line = || server.run::<usize>("ZCARD lock:%%line:lock:res:1");
    let mut waiters = Vec::new();
    for index in 0..15 {
        waiters.push(tokio::spawn(replicas[index % 3].client.post("/fair/1")));
        eventually("it stands in line", async || in_line() == index + 1).await;
    }
    // Longer than a place lasts unless its waiter keeps it alive.
    assert!(tokio::time::timeout(ms(3500), holder.lost()).await.is_err());
    waiters[4].abort();
    waiters[8].abort();
    within(
        ms(1500),
        "leaving the line",
        eventually("two have left", async || in_line() == 13),
    )
    .await;
    replicas[0].process.kill();
    let killed = unix_micros();
    drop(holder);

    let replies = join_all(waiters)
        .await
        .into_iter()
        .flatten()
        .filter(|reply| reply.status != 0);
    let holds: Vec<_> = replies.map(|reply| reply.hold()).collect();
    assert!(
        holds.len() == 8 && holds.is_sorted_by_key(|hold| hold.start),
        "{holds:#?}"
    );
    assert!(holds[7].start < killed + 2_500_000 + SLACK_MICROS);
    until_no_keys(&server).await;
}

#[tokio::test]
async fn readers_overlap_and_a_writer_gets_in_among_them() {
    let (_server, replicas) = start(&[]).await;
    let (reads, done) = (
        std::cell::RefCell::new(Vec::new()),
        std::cell::Cell::new(false),
    );
    let reader = async |index: usize| {
        while !done.get() {
            let hold = replicas[index % 3]
                .client
                .post("/read/1?ms=30")
                .await
                .hold();
            reads.borrow_mut().push(Hold {
                shared: true,
                ..hold
            });
        }
    };
    let writer = async {
        let mut writes = Vec::new();
        for replica in replicas.iter().cycle().take(6) {
            let before = reads.borrow().len();
            eventually("readers get in", async || reads.borrow().len() > before + 9).await;
            writes.push(replica.client.post("/write/1?ms=10").await.hold());
        }
        done.set(true);
        writes
    };
    let (_, writes) = tokio::join!(join_all((0..9).map(reader)), writer);
    let reads = reads.into_inner();
    assert!(reads.windows(2).any(|pair| pair[1].start < pair[0].end));
    assert_serial(&[reads, writes].concat());
}

#[tokio::test]
async fn a_calls_b_calls_a_while_an_outsider_waits() {
    let (server, replicas) = start(&[]).await;
    let [a, b] = [0, 1].map(|index| replicas[index].client.port);
    let chain = tokio::spawn(
        replicas[0]
            .client
            .post(&format!("/relay/1?ms={WINDOW_MS}&via={b},{a}")),
    );
    eventually("all three and two passes hold it", async || {
        server.run::<u32>("HLEN lock:res:1") == 5
    })
    .await;
    let (outsider, chain) = (
        replicas[2].client.post("/layer/1").await,
        chain.await.unwrap(),
    );
    assert_eq!(chain.status, 200);
    assert_serial(&[chain.hold(), outsider.hold()]);
}

#[tokio::test]
async fn killing_either_side_frees_the_lock_within_a_lease_of_the_others_end() {
    for victim in [0, 1] {
        let (_server, mut replicas) = start(&[("LEASE_MS", 1500)]).await;
        let sent = unix_micros();
        tokio::spawn(
            replicas[0]
                .client
                .post(&format!("/relay/1?ms=3000&via={}", replicas[1].client.port)),
        );
        eventually("the guest runs", async || {
            replicas[1].status("held").await == 1
        })
        .await;
        replicas[victim].process.kill();
        let outsider = tokio::spawn(replicas[2].client.post("/layer/1"));
        eventually("the other side has ended", async || {
            replicas[1 - victim].status("held").await == 0
        })
        .await;
        let (ended, start) = (unix_micros(), outsider.await.unwrap().hold().start);
        assert!(
            start < ended + 1_500_000 + SLACK_MICROS && (victim == 1 || start > sent + 3_000_000)
        );
    }
}
