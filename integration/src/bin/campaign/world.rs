//! The system under test: a deployment of Redis, and three processes with a network each.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use futures_util::future::join_all;
use integration::deployment::{Deployment, Topology};
use integration::links::Links;
use integration::replica::Replica;

pub const LEASE_MS: u64 = 1200;
pub const TICK_MS: u64 = 50;
pub const PROCESSES: usize = 3;
/// A master drops a silent replica after three seconds.
const REDIS_CONFIG: &str = "repl-timeout 3\nrepl-ping-replica-period 1";

/// A topology, and how many replicas its first master has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape(pub Topology, pub usize);

impl Shape {
    pub const ALL: [Self; 9] = [
        Self(Topology::Single, 0),
        Self(Topology::Replica, 1),
        Self(Topology::Replica, 2),
        Self(Topology::Sentinel, 1),
        Self(Topology::Sentinel, 2),
        Self(Topology::Cluster, 2),
        Self(Topology::Replicated, 1),
        Self(Topology::Replicated, 2),
        Self(Topology::Quorum, 0),
    ];
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(topology, 2) if *topology != Topology::Cluster => write!(f, "{topology}-2"),
            Self(topology, _) => topology.fmt(f),
        }
    }
}

pub struct World {
    pub shape: Shape,
    pub deployment: Deployment,
    /// The application's processes. Redis's replicas are among the deployment's nodes.
    pub processes: Vec<Replica>,
    /// Each process's links.
    pub links: Vec<Links>,
    pub program: PathBuf,
    /// False for the program of release 0.1.0, which has no permits, `once`, ticks or leaders.
    pub has_jobs: bool,
}

impl World {
    pub async fn start(shape: Shape, program: &Path) -> Self {
        let deployment = Deployment::start_divisible(shape.0, shape.1, REDIS_CONFIG).await;
        let links = Vec::from_iter((0..PROCESSES).map(|_| Links::start(&deployment)));
        let variables = [
            ("LEASE_MS", LEASE_MS),
            ("WAIT_MS", 3000),
            ("TICK_MS", TICK_MS),
            ("LEADER", 1),
            ("PRINT_JOBS", 1),
        ];
        let processes = join_all(
            links
                .iter()
                .map(|links| Replica::start(program, &links.url, &variables)),
        )
        .await;
        let jobs = processes[0]
            .client
            .send("GET /jobs", &[], Default::default())
            .await;
        Self {
            has_jobs: jobs.status == 200,
            shape,
            deployment,
            processes,
            links,
            program: program.to_owned(),
        }
    }

    /// An id among `ids` whose lock is on the node at `master`.
    pub fn id_on(&self, master: usize, mut ids: Range<u32>) -> u32 {
        ids.find(|id| self.deployment.master_of(&key(*id)) == Some(master))
            .expect("some id is on each master")
    }

    /// Whether somebody other than Redis has to promote a replica.
    pub fn is_promoted_by_hand(&self) -> bool {
        matches!(self.shape.0, Topology::Replica | Topology::Replicated)
    }

    pub fn move_addresses(&self, master: usize) {
        self.links
            .iter()
            .for_each(|links| links.move_address(master));
    }
}

pub fn key(id: u32) -> String {
    format!("lock:res:{id}")
}
