//! Lost, late and slow commands, and the watchdog under them.

use axum::body::Bytes;
use axum_lock::{Error, Kind, Locks, Owner, Release};
use integration::proxy::{ACQUIRE, RELEASE, Trap};
use integration::{eventually, ms, within};
use tokio::time::{Instant, timeout};

use crate::support::*;

#[tokio::test]
async fn an_acquire_dropped_before_its_reply_is_released_promptly() {
    let (server, proxy) = proxied().await;
    let locks = connect(proxy.url()).await;
    proxy.delay(ms(500));
    for kind in [Kind::Plain, Kind::Fair, Kind::Read, Kind::Write] {
        let acquire = queue(&locks, locks.lock("x").kind(kind)).await;
        eventually("Redis has granted it", async || server.run("EXISTS lock:x")).await;
        acquire.abort();
        within(SOON, "the release", until_no_keys(&server)).await;
    }
    until_idle(&locks).await;
}

#[tokio::test]
async fn a_resent_acquire_is_one_hold() {
    let (server, proxy) = proxied().await;
    let locks = connect(proxy.url()).await;
    for trap in [Trap::CutReply, Trap::SwallowReply] {
        proxy.trap(ACQUIRE, trap);
        let guard = locks.lock("x").wait(SOON).await.unwrap();
        assert!(proxy.has_sprung());
        assert_eq!(server.run::<Vec<String>>("HVALS lock:x"), ["1"]);
        assert_eq!(guard.release().await, Release::Released);
        assert!(server.lock_keys().is_empty());
    }
}

#[tokio::test]
async fn a_swallowed_refusal_is_not_mistaken_for_the_next_grant() {
    let (server, proxy) = proxied().await;
    let (locks, other) = (connect(proxy.url()).await, connect(server.url()).await);
    let _held = other.lock("held").await.unwrap();
    proxy.trap(ACQUIRE, Trap::SwallowReply);
    let refused = queue(&locks, locks.lock("held").wait(ms(2000))).await;
    eventually("the reply is swallowed", async || proxy.has_sprung()).await;
    let _free = locks.lock("free").await.unwrap();
    assert!(refused.await.unwrap().is_err());
}

#[tokio::test]
async fn a_swallowed_release_is_not_reported_from_the_next_ones_reply() {
    let (server, proxy) = proxied().await;
    let locks = connect(proxy.url()).await;
    let (lost, held) = (
        locks.lock("lost").await.unwrap(),
        locks.lock("held").await.unwrap(),
    );
    server.exec("DEL lock:lost");
    proxy.trap(RELEASE, Trap::SwallowReply);
    let report = tokio::spawn(lost.release());
    eventually("the release is sent", async || proxy.has_sprung()).await;
    drop(held);
    assert_eq!(report.await.unwrap(), Release::Unknown);
}

#[tokio::test]
async fn a_resent_release_spares_the_successor() {
    let (server, proxy) = proxied().await;
    let (locks, other) = (connect(proxy.url()).await, connect(server.url()).await);
    let guard = locks.lock("x").await.unwrap();
    let successor = queue(&other, other.lock("x")).await;
    proxy.trap(RELEASE, Trap::CutReply);
    assert_eq!(guard.release().await, Release::Unknown);
    let successor = successor.await.unwrap().unwrap();
    locks.shutdown().await;
    assert_eq!(successor.release().await, Release::Released);
}

#[tokio::test]
async fn an_acquire_that_arrives_after_its_caller_gave_up_is_gone_within_a_lease() {
    let (server, proxy) = proxied().await;
    let locks = connect_short(proxy.url()).await;
    proxy.trap(ACQUIRE, Trap::HoldRequest);
    assert!(matches!(
        locks.lock("x").no_wait().await,
        Err(Error::Unavailable(_))
    ));
    locks.shutdown().await;
    proxy.deliver();
    assert!((1..=LEASE.as_millis()).contains(&server.run("PTTL lock:x")));
    until_no_keys(&server).await;
}

#[tokio::test]
async fn a_release_that_arrives_last_spares_its_owners_new_hold() {
    let (server, proxy) = proxied().await;
    let owner = Owner::new(&connect(proxy.url()).await);
    let first = owner.lock("x").await.unwrap();
    proxy.trap(RELEASE, Trap::HoldRequest);
    assert_eq!(first.release().await, Release::Unknown);
    let second = within(SOON, "the retried release", owner.lock("x"))
        .await
        .unwrap();
    proxy.deliver();
    assert!(server.run::<bool>("EXISTS lock:x"));
    assert_eq!(second.release().await, Release::Released);
}

