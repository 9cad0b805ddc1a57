//! Things that happen to a deployment, for the tests and the campaign alike.

use tokio::time::sleep;

use crate::deployment::{Deployment, SERVICE, Topology};
use crate::redis;
use crate::server::Server;
use crate::{eventually, ms, unix_micros};

/// A replica takes about five seconds to load this many keys, and answers `INFO` meanwhile.
const BALLAST_KEYS: usize = 1000;
const SLOW_LOAD: &str = "key-load-delay 5000";

impl Deployment {
    /// Whether the node at `index` is master, and a majority of any sentinels say so.
    pub fn is_elected(&self, index: usize) -> bool {
        let names_it = |sentinel: &&Server| {
            let (_, port): (String, u16) =
                sentinel.run(&format!("SENTINEL GET-MASTER-ADDR-BY-NAME {SERVICE}"));
            port == self.nodes[index].announced_port()
        };
        self.nodes[index].is_master()
            && self.sentinels.iter().filter(names_it).count() >= self.sentinels.len() * 2 / 3
    }

    /// Has a replica take over from a live master, as in planned maintenance, and returns its index.
    /// `elected` is called when it has, to move a plain address.
    pub async fn hand_over(&self, master: usize, elected: impl FnOnce(usize)) -> usize {
        let replicas = self.replicas_of(master);
        match self.topology {
            Topology::Sentinel => {
                let words = ["SENTINEL", "FAILOVER", SERVICE];
                eventually("a failover starts", async || {
                    self.sentinels[0].try_run::<()>(&words).is_ok()
                })
                .await;
            }
            Topology::Cluster => self.nodes[replicas[0]].exec("CLUSTER FAILOVER"),
            _ => self.nodes[replicas[0]].exec("REPLICAOF NO ONE"),
        }
        let heir = self.await_heir(&replicas).await;
        if self.topology != Topology::Cluster {
            // Until the clients have been moved, the old master takes writes that the new one lacks.
            sleep(ms(700)).await;
        }
        elected(heir);
        if self.topology != Topology::Cluster {
            sleep(ms(300)).await;
            self.gather_under(heir);
        }
        self.wait_until_whole().await;
        heir
    }

    /// Waits until one of `replicas` has been elected, and returns it.
    pub async fn await_heir(&self, replicas: &[usize]) -> usize {
        let mut heir = None;
        eventually("a replica is elected", async || {
            heir = replicas
                .iter()
                .copied()
                .find(|index| self.is_elected(*index));
            heir.is_some()
        })
        .await;
        heir.expect("one was elected")
    }

    /// Makes every other node a replica of the one at `master`. It is not for a cluster.
    pub fn gather_under(&self, master: usize) {
        for (index, node) in self.nodes.iter().enumerate() {
            if index != master {
                node.follow(&self.nodes[master]);
            }
        }
    }

    /// Restarts a replica, and returns once it has slowly loaded a copy of the master of `key`.
    /// The result is when it began to load, in Unix microseconds.
    pub async fn reload_replica(&mut self, key: &str, replica: usize) -> u64 {
        let master = self.master_of(key).expect("the key has a master");
        let tag = key.split(['{', '}']).nth(1).unwrap_or(key);
        let ballast =
            Vec::from_iter((0..BALLAST_KEYS).map(|index| format!("{{{tag}}}ballast:{index}")));
        let mut connection = self.nodes[master]
            .connection(ms(5000))
            .expect("the master is up");
        let (mut fill, value) = (
            redis::pipe(),
            Vec::from_iter((0..10_000).map(|_| fastrand::u8(..))),
        );
        for key in &ballast {
            fill.set(key, &value);
        }
        fill.exec(&mut connection).expect("the master takes writes");

        self.restart_as_replica(replica, master, SLOW_LOAD).await;
        let node = &self.nodes[replica];
        eventually("the replica loads", async || {
            node.info::<u8>("loading") == Some(1)
        })
        .await;
        let began_loading = unix_micros();
        eventually("it has loaded", async || {
            node.info::<u8>("loading") == Some(0)
        })
        .await;
        node.exec("CONFIG SET key-load-delay 0");
        node.configure("key-load-delay 0");
        let mut connection = self.nodes[master]
            .connection(ms(5000))
            .expect("the master is up");
        redis::cmd("DEL")
            .arg(&ballast)
            .exec(&mut connection)
            .expect("the master takes writes");
        began_loading
    }

    /// Starts a node again with no data and with more configuration, to follow the one at `master`.
    pub async fn restart_as_replica(&mut self, index: usize, master: usize, config: &str) {
        self.nodes[index].configure(config);
        if self.topology != Topology::Cluster {
            let port = self.nodes[master].announced_port();
            self.nodes[index].configure(&format!("replicaof 127.0.0.1 {port}"));
        }
        self.nodes[index].restart_empty().await;
    }

    /// Moves the slot of `key` to another master, awaiting `pause` before each step after the first.
    pub async fn move_slot(&self, key: &str, mut pause: impl AsyncFnMut()) {
        let from = &self.nodes[self.master_of(key).expect("the slot has a master")];
        let to = self
            .masters()
            .find(|node| node.port != from.port)
            .expect("another master");
        let slot: u16 = from.try_run(&["CLUSTER", "KEYSLOT", key]).expect("a slot");
        let id = |node: &Server| node.run::<String>("CLUSTER MYID");
        to.exec(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
        from.exec(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
        pause().await;
        while let Some(key) = from
            .run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))
            .pop()
        {
            // Without REPLACE, as redis-cli does it: a key on both sides is an error.
            from.try_run::<()>(&[
                "MIGRATE",
                "127.0.0.1",
                &to.port.to_string(),
                &key,
                "0",
                "5000",
            ])
            .expect("the key moves");
            pause().await;
        }
        let owner = format!("CLUSTER SETSLOT {slot} NODE {}", id(to));
        [to, from]
            .into_iter()
            .chain(self.masters())
            .for_each(|node| node.exec(&owner));
    }
}
