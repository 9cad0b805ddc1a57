//! Finished work whose record cannot be stored at once, and duplicates that split a quorum's vote.

use axum_lock::{Error, Locks, OnceError};
use futures_util::future::try_join_all;
use integration::deployment::{Deployment, Topology};
use integration::proxy::Proxy;
use integration::server::Server;
use integration::{eventually, ms};
use tokio::sync::Barrier;

use crate::support::*;

const KEY: &str = "lock:%%result:x";
/// The field of a claim that another process has made.
const RIVAL: &str = "6f1c0b0e-5d53-4c1b-9a55-0d1f3a9e7c42:1";

fn plant_rival(server: &Server) {
    server.exec(&format!("HSET {KEY} {RIVAL} 1"));
    server.exec(&format!("PEXPIRE {KEY} 60000"));
}

#[tokio::test]
async fn a_record_is_stored_once_a_stale_claim_is_out_of_its_way() {
    let server = Server::start("").await;
    let locks = connect(server.url()).await;
    // This is what a new master has if it missed an earlier claim's release, and all that followed.
    let work = async || {
        plant_rival(&server);
        for field in server.run::<Vec<String>>(&format!("HKEYS {KEY}")) {
            if field != RIVAL {
                server.exec(&format!("HDEL {KEY} {field}"));
            }
        }
        Ok::<u32, ()>(1)
    };
    let result = locks.once("x").run(work).await;
    assert!(
        matches!(result, Err(OnceError::Lock(Error::Lost))),
        "{result:?}"
    );
    server.exec(&format!("HDEL {KEY} {RIVAL}"));
    locks.shutdown().await;
    let retry = connect(server.url()).await.once("x");
    assert_eq!(retry.run(async || Ok::<u32, ()>(2)).await.unwrap(), 1);
}

#[tokio::test]
async fn a_lost_claim_is_not_released_while_its_record_is_still_tried() {
    // A release would race its record, so one key would prove little.
    const KEYS: usize = 20;
    let (server, proxy) = proxied().await;
    let builder = Locks::builder().wait(ms(200));
    let cut_off = builder.connect(proxy.url()).await.unwrap();
    let all_claimed = Barrier::new(KEYS);
    let work = async || {
        all_claimed.wait().await;
        proxy.cut();
        Ok::<u32, ()>(1)
    };
    let run = |key| cut_off.once(("k", key)).run(work);
    assert_eq!(try_join_all((0..KEYS).map(run)).await.unwrap(), [1; KEYS]);

    let direct = connect(server.url()).await;
    let duplicate = |key| direct.once(("k", key)).run(async || Ok::<u32, ()>(2));
    let duplicates = try_join_all((0..KEYS).map(duplicate));
    let outage = async {
        eventually("the claims have ended", async || cut_off.status().held == 0).await;
        proxy.heal();
    };
    // A shutdown takes a job's lease away after the wait, and goes on waiting for its record.
    let (results, (), ()) = tokio::join!(duplicates, cut_off.shutdown(), outage);
    assert_eq!(results.unwrap(), [1; KEYS]);
}

#[tokio::test]
async fn a_split_vote_is_not_taken_for_a_holder() {
    let deployment = Deployment::start(Topology::Quorum).await;
    let links: Vec<_> = deployment.ports().into_iter().map(Proxy::start).collect();
    let ports: Vec<_> = links.iter().map(|link| link.port).collect();
    let locks = connect(deployment.url_through(&ports)).await;
    let run = || {
        let once = locks.once("x").wait(ms(0));
        tokio::spawn(once.run(async || Ok::<u32, ()>(1)))
    };
    // One member is down, and a rival has the vote of another.
    links[2].cut();
    plant_rival(&deployment.nodes[1]);
    let result = run().await.unwrap();
    assert!(
        matches!(result, Err(OnceError::Lock(Error::Busy))),
        "{result:?}"
    );

    // The rival has no majority either, so it gives its vote back during the first slow try.
    until_no_keys(&deployment.nodes[0]).await;
    links[0].delay(ms(500));
    let running = run();
    eventually("the first try has arrived", async || {
        deployment.nodes[0].run::<bool>(&format!("EXISTS {KEY}"))
    })
    .await;
    tokio::time::sleep(SETTLE).await;
    deployment.nodes[1].exec(&format!("DEL {KEY}"));
    assert_eq!(running.await.unwrap().unwrap(), 1);
}
