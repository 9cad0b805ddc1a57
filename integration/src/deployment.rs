//! Each topology, built from real servers.

use std::fmt;

use futures_util::future::join_all;

use crate::eventually;
use crate::server::Server;

/// The name of the service that the sentinels watch.
pub const SERVICE: &str = "main";

/// A way to run Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    /// One server.
    Single,
    /// A master with one replica, at a plain address.
    Replica,
    /// A master, one replica and three sentinels.
    Sentinel,
    /// Three masters with one replica each.
    Cluster,
    /// A master and a replica, both listed.
    Replicated,
    /// Three independent masters.
    Quorum,
}

impl Topology {
    /// Every one.
    pub const ALL: [Self; 6] = [
        Self::Single,
        Self::Replica,
        Self::Sentinel,
        Self::Cluster,
        Self::Replicated,
        Self::Quorum,
    ];
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The servers of one topology.
pub struct Deployment {
    /// Which it is.
    pub topology: Topology,
    /// The servers that hold data, with the first masters in front.
    pub nodes: Vec<Server>,
    /// Empty unless the topology is Sentinel.
    pub sentinels: Vec<Server>,
}

impl Deployment {
    /// Starts the servers, and waits until they know each other.
    pub async fn start(topology: Topology) -> Self {
        Self::start_with(topology, "", "").await
    }

    /// As [`Self::start`], with more configuration for the data nodes and for the sentinels.
    pub async fn start_with(topology: Topology, config: &str, sentinel_config: &str) -> Self {
        let several = async |count: usize, config: &str| {
            join_all((0..count).map(|_| Server::start(config))).await
        };
        let nodes = match topology {
            Topology::Single => several(1, config).await,
            Topology::Quorum => several(3, config).await,
            Topology::Cluster => {
                let cluster = "cluster-enabled yes\ncluster-node-timeout 1500\ncluster-replica-validity-factor 0\n\
                    cluster-require-full-coverage no\ncluster-allow-replica-migration no";
                let nodes = several(6, &format!("{cluster}\n{config}")).await;
                form_cluster(&nodes).await;
                nodes
            }
            Topology::Replica | Topology::Sentinel | Topology::Replicated => {
                let master = Server::start(config).await;
                let replica =
                    Server::start(&format!("{config}\nreplicaof 127.0.0.1 {}", master.port)).await;
                vec![master, replica]
            }
        };
        let mut deployment = Self { topology, nodes, sentinels: Vec::new() };
        deployment.wait_until_whole().await;
        if topology == Topology::Sentinel {
            deployment.sentinels = start_sentinels(deployment.nodes[0].port, sentinel_config).await;
        }
        deployment
    }

    /// Waits until every master has its replica, and the authority agrees.
    pub async fn wait_until_whole(&self) {
        let masters = match self.topology {
            Topology::Single | Topology::Quorum => return,
            Topology::Cluster => 3,
            _ => 1,
        };
        eventually("every master has its replica", async || {
            let agrees = |node: &Server| {
                let nodes = node.run::<String>("CLUSTER NODES");
                nodes.matches("slave").count() == 3
                    && !nodes.contains("fail")
                    && node.run::<String>("CLUSTER INFO").contains("state:ok")
            };
            self.masters().filter(|master| master.has_replicas(1)).count() == masters
                && self.masters().count() == masters
                && (self.topology != Topology::Cluster || self.nodes.iter().all(agrees))
                && self.sentinels.iter().all(can_fail_over)
        })
        .await;
    }

    /// The ports that go in the address.
    pub fn ports(&self) -> Vec<u16> {
        let listed = match self.topology {
            Topology::Single | Topology::Replica => &self.nodes[..1],
            Topology::Sentinel => &self.sentinels,
            _ => &self.nodes,
        };
        listed.iter().map(|server| server.port).collect()
    }

    /// Its address for `Locks::connect`.
    pub fn url(&self) -> String {
        self.url_through(&self.ports())
    }

    /// Its address, with other ports in place of [`Self::ports`].
    pub fn url_through(&self, ports: &[u16]) -> String {
        let hosts =
            ports.iter().map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",");
        match self.topology {
            Topology::Single | Topology::Replica => format!("redis://{hosts}"),
            Topology::Sentinel => format!("redis+sentinel://{hosts}/{SERVICE}"),
            topology => format!("redis+{topology}://{hosts}"),
        }
    }