#[tokio::test]
async fn a_grant_that_arrives_after_its_lease_is_not_used() {
    let (_server, proxy) = proxied().await;
    let locks = connect(proxy.url()).await;
    proxy.delay(ms(400));
    let result = locks.lock("x").fixed_lease(ms(300)).wait(ms(1500)).await;
    assert!(matches!(result, Err(Error::Unavailable(_))), "{result:?}");
}

#[tokio::test]
async fn a_stale_holder_is_told_and_leaves_its_successor_alone() {
    let (server, _) = proxied().await;
    let (a, b) = (
        connect_short(server.url()).await,
        connect(server.url()).await,
    );
    let stale = a.lock("x").await.unwrap();
    server.exec("PEXPIRE lock:x 0");
    let successor = b.lock("x").await.unwrap();
    within(SOON, "the loss", stale.lost()).await;
    assert_eq!(stale.release().await, Release::Lost);
    assert!(server.run::<u128>("PTTL lock:x") > LEASE.as_millis());
    assert_eq!(successor.release().await, Release::Released);
}

#[tokio::test]
async fn a_link_that_is_cut_for_a_renewal_period_costs_nothing() {
    let (_server, proxy) = proxied().await;
    let locks = Locks::builder()
        .lease(ms(3000))
        .connect(proxy.url())
        .await
        .unwrap();
    let guard = locks.lock("x").await.unwrap();
    proxy.cut();
    assert!(timeout(ms(1300), guard.lost()).await.is_err() && locks.status().ready.is_err());
    proxy.heal();
    assert!(timeout(ms(4000), guard.lost()).await.is_err() && locks.status().ready.is_ok());
    assert_eq!(guard.release().await, Release::Released);
}

#[tokio::test]
async fn a_silenced_handler_stops_before_its_successor_starts() {
    let (server, proxy) = proxied().await;
    let (replicas, other) = (
        replicas(1, &proxy.url(), &[("LEASE_MS", 10_000)]).await,
        connect(server.url()).await,
    );
    let request = tokio::spawn(replicas[0].client.post("/layer/1?ms=60000"));
    eventually("the handler runs", async || {
        replicas[0].status("held").await == 1
    })
    .await;
    proxy.silence();
    let _successor = other.lock("res:1").await.unwrap();
    assert_eq!(replicas[0].status("held").await, 0);
    assert_eq!(request.await.unwrap().status, 503);
}

#[tokio::test]
async fn an_outage_is_503_for_every_waiter_and_shows_nothing() {
    let (_server, proxy) = proxied().await;
    let replicas = replicas(1, &proxy.url(), &[("WAIT_MS", 500)]).await;
    for silent in [true, false] {
        if silent {
            proxy.silence()
        } else {
            proxy.cut()
        }
        let (start, client) = (Instant::now(), &replicas[0].client);
        let requests = [
            "/layer/1",
            "/layer/1",
            "/extract/1",
            "/nowait/1",
            "/nowait/2",
            "/nowait/2",
            "/read/3",
            "/pair/4/5",
        ];
        let pay = client.send(
            "POST /pay",
            &[("idempotency-key", "k"), ("x-tenant", "t")],
            Bytes::new(),
        );
        let (mut replies, pay) = tokio::join!(
            futures_util::future::join_all(requests.map(|path| client.post(path))),
            pay
        );
        replies.push(pay);
        for reply in replies {
            assert!(
                reply.status == 503 && reply.headers.contains_key("retry-after"),
                "{reply:?}"
            );
            assert!(
                !String::from_utf8_lossy(&reply.body).contains("127.0.0.1"),
                "{reply:?}"
            );
        }
        assert!(start.elapsed() < SOON);
        proxy.heal();
    }
}

#[tokio::test]
async fn a_failed_release_does_not_change_the_response() {
    for route in ["layer", "nowait"] {
        let (mut server, _) = proxied().await;
        let replicas = replicas(1, &server.url(), &[]).await;
        let request = tokio::spawn(
            replicas[0]
                .client
                .post(&format!("/{route}/1?ms={WINDOW_MS}&status=201")),
        );
        eventually("the handler runs", async || {
            replicas[0].status("held").await == 1
        })
        .await;
        server.process.kill();
        assert_eq!(request.await.unwrap().status, 201);
    }
}

#[test]
fn a_guard_can_be_dropped_outside_the_runtime_and_after_it() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (server, _) = runtime.block_on(proxied());
    let locks = runtime.block_on(connect_short(server.url()));
    drop(
        runtime
            .block_on(locks.lock("outside").into_future())
            .unwrap(),
    );
    runtime.block_on(until_no_keys(&server));

    let [during, after] =
        ["during", "after"].map(|name| runtime.block_on(locks.lock(name).into_future()).unwrap());
    runtime.spawn(async move { (during, std::future::pending::<()>().await) });
    drop(runtime);
    drop(after);
    tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(until_no_keys(&server));
}
