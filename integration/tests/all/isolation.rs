//! Large records and sick nodes cost only themselves.

use axum::body::Bytes;
use axum_lock::{Guard, Locks};
use futures_util::future::{join_all, try_join_all};
use integration::deployment::{Deployment, Topology};
use integration::host::{Host, Rule};
use integration::process::free_port;
use integration::replica::{Client, Replica, Reply};
use integration::server::Server;
use integration::{eventually, ms};

use crate::support::*;

fn pay(client: &Client, key: usize, bytes: usize) -> impl Future<Output = Reply> + use<> {
    let headers = [("idempotency-key", &*key.to_string()), ("x-tenant", "t")];
    client.send(&format!("POST /pay?bytes={bytes}"), &headers, Bytes::new())
}

/// A record is in Redis a moment before its process hears so.
async fn until_no_claim(replica: &Replica) {
    eventually("the claim has ended", async || {
        replica.status("held").await == 0
    })
    .await;
}

/// Takes other locks without waiting until `done`, and checks that each is granted. Returns how many.
async fn other_locks_are_granted_until(client: &Client, mut done: impl FnMut() -> bool) -> usize {
    let mut count = 0;
    eventually("the records have gone through", async || {
        count += 1;
        assert_eq!(client.post(&format!("/nowait/{count}")).await.status, 200);
        done()
    })
    .await;
    count
}

#[tokio::test(flavor = "multi_thread")]
async fn large_records_and_their_replays_on_a_slow_link_delay_no_lock() {
    const COUNT: usize = 60;
    const BYTES: usize = 1_000_000;
    let (server, proxy) = proxied().await;
    proxy.throttle(12_500_000);
    let replicas = replicas(1, &proxy.url(), &[]).await;
    let client = &replicas[0].client;
    let burst = || {
        tokio::spawn(join_all(Vec::from_iter(
            (0..COUNT).map(|key| pay(client, key, BYTES)),
        )))
    };

    let first = burst();
    let granted = other_locks_are_granted_until(client, || {
        first.is_finished() && server.lock_keys().is_empty()
    })
    .await;
    assert!(granted > 3, "the link was not slow");
    assert!(
        proxy.request_bytes() < COUNT * BYTES * 11 / 10,
        "{} bytes were sent",
        proxy.request_bytes()
    );

    let again = burst();
    let granted = other_locks_are_granted_until(client, || again.is_finished()).await;
    assert!(granted > 3, "the link was not slow");
    let (first, again) = (first.await.unwrap(), again.await.unwrap());
    for (first, again) in first.iter().zip(&again) {
        assert!(
            again.is_replay() && again.body == first.body,
            "{}",
            again.status
        );
    }
}

#[tokio::test]
async fn work_whose_record_does_not_fit_is_recorded_as_done() {
    let server = Server::start("").await;
    let replicas = replicas(1, &server.url(), &[]).await;
    let headers = [("idempotency-key", "k"), ("x-tenant", "t")];
    let pay = || {
        replicas[0].client.send(
            &format!("POST /pay?bytes=100000&ms={WINDOW_MS}"),
            &headers,
            Bytes::new(),
        )
    };
    let first = tokio::spawn(pay());
    eventually("the handler runs", async || {
        replicas[0].status("held").await == 1
    })
    .await;
    server.exec("CONFIG SET maxmemory 1");
    assert_eq!(first.await.unwrap().status, 200);
    assert_eq!(pay().await.status, 410);
}

#[tokio::test]
async fn work_whose_record_a_host_will_not_take_is_recorded_as_done() {
    let server = Server::start("").await;
    let host = Host::start(free_port(), server.port, &[Rule::LargestRequest(50_000)]);
    let replicas = replicas(1, &host.url(), &[]).await;
    let client = &replicas[0].client;
    assert_eq!(pay(client, 1, 100_000).await.status, 200);
    other_locks_are_granted_until(client, || server.lock_keys().is_empty()).await;
    until_no_claim(&replicas[0]).await;
    assert_eq!(pay(client, 1, 100_000).await.status, 410);
}

#[tokio::test]
async fn work_whose_record_gets_no_connection_is_recorded_as_done() {
    let (server, proxy) = proxied().await;
    let replicas = replicas(1, &proxy.url(), &[]).await;
    proxy.refuse();
    assert_eq!(pay(&replicas[0].client, 1, 5000).await.status, 200);
    until_no_keys(&server).await;
    until_no_claim(&replicas[0]).await;
    assert_eq!(pay(&replicas[0].client, 1, 5000).await.status, 410);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_master_that_hangs_costs_only_its_own_locks() {
    let mut deployment = Deployment::start(Topology::Cluster).await;
    let locks = Locks::builder()
        .lease(ms(4500))
        .connect(deployment.url())
        .await
        .unwrap();
    let hold = async |tag: &str, count: usize| {
        let mut guards = Vec::new();
        for first in (0..count).step_by(250) {
            let names = (first..first + 250).map(|index| format!("{{{tag}}}{index}"));
            guards.extend(
                try_join_all(names.map(|name| locks.lock(name).into_future()))
                    .await
                    .unwrap(),
            );
        }
        guards
    };
    let (sick, healthy) = (
        deployment.master_of("{a}").unwrap(),
        deployment.master_of("{b}").unwrap(),
    );
    assert_ne!(sick, healthy);
    let (doomed, spared) = (hold("a", 9000).await, hold("b", 3000).await);
    for index in [sick, deployment.replicas_of(sick)[0]] {
        deployment.nodes[index].process.signal("STOP");
    }
    eventually("its locks are lost", async || {
        doomed.iter().all(Guard::is_lost)
    })
    .await;
    assert!(
        tokio::time::timeout(ms(1500), spared[0].lost())
            .await
            .is_err()
    );
    assert_eq!(spared.iter().filter(|guard| guard.is_lost()).count(), 0);
    drop(locks.lock("{b}").no_wait().await.unwrap());
}
