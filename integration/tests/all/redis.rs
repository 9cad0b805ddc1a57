//! Redis itself misbehaving, or holding something else.

use axum_lock::{Error, Kind, Locks, Release};
use integration::deployment::{Deployment, Topology, add_slots};
use integration::proxy::Proxy;
use integration::server::Server;
use integration::{eventually, ms, within};

use crate::support::*;

#[tokio::test]
async fn a_lock_is_redissons_hash() {
    let server = Server::start("").await;
    let locks = connect(server.url()).await;
    let _guard = locks.lock(("account", 7)).await.unwrap();
    let (field, count): (String, String) = server.run::<Vec<_>>("HGETALL lock:account:7").remove(0);
    let (client, number) = field.split_once(':').unwrap();
    assert!(
        client == locks.status().client.to_string()
            && number.parse::<u64>().is_ok()
            && count == "1"
    );
    assert!((20_000..=30_000).contains(&server.run::<u32>("PTTL lock:account:7")));
    assert!(
        server
            .run::<Vec<String>>("KEYS *")
            .iter()
            .all(|key| key.starts_with("lock:"))
    );
}

#[tokio::test]
async fn tokens_rise_through_a_flush_and_through_a_clock_that_went_back() {
    let server = Server::start("").await;
    let locks = connect(server.url()).await;
    let token = async || locks.lock("x").await.unwrap().fence();
    let first = token().await;
    server.exec("FLUSHALL");
    assert!(token().await > first);

    // A counter an hour ahead is what a clock that was set back an hour would find.
    let ahead: i64 = server.run("INCRBY lock:%%fence 3600000000");
    assert!(token().await > ahead * 1024);
}

#[tokio::test]
async fn flushed_scripts_go_unnoticed() {
    let server = Server::start("").await;
    let locks = connect_short(server.url()).await;
    server.exec("SCRIPT FLUSH");
    let guard = locks.lock("x").no_wait().await.unwrap();
    server.exec("SCRIPT FLUSH");
    assert!(tokio::time::timeout(2 * LEASE, guard.lost()).await.is_err());
    server.exec("SCRIPT FLUSH");
    assert_eq!(guard.release().await, Release::Released);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_an_empty_restart_the_holder_stops_before_the_waiter_starts() {
    let mut server = Server::start("").await;
    let (a, b) = (connect(server.url()).await, connect(server.url()).await);
    let holders = [
        a.lock("x").await.unwrap(),
        a.lock("fixed").fixed_lease(ms(60_000)).await.unwrap(),
    ];
    let waiter = queue(&b, b.lock("x")).await;
    server.restart_empty().await;
    let successor = within(SOON, "the waiter", waiter).await.unwrap().unwrap();
    assert!(
        holders.iter().all(|holder| holder.is_lost()) && successor.fence() > holders[0].fence()
    );
}

#[tokio::test]
async fn seven_hundred_milliseconds_of_latency_work() {
    let (server, proxy) = proxied().await;
    proxy.delay(ms(700));
    let (slow, quick) = (connect(proxy.url()).await, connect(server.url()).await);
    assert_eq!(
        slow.lock("x").no_wait().await.unwrap().release().await,
        Release::Released
    );
    let holder = quick.lock("x").await.unwrap();
    assert_busy(slow.lock("x").no_wait().await);
    let waiter = queue(&slow, slow.lock("x").wait(SOON)).await;
    until_asleep(&server, "lock:x").await;
    drop(holder);
    assert!(waiter.await.unwrap().is_ok());
}

#[tokio::test]
async fn a_key_that_is_not_a_lock_fails_alone_and_is_never_changed() {
    let server = Server::start("").await;
    let locks = connect(server.url()).await;
    for command in [
        "SET lock:text 1 EX 600",
        "HSET lock:hash a 1",
        "HSET lock:settings mode read size 3",
        "EXPIRE lock:settings 600",
    ] {
        server.exec(command);
    }
    for name in ["text", "hash", "settings"] {
        let dump = || server.run::<Vec<u8>>(&format!("DUMP lock:{name}"));
        let before = dump();
        for kind in [Kind::Plain, Kind::Fair, Kind::Read, Kind::Write] {
            let (bad, good) = tokio::join!(
                locks.lock(name).kind(kind).into_future(),
                locks.lock("good").into_future()
            );
            assert!(
                matches!(bad, Err(Error::NotALock)) && good.is_ok(),
                "{name} {kind} {bad:?}"
            );
        }
        assert!(matches!(
            locks.force_release(name).await,
            Err(Error::NotALock)
        ));
        assert_eq!(dump(), before);
    }
    assert!(locks.list(None).await.unwrap().locks.is_empty());
}

#[tokio::test]
async fn a_full_server_refuses_grants_but_renews_and_releases() {
    let server = Server::start("").await;
    let locks = connect_short(server.url()).await;
    let guard = locks.lock("x").await.unwrap();
    server.exec("CONFIG SET maxmemory 1");
    let refused = locks.lock("y").wait(2 * LEASE).await;
    assert!(matches!(refused, Err(Error::Unavailable(_))), "{refused:?}");
    assert!(locks.status().ready.is_err());
    assert_eq!(guard.release().await, Release::Released);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_that_hides_its_slots_works() {
    let server = Server::start("cluster-enabled yes").await;
    add_slots(&server, 0..16384);
    eventually("the cluster is up", async || {
        server.run::<String>("CLUSTER INFO").contains("state:ok")
    })
    .await;
    let proxy = Proxy::start(server.port);
    proxy.rewrite("cluster_enabled:1", "cluster_enabled:0");
    crate::behaviour::run(Locks::builder(), Some(&proxy.url())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sets_token_is_passed_on_to_a_slot_whose_counter_is_behind() {
    let deployment = Deployment::start(Topology::Cluster).await;
    let locks = connect(deployment.url()).await;
    let before = locks.lock("ahead").await.unwrap().fence();
    // As if that name's master had a clock that is an hour fast.
    let ahead = before / 1024 + 3_600_000_000;
    for server in deployment.masters() {
        for counter in server.run::<Vec<String>>("KEYS *fence") {
            server.exec(&format!("SET {counter} {ahead}"));
        }
    }
    let set = locks.lock_all(["behind", "ahead"]).await.unwrap().fence();
    assert!(set > ahead * 1024 && locks.lock("behind").await.unwrap().fence() > set);
}

#[tokio::test]
async fn a_set_whose_first_key_was_deleted_while_it_waited_gets_no_token_above_the_next_holders() {
    let server = Server::start("").await;
    let (locks, other) = (connect(server.url()).await, connect(server.url()).await);
    let second = other.lock("b").await.unwrap();
    let set = queue(&locks, locks.lock_all(["a", "b"]).wait(SOON)).await;
    until_asleep(&server, "lock:b").await;
    server.exec("DEL lock:a");
    let _successor = other.lock("a").await.unwrap();
    drop(second);
    assert!(matches!(set.await.unwrap(), Err(Error::Lost)));
}
