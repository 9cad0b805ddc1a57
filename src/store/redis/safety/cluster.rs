//! Cluster: the slots are as the best-informed node has them. A master's proof is that a majority of
//! the masters are in touch with it, since it takes a majority that is not to replace it.
//!
//! redis-rs's `ClusterConnection` is not used. It hides reconnects, after which every lease must be
//! checked, and it cannot put one `WAIT` behind the calls for many slots of a node.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ahash::HashSet;
use deadpool_redis::redis::{self, Pipeline, Value};
use tokio::time::Instant;

use super::authority::{
    Authority, Heard, Master, Support, Verdict, Vote, agreed_since, current, majority, parse,
};
use crate::error::ConnectError;
use crate::store::redis::endpoint::Endpoint;
use crate::store::redis::keys::Keys;

pub(crate) struct Cluster;

pub(crate) struct Report {
    /// The masters that serve slots, by id.
    pub(super) shards: BTreeMap<String, Shard>,
    /// The reporting node's id.
    pub(super) id: String,
    /// The ids of the masters that it is in touch with, itself included.
    pub(super) live_masters: HashSet<String>,
    /// Every failover and every moved slot raises a master's epoch.
    pub(super) newest_epoch: u64,
}

pub(super) struct Shard {
    pub(super) master: Endpoint,
    pub(super) slots: Vec<RangeInclusive<u16>>,
    /// The replicas that are up.
    pub(super) replicas: Vec<Endpoint>,
    /// How many it has in all.
    pub(super) known_replicas: usize,
}

impl Authority for Cluster {
    type Report = Report;

    fn questions(&self, _: &Keys) -> Pipeline {
        redis::pipe()
            .cmd("CLUSTER")
            .arg("SLOTS")
            .cmd("CLUSTER")
            .arg("NODES")
            .clone()
    }

    fn read(&self, from: &Endpoint, replies: Vec<Value>) -> Result<Report, ConnectError> {
        if matches!(replies.first(), Some(Value::ServerError(error)) if error.code() == "ERR") {
            return Err(ConnectError::lasting(format_args!(
                "{from} is not a cluster node: use redis://"
            )));
        }
        let (slots, nodes): (Vec<Vec<Value>>, String) = parse(from, replies)?;
        let mut report = Report {
            shards: BTreeMap::new(),
            id: String::new(),
            live_masters: HashSet::default(),
            newest_epoch: 0,
        };
        for (id, mut range) in slots.iter().filter_map(|entry| read_range(entry, from)) {
            match report.shards.get_mut(&id) {
                Some(shard) => shard.slots.append(&mut range.slots),
                None => _ = report.shards.insert(id, range),
            }
        }
        if report.shards.is_empty() {
            return Err(ConnectError::transient(format_args!(
                "the cluster at {from} has no slots assigned"
            )));
        }
        for line in nodes.lines() {
            report.read_node(line);
        }
        Ok(report)
    }

    fn judge(&mut self, heard: &[&Heard<Report>], _: usize, now: Instant) -> Verdict {
        let best = current(heard, now)
            .into_iter()
            .max_by_key(|node| (node.report.newest_epoch, node.asked));
        let Some(best) = best else {
            return Verdict::Undecided;
        };
        let shards = &best.report.shards;
        // Only masters vote in a failover, and a node that is known by two addresses votes once.
        let latest_of = |id: &String| {
            heard
                .iter()
                .filter(|node| node.report.id == *id)
                .max_by_key(|node| node.asked)
        };
        let voters: Vec<_> = shards.keys().filter_map(latest_of).collect();

        let (mut masters, mut members) = (Vec::new(), Vec::new());
        for (id, shard) in shards {
            let backers = voters.iter().filter(|voter| {
                voter.report.shards.contains_key(id) && voter.report.live_masters.contains(id)
            });
            let asked = agreed_since(backers.map(|voter| voter.asked), majority(shards.len()));
            let mut slots = shard.slots.clone();
            slots.sort_unstable_by_key(|range| *range.start());
            masters.push(Master {
                endpoint: shard.master.clone(),
                slots,
                support: Support {
                    replicas: shard.known_replicas,
                    vote: asked.map(Vote::new),
                },
            });
            members.push(shard.master.clone());
            members.extend(shard.replicas.iter().cloned());
        }
        Verdict::Masters { masters, members }
    }
}

impl Report {
    /// Reads one line of `CLUSTER NODES`.
    fn read_node(&mut self, line: &str) {
        let fields: Vec<_> = line.split(' ').collect();
        let [id, _, flags, master, _, _, epoch, link, ..] = fields[..] else {
            return;
        };
        if flags.contains("myself") {
            id.clone_into(&mut self.id);
        }
        if flags.contains("master") {
            self.newest_epoch = self.newest_epoch.max(epoch.parse().unwrap_or(0));
            if link == "connected" && !flags.split(',').any(|flag| flag.starts_with("fail")) {
                self.live_masters.insert(id.to_owned());
            }
        } else if let Some(shard) = self.shards.get_mut(master) {
            shard.known_replicas += 1;
        }
    }
}

/// Reads one entry of `CLUSTER SLOTS`, and returns its master's id too.
fn read_range(entry: &[Value], asked: &Endpoint) -> Option<(String, Shard)> {
    let node = |node: &Value| {
        let [host, port, id, ..] = node.as_sequence()? else {
            return None;
        };
        let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
        let port = redis::from_redis_value_ref(port).ok()?;
        let id: String = redis::from_redis_value_ref(id).ok()?;
        Some((asked.neighbour(&host.unwrap_or_default(), port), id))
    };
    let slot = |slot: &Value| redis::from_redis_value_ref::<u16>(slot).ok();
    let [start, end, master, replicas @ ..] = entry else {
        return None;
    };
    let (master, id) = node(master)?;
    let range = slot(start)?..=slot(end)?;
    let shard = Shard {
        master,
        slots: vec![range],
        replicas: replicas
            .iter()
            .filter_map(node)
            .map(|(endpoint, _)| endpoint)
            .collect(),
        known_replicas: 0,
    };
    Some((id, shard))
}