    /// The nodes that are up and say that they are masters.
    pub fn masters(&self) -> impl Iterator<Item = &Server> {
        self.nodes.iter().filter(|node| node.is_master())
    }

    /// The index of the master that serves `key`.
    pub fn master_of(&self, key: &str) -> Option<usize> {
        self.nodes
            .iter()
            .position(|node| node.is_master() && node.try_run::<bool>(&["EXISTS", key]).is_ok())
    }

    /// The keys on all masters, apart from fencing counters and idempotency records.
    pub fn lock_keys(&self) -> Vec<String> {
        self.masters().flat_map(Server::lock_keys).collect()
    }

    /// Moves the slot of `key` to another master, awaiting `pause` before each step after the first.
    pub async fn move_slot(&self, key: &str, mut pause: impl AsyncFnMut()) {
        let from = &self.nodes[self.master_of(key).expect("the slot has a master")];
        let to = self.masters().find(|node| node.port != from.port).expect("another master");
        let slot: u16 = from.try_run(&["CLUSTER", "KEYSLOT", key]).expect("a slot");
        let id = |node: &Server| node.run::<String>("CLUSTER MYID");
        to.exec(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
        from.exec(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
        pause().await;
        while let Some(key) =
            from.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1")).pop()
        {
            // Without REPLACE, as redis-cli does it: a key on both sides is an error.
            from.try_run::<()>(&["MIGRATE", "127.0.0.1", &to.port.to_string(), &key, "0", "5000"])
                .expect("the key moves");
            pause().await;
        }
        let owner = format!("CLUSTER SETSLOT {slot} NODE {}", id(to));
        [to, from].into_iter().chain(self.masters()).for_each(|node| node.exec(&owner));
    }
}

/// Starts three sentinels for the master at `port`, and waits until they could fail it over.
pub async fn start_sentinels(port: u16, config: &str) -> Vec<Server> {
    let config = format!(
        "sentinel monitor {SERVICE} 127.0.0.1 {port} 2\nsentinel down-after-milliseconds {SERVICE} 1000\n\
         sentinel failover-timeout {SERVICE} 2000\n{config}"
    );
    let sentinels = join_all((0..3).map(|_| Server::start(&config))).await;
    eventually("the sentinels know each other and the replica", async || {
        sentinels.iter().all(can_fail_over)
    })
    .await;
    sentinels
}

fn can_fail_over(sentinel: &Server) -> bool {
    type Fields = std::collections::HashMap<String, String>;
    let master: Fields = sentinel.run(&format!("SENTINEL MASTER {SERVICE}"));
    let replicas: Vec<Fields> = sentinel.run(&format!("SENTINEL REPLICAS {SERVICE}"));
    let is_fit =
        |replica: &Fields| replica["flags"] == "slave" && replica["master-link-status"] == "ok";
    master["flags"] == "master"
        && master["num-other-sentinels"] == "2"
        && replicas.iter().any(is_fit)
}

/// Gives a node a range of slots.
pub fn add_slots(node: &Server, slots: std::ops::Range<usize>) {
    node.exec(&format!(
        "CLUSTER ADDSLOTS {}",
        slots.map(|slot| slot.to_string()).collect::<Vec<_>>().join(" ")
    ));
}

async fn form_cluster(nodes: &[Server]) {
    for (index, node) in nodes.iter().enumerate() {
        node.exec(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        if index < 3 {
            add_slots(node, index * 16384 / 3..(index + 1) * 16384 / 3);
        }
    }
    for (index, node) in nodes.iter().enumerate() {
        nodes[..index]
            .iter()
            .for_each(|other| node.exec(&format!("CLUSTER MEET 127.0.0.1 {}", other.port)));
    }
    for (master, replica) in nodes.iter().zip(&nodes[3..]) {
        let id: String = master.run("CLUSTER MYID");
        eventually("a replica knows its master", async || {
            replica.try_run::<()>(&["CLUSTER", "REPLICATE", &id]).is_ok()
        })
        .await;
    }
}
