//! The release that wrote format version 1, running beside this code on one Redis.

use axum::body::Bytes;
use futures_util::future::join_all;
use integration::deployment::{Deployment, Topology};
use integration::history::{Hold, assert_serial};
use integration::replica::{Replica, released_program};
use integration::{eventually, ms};

use crate::support::*;

async fn exclude_each_other(both: &[Replica; 2]) {
    let routes = ["layer", "fair", "read", "write"];
    let client = async |index: usize| {
        let (client, mut holds) = (&both[index % 2].client, Vec::new());
        for round in 0..20 {
            let route = routes[(index / 2 + round) % routes.len()];
            let reply = client.post(&format!("/{route}/1?ms=2")).await;
            holds.push(Hold {
                shared: route == "read",
                ..reply.hold()
            });
        }
        holds
    };
    assert_serial(&join_all((0..8).map(client)).await.concat());
}

async fn a_writer_waits_for_the_others_reader(reader: &Replica, writer: &Replica) {
    let reading = tokio::spawn(reader.client.post(&format!("/read/2?ms={WINDOW_MS}")));
    eventually("it reads", async || reader.status("held").await == 1).await;
    let written = writer.client.post("/write/2").await.hold();
    assert!(reading.await.unwrap().hold().end <= written.start);
}

async fn replays(first: &Replica, second: &Replica, key: &str) {
    let pay = |replica: &Replica| {
        let headers = [("idempotency-key", key), ("x-tenant", "t")];
        replica
            .client
            .send("POST /pay?bytes=200000", &headers, Bytes::from("{}"))
    };
    let (original, replay) = (pay(first).await, pay(second).await);
    assert!(
        replay.is_replay() && replay.body == original.body,
        "{}",
        replay.status
    );
    // This release stores more about a JSON request, whether or not its response is kept.
    for bytes in [10, 2_000_000] {
        let key = format!("{key}{bytes}");
        let headers = [
            ("idempotency-key", &*key),
            ("x-tenant", "t"),
            ("content-type", "application/json"),
        ];
        let line = format!("POST /pay?ms=0&bytes={bytes}");
        let pay = |replica: &Replica| {
            replica
                .client
                .send(&line, &headers, Bytes::from(r#"{"b": 1, "a": 2}"#))
        };
        let (original, retry) = (pay(first).await, pay(second).await);
        // The released `replica` ignores `bytes`.
        let status = if original.body.len() > 1 << 20 {
            410
        } else {
            200
        };
        assert_eq!(
            (retry.status, retry.body == original.body),
            (status, status == 200)
        );
    }
    let (original, replay) = (
        first.client.deliver(key, "").await,
        second.client.deliver(key, "").await,
    );
    assert!(
        replay.is_replay() && replay.body == original.body,
        "{replay:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_released_version_and_this_one_exclude_each_other_and_replay_each_others_records() {
    let released = released_program();
    for topology in [Topology::Replica, Topology::Cluster] {
        let deployment = Deployment::start(topology).await;
        let url = deployment.url();
        let both = [
            Replica::start(&released, &url, &[]).await,
            replicas(1, &url, &[]).await.remove(0),
        ];
        exclude_each_other(&both).await;
        for (first, second, key) in [(&both[0], &both[1], "old"), (&both[1], &both[0], "new")] {
            a_writer_waits_for_the_others_reader(first, second).await;
            replays(first, second, key).await;
            let relayed = first
                .client
                .post(&format!("/relay/3?via={}", second.client.port));
            assert_eq!(
                integration::within(ms(5000), "a pass", relayed)
                    .await
                    .status,
                200
            );
        }
        eventually("no key is left", async || deployment.lock_keys().is_empty()).await;
    }
}
