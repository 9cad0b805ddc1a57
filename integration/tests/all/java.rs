//! Real Redisson beside this crate, on one key.

use axum_lock::{Kind, Locks};
use integration::deployment::{Deployment, Topology};
use integration::java::Java;
use integration::server::Server;
use integration::{eventually, ms};

use crate::support::*;

const KEY: &str = "lock:shared";

struct Peers {
    deployment: Deployment,
    locks: Locks,
    java: Java,
}

impl Peers {
    async fn start(topology: Topology, sharded: &str) -> Self {
        let deployment = Deployment::start(topology).await;
        // First, since building the peer blocks this thread for longer than a connection may take.
        let java = Java::start(deployment.url(), sharded).await;
        Self {
            locks: connect(deployment.url()).await,
            deployment,
            java,
        }
    }

    fn master(&self) -> &Server {
        &self.deployment.nodes[self.deployment.master_of(KEY).unwrap()]
    }

    async fn until_listening(&self, listening: bool) {
        let hears = |node: &Server| {
            ["CHANNELS", "SHARDCHANNELS"].iter().any(|list| {
                node.try_run::<Vec<String>>(&["PUBSUB", list, "*shared*"])
                    .is_ok_and(|found| !found.is_empty())
            })
        };
        eventually("the listeners change", async || {
            self.deployment.nodes.iter().any(hears) == listening
        })
        .await;
        tokio::time::sleep(SETTLE).await;
    }

    /// Java sleeps for the TTL, 20 s or more, unless it hears a message.
    async fn we_block_and_wake_java(&mut self, ours: Kind, theirs: &str) {
        let guard = self.locks.lock("shared").kind(ours).await.unwrap();
        assert_eq!(self.java.ask(&format!("try {theirs} {KEY}")).await, "false");
        // Redisson's message for all waiters wakes only the threads that are already asleep.
        assert_eq!(
            self.java.ask(&format!("await {theirs} {KEY}")).await,
            "asleep"
        );
        self.until_listening(true).await;
        drop(guard);
        integration::within(SOON, "Java's wake-up", self.java.answer()).await;
        self.java.ask(&format!("unlock {theirs} {KEY}")).await;
        self.until_listening(false).await;
    }

    async fn java_blocks_and_wakes_us(&mut self, theirs: &str, ours: Kind) {
        assert_woken_by_message(async || {
            self.java.ask(&format!("lock {theirs} {KEY}")).await;
            assert_busy(self.locks.lock("shared").kind(ours).no_wait().await);
            let waiter = queue(&self.locks, self.locks.lock("shared").kind(ours)).await;
            self.until_listening(true).await;
            self.java.ask(&format!("unlock {theirs} {KEY}")).await;
            let woken = timed(async { waiter.await.unwrap().unwrap().release().await }).await;
            self.until_listening(false).await;
            woken
        })
        .await;
    }

    async fn a_counter_loses_nothing(&mut self) {
        let counter = format!("{{{KEY}}}:counter");
        let mut connection = self.master().connection(SOON).unwrap();
        let mut run = |words: &[&str]| {
            integration::redis::Cmd::new()
                .arg(words)
                .query::<String>(&mut connection)
                .unwrap()
        };
        run(&["SET", &counter, "0"]);
        self.java.send(&format!("count plain {KEY} {counter} 200"));
        eventually("Java is counting", async || run(&["GET", &counter]) != "0").await;
        for _ in 0..200 {
            let _guard = self.locks.lock("shared").await.unwrap();
            let seen: u32 = run(&["GET", &counter]).parse().unwrap();
            tokio::time::sleep(ms(1)).await;
            run(&["SET", &counter, &(seen + 1).to_string()]);
        }
        self.java.answer().await;
        assert_eq!(run(&["GET", &counter]), "400");
    }

    async fn share_locks(&mut self) {
        for (ours, theirs) in [
            (Kind::Plain, "plain"),
            (Kind::Write, "read"),
            (Kind::Read, "write"),
            (Kind::Write, "write"),
        ] {
            self.we_block_and_wake_java(ours, theirs).await;
            self.java_blocks_and_wakes_us(theirs, ours).await;
        }
        self.a_counter_loses_nothing().await;
    }
}

#[tokio::test]
async fn on_one_server() {
    let mut peers = Peers::start(Topology::Single, "AUTO").await;
    peers.share_locks().await;
    peers.we_block_and_wake_java(Kind::Fair, "plain").await;
    peers.java_blocks_and_wakes_us("plain", Kind::Fair).await;
    peers.java_blocks_and_wakes_us("read", Kind::Plain).await;
    let Peers { locks, java, .. } = &mut peers;

    java.ask(&format!("lock fair {KEY}")).await;
    assert_busy(locks.lock("shared").kind(Kind::Fair).no_wait().await);
    assert_eq!(
        locks.list(None).await.unwrap().locks[0].name.as_str(),
        "shared"
    );
    java.ask(&format!("unlock fair {KEY}")).await;
    let fair = locks.lock("shared").kind(Kind::Fair).await.unwrap();
    assert_eq!(java.ask(&format!("try fair {KEY}")).await, "false");
    fair.release().await;

    // Readers share, and whichever leaves first keeps the lock for the other.
    for java_leaves_first in [true, false] {
        let reader = locks.lock("shared").kind(Kind::Read).await.unwrap();
        assert_eq!(java.ask(&format!("try read {KEY}")).await, "true");
        let reader = if java_leaves_first {
            java.ask(&format!("unlock read {KEY}")).await;
            Some(reader)
        } else {
            reader.release().await;
            None
        };
        assert_busy(locks.lock("shared").kind(Kind::Write).no_wait().await);
        match reader {
            Some(reader) => assert_eq!(reader.release().await, axum_lock::Release::Released),
            None => drop(java.ask(&format!("unlock read {KEY}")).await),
        }
        assert!(!locks.is_locked("shared").await.unwrap());
    }
}

#[tokio::test]
async fn on_sentinel() {
    Peers::start(Topology::Sentinel, "AUTO")
        .await
        .share_locks()
        .await;
}

#[tokio::test]
async fn on_a_cluster_with_sharded_pub_sub_where_redis_has_it() {
    Peers::start(Topology::Cluster, "AUTO")
        .await
        .share_locks()
        .await;
}

#[tokio::test]
async fn on_a_cluster_with_plain_pub_sub() {
    Peers::start(Topology::Cluster, "OFF")
        .await
        .share_locks()
        .await;
}
