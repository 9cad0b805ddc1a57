//! Masters that die, are cut off, are demoted, or give their slots away.

use axum_lock::{Kind, Locks, Release};
use futures_util::future::join_all;
use integration::deployment::{Deployment, SERVICE, Topology};
use integration::history::assert_serial;
use integration::proxy::{Proxy, RELEASE, Trap};
use integration::server::Server;
use integration::{eventually, ms, unix_micros, within};
use tokio::task::JoinSet;

use crate::support::*;

/// Tasks in two clients that keep taking one name.
async fn contend(
    builder: axum_lock::Builder,
    url: &str,
    name: &'static str,
    kinds: &[Kind],
) -> (Log, JoinSet<()>) {
    let (log, mut tasks) = (Log::default(), JoinSet::new());
    for _ in 0..2 {
        let locks = builder.clone().connect(url).await.unwrap();
        for &kind in kinds {
            let (locks, log) = (locks.clone(), log.clone());
            tasks.spawn(async move {
                loop {
                    log.hold(
                        &locks.lock(name).kind(kind).await.unwrap(),
                        kind == Kind::Read,
                        tokio::time::sleep(ms(2)),
                    )
                    .await;
                }
            });
        }
    }
    (log, tasks)
}

async fn until_more_holds(log: &Log) {
    let before = log.len();
    eventually("grants go on", async || log.len() > before + 20).await;
}

