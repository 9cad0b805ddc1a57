//! Permits, `once`, ticks and leaders, over real processes that are killed.

use futures_util::future::join_all;
use integration::deployment::{Deployment, Topology};
use integration::history::most_at_once;
use integration::jobs::{irregular_ticks, successions};
use integration::replica::{Replica, job_events};
use integration::server::Server;
use integration::{eventually, ms, unix_micros};

use crate::support::*;

const SHORT: (&str, u64) = ("LEASE_MS", LEASE.as_millis() as u64);

async fn until_status(replica: &Replica, field: &str, count: u64) {
    eventually(field, async || replica.status(field).await == count).await;
}

#[tokio::test]
async fn permits_go_in_arrival_order_across_processes_and_leave_no_key() {
    let server = Server::start("").await;
    let mut replicas = replicas(4, &server.url(), &[SHORT, ("WAIT_MS", 30_000)]).await;
    let mut holder = replicas.remove(3);
    tokio::spawn(holder.client.post("/permits/1/x?ms=60000"));
    until_status(&holder, "held", 1).await;
    let mut waiters = Vec::new();
    for index in 0..9 {
        waiters.push(tokio::spawn(
            replicas[index % 3].client.post("/permits/1/x"),
        ));
        let in_line = || server.run::<usize>("ZCARD lock:%%line:lock:%%permits:res:x");
        eventually("it is in the line", async || in_line() == index + 1).await;
    }

    holder.process.kill();
    let killed = unix_micros();
    let holds: Vec<_> = join_all(waiters)
        .await
        .into_iter()
        .map(|reply| reply.unwrap().hold())
        .collect();
    assert!(
        holds
            .windows(2)
            .all(|pair| pair[0].end <= pair[1].start && pair[0].fence < pair[1].fence)
    );
    assert!(holds[0].start < killed + LEASE.as_micros() as u64 + SLACK_MICROS);

    eventually("all four permits are held at once", async || {
        let calls = (0..30).map(|index| replicas[index % 3].client.post("/permits/4/x?ms=100"));
        let holds = Vec::from_iter(join_all(calls).await.iter().map(|reply| reply.hold()));
        let most = most_at_once(&holds);
        assert!(most <= 4, "{holds:?}");
        most == 4
    })
    .await;
    until_no_keys(&server).await;
}

#[tokio::test]
async fn a_hundred_callers_get_one_result_after_the_first_runner_is_killed() {
    let (server, proxy) = proxied().await;
    let mut doomed = replicas(1, &server.url(), &[SHORT]).await.remove(0);
    let replicas = replicas(3, &server.url(), &[SHORT]).await;
    assert_eq!(doomed.client.post("/once/k?status=500").await.status, 500);
    tokio::spawn(doomed.client.post("/once/k?ms=60000"));
    until_status(&doomed, "held", 1).await;
    let replies = tokio::spawn(join_all(
        (0..100).map(|index| replicas[index % 3].client.post("/once/k?ms=50")),
    ));
    until_status(&replicas[0], "waiting", 34).await;
    doomed.process.kill();
    let replies = replies.await.unwrap();
    assert!(
        replies
            .iter()
            .all(|reply| reply.hold() == replies[0].hold())
    );

    let locks = connect(proxy.url()).await;
    let ask = |_| {
        locks
            .once("k")
            .run(async || Err::<serde_json::Value, _>("it ran again"))
    };
    let before = proxy.request_bytes();
    assert!(join_all((0..100).map(ask)).await.iter().all(Result::is_ok));
    assert!(
        proxy.request_bytes() - before < 900,
        "that is more than a claim and a health check"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_ticks_run_through_kills_and_a_failover() {
    let mut deployment = Deployment::start(Topology::Sentinel).await;
    let variables = [SHORT, ("TICK_MS", 15), ("LEADER", 1), ("PRINT_JOBS", 1)];
    let mut replicas = replicas(3, &deployment.url(), &variables).await;
    let mut faults = Vec::new();
    for round in 1..=6 {
        let ticks = || {
            job_events(&replicas)
                .iter()
                .filter(|event| event.tick.is_some())
                .count()
        };
        eventually("more ticks have run", async || ticks() > round * 170).await;
        match round {
            3 => deployment.nodes[0].process.kill(),
            6 => break,
            _ => replicas[round % 3].restart().await,
        }
        faults.push(unix_micros());
    }
    let events = job_events(&replicas);
    // A runner that is stopped between its work and its mark leaves that one tick to be run again.
    let irregular = irregular_ticks(&events, 15);
    assert!(
        irregular.len() <= faults.len()
            && irregular
                .iter()
                .all(|[first, second]| first.tick == second.tick),
        "{irregular:?}"
    );
    assert!(
        successions(&events)
            .iter()
            .all(|[old, new]| old.fence < new.fence)
    );
}

#[tokio::test]
async fn a_leader_is_succeeded_after_a_shutdown_and_after_a_kill() {
    let server = Server::start("").await;
    // On this lease, only a release can explain a quick successor.
    let mut replicas = replicas(1, &server.url(), &[("LEADER", 1), ("PRINT_JOBS", 1)]).await;
    until_status(&replicas[0], "held", 1).await;
    for index in 1..=2 {
        let variables = [SHORT, ("LEADER", 1), ("PRINT_JOBS", 1)];
        replicas.extend(crate::support::replicas(1, &server.url(), &variables).await);
        eventually("it is in the line", async || {
            server.run::<usize>("ZCARD lock:%%line:lock:leader") == index
        })
        .await;
    }
    for (index, signal, limit) in [(0, "TERM", ms(100)), (1, "KILL", LEASE)] {
        replicas[index].process.signal(signal);
        eventually("there is a successor", async || {
            successions(&job_events(&replicas)).len() > index
        })
        .await;
        let [old, new] = successions(&job_events(&replicas))[index];
        assert!(
            old.fence < new.fence && new.time < old.time + limit.as_micros() as u64 + SLACK_MICROS
        );
    }
    let jobs = replicas[2]
        .client
        .send("GET /jobs", &[], Default::default())
        .await;
    let jobs: serde_json::Value = serde_json::from_slice(&jobs.body).unwrap();
    assert!(jobs["terms"][0]["start"].is_u64() && jobs["terms"][0]["end"].is_null());
}

#[tokio::test]
async fn a_caller_that_has_forgotten_a_result_is_not_given_one_that_was_on_its_way() {
    let (_server, proxy) = proxied().await;
    let locks = connect(proxy.url()).await;
    let call = |answer: &'static str| {
        locks
            .once("k")
            .run(async move || Ok::<_, String>(answer.repeat(500_000)))
    };
    call("a").await.unwrap();
    proxy.throttle(1_000_000);
    let refresh = async {
        tokio::time::sleep(ms(100)).await;
        locks.once("k").forget().await.unwrap();
        call("b").await.unwrap()
    };
    assert!(tokio::join!(call("c"), refresh).1 != "a".repeat(500_000));
}