async fn survives_a_killed_master(topology: Topology) {
    let mut deployment = Deployment::start(topology).await;
    let url = deployment.url();
    let (locks, replicas) = (connect(&url).await, replicas(1, &url, &[]).await);
    let held = locks.lock("{x}held").await.unwrap();
    let (log, _tasks) = contend(
        Locks::builder().lease(LEASE),
        &url,
        "{x}hot",
        &[Kind::Plain; 3],
    )
    .await;
    let deliveries = || join_all((0..12).map(|id| replicas[0].client.deliver(&id.to_string(), "")));
    let before = deliveries().await;
    until_more_holds(&log).await;

    let master = deployment.master_of("{x}").unwrap();
    deployment.nodes[master].process.kill();
    if topology == Topology::Replicated {
        deployment.nodes[1].exec("REPLICAOF NO ONE");
    }
    let names_new_master = |sentinel: &&Server| {
        sentinel
            .run::<(String, u16)>(&format!("SENTINEL GET-MASTER-ADDR-BY-NAME {SERVICE}"))
            .1
            == deployment.nodes[1].port
    };
    eventually("the new master is known", async || {
        deployment.master_of("{x}").is_some()
            && deployment.sentinels.iter().filter(names_new_master).count()
                >= deployment.sentinels.len() * 2 / 3
    })
    .await;
    let known = unix_micros();
    drop(locks.lock("{x}fresh").await.unwrap());
    assert!(unix_micros() < known + 4_000_000 + SLACK_MICROS);

    until_more_holds(&log).await;
    assert_serial(&log.holds());
    assert!(
        before
            .iter()
            .zip(deliveries().await)
            .all(|(first, again)| again.is_replay() && first.hold() == again.hold())
    );
    assert_eq!(held.release().await, Release::Released);
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinel_survives_a_killed_master() {
    survives_a_killed_master(Topology::Sentinel).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_survives_a_killed_master() {
    survives_a_killed_master(Topology::Cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replicated_group_survives_a_killed_master() {
    survives_a_killed_master(Topology::Replicated).await;
}

#[tokio::test]
async fn a_demoted_master_is_left_by_commands_and_by_the_subscriber() {
    let deployment = Deployment::start(Topology::Replicated).await;
    let [old, new] = [0, 1].map(|index| &deployment.nodes[index]);
    let (a, b) = (
        connect(deployment.url()).await,
        connect(deployment.url()).await,
    );
    let holder = a.lock("x").await.unwrap();
    let waiter = queue(&b, b.lock("x")).await;
    until_asleep(old, "lock:x").await;

    new.exec("REPLICAOF NO ONE");
    eventually("the second claim is seen", async || {
        a.status().ready.is_err()
    })
    .await;
    assert_unavailable(a.lock("y").wait(ms(3000)).await);
    old.exec(&format!("REPLICAOF 127.0.0.1 {}", new.port));
    eventually("the waiter listens at the new master", async || {
        new.listeners("lock:x") == 1 && old.listeners("lock:x") == 0
    })
    .await;
    eventually("the holder has the new master", async || {
        a.status().ready.is_ok()
    })
    .await;
    assert_eq!(holder.release().await, Release::Released);
    assert!(within(SOON, "the waiter", waiter).await.unwrap().is_ok());
}

/// A master, and a replica that reaches it through a proxy.
async fn pair_with_link(config: &str) -> (Server, Proxy, Server) {
    let master = Server::start(config).await;
    let link = Proxy::start(master.port);
    let replica = Server::start(&format!("{config}\nreplicaof 127.0.0.1 {}", link.port)).await;
    eventually("the replica is in step", async || {
        master.online_replicas() == 1
    })
    .await;
    (master, link, replica)
}

#[tokio::test]
async fn a_grant_waits_for_a_replica_that_acknowledges() {
    let (master, link, replica) = pair_with_link("").await;
    let locks = connect(master.url()).await;
    link.delay(ms(100));
    let _guard = locks.lock("x").await.unwrap();
    assert_eq!(replica.lock_keys(), ["lock:x"]);
}

#[tokio::test]
async fn only_a_lock_that_every_replica_has_outlives_the_proof() {
    let (master, link, _replica) = pair_with_link("").await;
    let proxy = Proxy::start(master.port);
    let locks = connect(proxy.url()).await;
    let acknowledged = locks.lock("acknowledged").await.unwrap();
    link.silence();
    let caught_up = locks.lock("caught up").no_wait().await.unwrap();
    assert!(locks.status().replication.is_err());
    link.heal();
    eventually("the replica is back", async || {
        locks.status().replication.is_ok()
    })
    .await;
    link.silence();
    let unacknowledged = locks.lock("unacknowledged").no_wait().await.unwrap();

    proxy.cut();
    within(SOON, "the loss", unacknowledged.lost()).await;
    assert!(!acknowledged.is_lost());
    assert!(!caught_up.is_lost());
}

#[tokio::test]
async fn a_releases_reply_never_passes_for_a_lost_acknowledgement() {
    let (master, link, _replica) = pair_with_link("").await;
    let proxy = Proxy::start(master.port);
    let locks = connect(proxy.url()).await;
    let (first, second) = (
        locks.lock("a").await.unwrap(),
        locks.lock("b").await.unwrap(),
    );
    link.silence();
    proxy.refuse();
    let unacknowledged = queue(&locks, locks.lock("x").wait(ms(6000))).await;
    eventually("Redis has granted it", async || master.run("EXISTS lock:x")).await;
    proxy.trap(RELEASE, Trap::SwallowReply);
    drop(first);
    eventually("WAIT has answered", async || {
        !master.run::<bool>("EXISTS lock:a")
    })
    .await;
    drop(second);
    // It may be granted on the strength of the first connection, but not for its whole lease.
    match unacknowledged.await.unwrap() {
        Ok(guard) => within(SOON, "the loss", guard.lost()).await,
        refusal => assert_unavailable(refusal),
    }
}

#[tokio::test]
async fn a_master_whose_replica_died_serves_once_it_is_confirmed() {
    for (topology, replicas) in [(Topology::Sentinel, 1..2), (Topology::Cluster, 3..6)] {
        let mut deployment = Deployment::start(topology).await;
        let locks = connect(deployment.url()).await;
        deployment.nodes[replicas]
            .iter_mut()
            .for_each(|replica| replica.process.kill());
        assert!(locks.lock("x").wait(SOON).await.is_ok(), "{topology}");
        assert!(
            connect(deployment.url())
                .await
                .lock("y")
                .no_wait()
                .await
                .is_ok(),
            "{topology}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_held_and_contended_lock_works_while_its_slot_moves() {
    let deployment = Deployment::start(Topology::Cluster).await;
    let (url, builder) = (deployment.url(), Locks::builder().lease(LEASE));
    let locks = connect_short(&url).await;
    let (held, reading) = (
        locks.lock("{x}held").await.unwrap(),
        locks.lock("{x}read").kind(Kind::Read).await.unwrap(),
    );
    let (plain, _tasks) = contend(builder.clone(), &url, "{x}hot", &[Kind::Plain; 2]).await;
    let (mixed, _tasks) = contend(
        builder,
        &url,
        "{x}mixed",
        &[Kind::Fair, Kind::Read, Kind::Write],
    )
    .await;
    // Tokens must go on from the counter wherever it is, and not from a node's clock.
    let master = &deployment.nodes[deployment.master_of("{x}").unwrap()];
    for counter in master.run::<Vec<String>>("KEYS *fence") {
        master.exec(&format!("INCRBY {counter} 3600000000"));
    }

    deployment.move_slot("{x}", async || ()).await;
    until_more_holds(&mixed).await;
    assert_eq!(reading.release().await, Release::Released);
    deployment
        .move_slot("{x}", async || until_more_holds(&plain).await)
        .await;
    for log in [plain, mixed] {
        until_more_holds(&log).await;
        assert_serial(&log.holds());
    }
    assert_eq!(held.release().await, Release::Released);
}

#[tokio::test]
async fn a_quorum_needs_a_majority_and_waits_for_no_more() {
    let deployment = Deployment::start(Topology::Quorum).await;
    let links: Vec<_> = deployment.ports().into_iter().map(Proxy::start).collect();
    let locks = connect_short(
        deployment.url_through(&links.iter().map(|link| link.port).collect::<Vec<_>>()),
    )
    .await;
    links[0].silence();
    // The silent member would take a lease to time out, and by then the grant would be void.
    let guard = locks.lock("x").no_wait().await.unwrap();
    assert!(tokio::time::timeout(2 * LEASE, guard.lost()).await.is_err());

    links[1].cut();
    within(SOON, "the loss", guard.lost()).await;
    assert_unavailable(locks.lock("y").fixed_lease(ms(60_000)).no_wait().await);
    eventually("the failed attempt is undone", async || {
        !deployment.nodes[2].run::<bool>("EXISTS lock:y")
    })
    .await;
}

#[tokio::test]
async fn a_release_follows_its_acquire_to_a_slow_member_that_lacks_the_script() {
    let deployment = Deployment::start(Topology::Quorum).await;
    let (mut ports, slow) = (deployment.ports(), &deployment.nodes[2]);
    let link = Proxy::start(slow.port);
    ports[2] = link.port;
    let locks = connect(deployment.url_through(&ports)).await;
    slow.exec("SCRIPT FLUSH");
    slow.exec("CONFIG RESETSTAT");
    link.delay(ms(400));
    assert_eq!(
        locks.lock("x").await.unwrap().release().await,
        Release::Released
    );
    eventually("the slow member has granted", async || {
        slow.run::<String>("INFO commandstats")
            .contains("cmdstat_publish")
    })
    .await;
    within(SOON, "its release", until_no_keys(slow)).await;
}

#[tokio::test]
async fn a_record_that_only_the_last_member_to_answer_has_is_replayed() {
    let deployment = Deployment::start(Topology::Quorum).await;
    let links: Vec<_> = deployment.ports().into_iter().map(Proxy::start).collect();
    let ports: Vec<_> = links.iter().map(|link| link.port).collect();
    let locks = connect(deployment.url_through(&ports)).await;
    let run = |result: u32| locks.once("x").run(async move || Ok::<_, ()>(result));
    assert_eq!(run(1).await.unwrap(), 1);
    for node in &deployment.nodes {
        eventually("it has the record", async || {
            node.run::<bool>("HEXISTS lock:%%result:x record")
        })
        .await;
    }
    for member in [0, 1] {
        deployment.nodes[member].exec("DEL lock:%%result:x");
        links[member].delay(ms(1000));
    }
    links[2].delay(ms(1100));
    assert_eq!(run(2).await.unwrap(), 1);
}

#[tokio::test]
async fn a_quorums_tokens_rise_when_the_majority_changes() {
    let deployment = Deployment::start(Topology::Quorum).await;
    let links: Vec<_> = deployment.ports().into_iter().map(Proxy::start).collect();
    let locks = connect_short(
        deployment.url_through(&links.iter().map(|link| link.port).collect::<Vec<_>>()),
    )
    .await;
    deployment.nodes[0].exec(&format!(
        "SET lock:%%fence {}",
        unix_micros() + 3_600_000_000
    ));
    let mut last = 0;
    for absent in [2, 0, 1, 2] {
        links[absent].cut();
        let guard = locks.lock("x").await.unwrap();
        assert!(guard.fence() > std::mem::replace(&mut last, guard.fence()));
        guard.release().await;
        links[absent].heal();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn changes_of_master_under_load_leave_no_name_stuck() {
    let deployment = Deployment::start(Topology::Replicated).await;
    let (locks, log, mut tasks) = (
        connect_short(deployment.url()).await,
        Log::default(),
        JoinSet::new(),
    );
    for index in 0..64 {
        let (locks, log) = (locks.clone(), log.clone());
        tasks.spawn(async move {
            loop {
                let guard = locks
                    .lock(("n", index % 32))
                    .fixed_lease(LEASE)
                    .await
                    .unwrap();
                log.hold(&guard, false, async {}).await;
            }
        });
    }
    for round in 0..6 {
        let (old, new) = (
            &deployment.nodes[round % 2],
            &deployment.nodes[1 - round % 2],
        );
        new.exec("REPLICAOF NO ONE");
        old.exec(&format!("REPLICAOF 127.0.0.1 {}", new.port));
        deployment.wait_until_whole().await;
        drop(locks.lock("probe").await.unwrap());
        until_more_holds(&log).await;
    }
    tasks.shutdown().await;
    until_idle(&locks).await;
}

#[tokio::test]
async fn a_holder_learns_of_an_empty_restart_even_with_no_replica_to_acknowledge() {
    let (mut master, link, _replica) = pair_with_link("").await;
    let holder = connect(master.url()).await.lock("x").await.unwrap();
    link.cut();
    master.restart_empty().await;
    let _successor = connect(master.url()).await.lock("x").await.unwrap();
    assert!(holder.is_lost());
}

#[tokio::test]
async fn a_process_that_starts_after_the_pause_does_not_wait_it_out_again() {
    let (_master, _link, replica) = pair_with_link("").await;
    replica.exec("REPLICAOF NO ONE");
    let lazy = Locks::connect_lazy(replica.url()).unwrap();
    eventually("the pause begins", async || {
        reason(&lazy).contains("just become master")
    })
    .await;
    assert_unavailable(lazy.lock("x").no_wait().await);
    drop(lazy.lock("x").wait(SOON).await.unwrap());

    let later = Locks::connect_lazy(replica.url()).unwrap();
    eventually("it is ready", async || {
        assert!(!reason(&later).contains("just become master"));
        later.status().ready.is_ok()
    })
    .await;
}

#[tokio::test]
async fn one_of_two_nodes_that_is_promoted_a_second_time_serves_new_processes_too() {
    let mut deployment = Deployment::start(Topology::Replicated).await;
    let running = connect(deployment.url()).await;
    deployment.hand_over(0, |_| {}).await;
    drop(running.lock("x").wait(SOON).await.unwrap());
    deployment.nodes[1].process.kill();
    deployment.nodes[0].exec("REPLICAOF NO ONE");
    drop(running.lock("y").wait(SOON).await.unwrap());
    drop(
        connect(deployment.url())
            .await
            .lock("z")
            .no_wait()
            .await
            .unwrap(),
    );
}

#[tokio::test]
async fn a_record_that_no_replica_had_reaches_the_new_master() {
    let (master, link, replica) = pair_with_link("").await;
    let address = Proxy::start(master.port);
    let replicas = replicas(2, &address.url(), &[]).await;
    link.silence();
    let first = replicas[0].client.deliver("id", "").await;
    replica.exec("REPLICAOF NO ONE");
    assert!(
        !replica
            .run::<Vec<String>>("KEYS *")
            .concat()
            .contains("once")
    );
    address.retarget(replica.port);
    eventually("the new master has the record", async || {
        replica.run::<Vec<String>>("KEYS *once*").len() == 1
    })
    .await;
    assert_eq!(
        replicas[1].client.deliver("id", "").await.hold(),
        first.hold()
    );
}

#[tokio::test]
async fn a_sole_survivor_still_serves_when_redis_has_forgotten_its_promotion() {
    let mut deployment =
        Deployment::start_with(Topology::Replicated, "repl-backlog-ttl 4", "").await;
    let running = connect(deployment.url()).await;
    deployment.nodes[0].process.kill();
    let survivor = &deployment.nodes[1];
    survivor.exec("REPLICAOF NO ONE");
    drop(running.lock("x").wait(SOON).await.unwrap());
    eventually("its backlog is gone", async || {
        survivor.info::<i64>("second_repl_offset") == Some(-1)
    })
    .await;
    drop(
        connect(deployment.url())
            .await
            .lock("y")
            .no_wait()
            .await
            .unwrap(),
    );
}

#[tokio::test]
async fn a_hold_with_a_pass_is_restored_on_the_new_master() {
    let (master, link, replica) = pair_with_link("").await;
    let address = Proxy::start(master.port);
    let replicas = replicas(2, &address.url(), &[]).await;
    link.silence();
    let path = format!("/relay/7?ms=5000&via={}", replicas[1].client.port);
    let relayed = tokio::spawn(replicas[0].client.post(&path));
    eventually("the guest runs", async || {
        replicas[1].status("held").await > 0
    })
    .await;
    replica.exec("REPLICAOF NO ONE");
    address.retarget(replica.port);
    assert_eq!(relayed.await.unwrap().status, 200);
}
