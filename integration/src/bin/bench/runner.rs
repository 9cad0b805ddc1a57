//! Runs peers in turn against one deployment, and checks what each leaves behind.

use std::time::Instant;

use futures_util::future::join_all;
use integration::deployment::{Deployment, Topology};
use integration::java::Java;
use integration::process::resident_bytes;
use integration::proxy::Proxy;
use integration::server::Server;
use integration::{ms, redis, unix_micros};

use crate::sample::{Sample, count, median, millis, spread};
use crate::workload::{Job, Names, Peer, Workload};

/// `BENCH_ROUNDS` and `BENCH_MILLIS` trade time for steadiness.
pub fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.trim().parse().expect("a whole number"))
}

pub struct Runner {
    pub deployment: Deployment,
    link: Proxy,
    /// One JVM for loopback, and one for the delayed link.
    java: [Option<Java>; 2],
}

impl Runner {
    pub async fn start(topology: Topology) -> Self {
        let deployment = Deployment::start(topology).await;
        let link = Proxy::start(deployment.nodes[0].port);
        link.delay(ms(1));
        Self {
            deployment,
            link,
            java: [None, None],
        }
    }

    /// Each peer's samples. The peers take turns, so that a noisy moment falls on all of them.
    pub async fn compare(&mut self, workload: &Workload, peers: &[Peer]) -> Vec<Vec<Sample>> {
        let mut samples = vec![Vec::new(); peers.len()];
        if peers.contains(&Peer::Redisson) {
            self.sample(
                workload,
                Peer::Redisson,
                if workload.work_micros > 0 { 1000 } else { 4000 },
            )
            .await;
        }
        // A run is long enough for forty handlers in a row.
        let millis = setting("BENCH_MILLIS", 1000).max(40 * workload.work_micros / 1000);
        for _ in 0..setting("BENCH_ROUNDS", 5) {
            for (peer, samples) in peers.iter().zip(&mut samples) {
                samples.push(self.sample(workload, *peer, millis).await);
            }
        }
        samples
    }

    pub async fn sample(&mut self, workload: &Workload, peer: Peer, millis: u64) -> Sample {
        let url = if workload.delayed {
            self.link.url()
        } else {
            self.deployment.url()
        };
        let before = self.redis_micros();
        let mut sample = match peer {
            Peer::Redisson => self.redisson(url, workload, millis).await,
            _ if workload.as_processes => in_processes(peer, &url, workload, millis).await,
            _ => worker(&Job::new(peer, url, workload.clone(), millis)).await,
        };
        (sample.seconds, sample.redis_micros) = (millis as f64 / 1e3, self.redis_micros() - before);
        sample.keys_left = self.sweep().await;
        if peer == Peer::Redisson && workload.kind == "permits" {
            // Its semaphore keeps its counter for ever, by design.
            sample.keys_left = 0;
        }
        assert!(
            sample.is_correct()
                || !matches!(peer, Peer::Ours | Peer::Unacknowledged | Peer::Embedded),
            "{peer} had {} faults, and left {} keys",
            sample.faults,
            sample.keys_left
        );
        sample
    }

    /// Empties Redis, and returns how many lock keys were still there after a second. That is enough
    /// for the key that times Java's turns on a cluster, which outlives its line by 800 ms.
    pub async fn sweep(&self) -> usize {
        let start = Instant::now();
        let mut left = self.deployment.lock_keys().len();
        while left > 0 && start.elapsed() < ms(1000) {
            tokio::time::sleep(ms(20)).await;
            left = self.deployment.lock_keys().len();
        }
        self.deployment
            .masters()
            .for_each(|master| master.exec("FLUSHALL"));
        left
    }

    /// The median time of a `PING` over the delayed link, at about the pace of a busy lock.
    pub fn round_trip_nanos(&self) -> f64 {
        let mut connection = redis::Client::open(self.link.url())
            .and_then(|client| client.get_connection())
            .expect("Redis is up");
        let ping = |_| {
            std::thread::sleep(ms(5));
            let start = Instant::now();
            redis::cmd("PING")
                .exec(&mut connection)
                .expect("Redis is up");
            start.elapsed().as_nanos() as f64
        };
        median((0..50).map(ping))
    }

    fn redis_micros(&self) -> f64 {
        let seconds = |node: &Server| {
            ["used_cpu_user", "used_cpu_sys"].map(|field| node.info::<f64>(field).unwrap_or(0.0))
        };
        self.deployment.nodes.iter().flat_map(seconds).sum::<f64>() * 1e6
    }

    async fn redisson(&mut self, url: String, workload: &Workload, millis: u64) -> Sample {
        let java = match &mut self.java[usize::from(workload.delayed)] {
            Some(java) => java,
            none => none.insert(Java::start(url, "AUTO").await),
        };
        let Workload {
            kind,
            clients,
            tasks,
            work_micros,
            ..
        } = workload;
        let names = match workload.names {
            Names::One => "one",
            Names::Skewed => "skewed",
            Names::Distinct | Names::Uniform => "distinct",
        };
        let answer = java
            .ask(&format!(
                "load {kind} {names} {clients} {tasks} {work_micros} {millis}"
            ))
            .await;
        Sample {
            memory: resident_bytes(java.process.0.id()),
            ..serde_json::from_str(&answer).expect("a sample")
        }
    }
}

async fn in_processes(peer: Peer, url: &str, workload: &Workload, millis: u64) -> Sample {
    // They all have time to connect.
    let start = unix_micros() + 100_000 + 20_000 * workload.clients as u64;
    let job = |process: usize| Job {
        process,
        start,
        ..Job::new(
            peer,
            url.to_owned(),
            Workload {
                clients: 1,
                ..workload.clone()
            },
            millis,
        )
    };
    let jobs = Vec::from_iter((0..workload.clients).map(job));
    Sample::merge(&join_all(jobs.iter().map(worker)).await)
}

pub async fn worker(job: &Job) -> Sample {
    let mut command =
        tokio::process::Command::new(std::env::current_exe().expect("this program's path"));
    command
        .arg("--worker")
        .arg(serde_json::to_string(job).expect("a job is JSON"));
    let output = command
        .kill_on_drop(true)
        .output()
        .await
        .expect("the worker starts");
    serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

pub const COLUMNS: &str = "Cycles/s (range) | p50 ms | p99 ms | Longest ms | Redis µs | MB";

/// The cells under [`COLUMNS`].
pub fn cells(samples: &[Sample]) -> String {
    let of = |measure: &dyn Fn(&Sample) -> f64| median(samples.iter().map(measure));
    let [p50, p99, longest] =
        [0, 1, 2].map(|index| millis(of(&|sample| sample.waits[index] as f64)));
    let (redis, memory) = (
        of(&Sample::redis_micros_each),
        of(&|sample| sample.memory as f64 / 1e6),
    );
    format!(
        "{} | {p50} | {p99} | {longest} | {redis:.1} | {memory:.0}",
        spread(samples.iter().map(Sample::rate), count)
    )
}

pub fn heading(title: &str, columns: &str) {
    println!(
        "\n### {title}\n\n| {columns} |\n|{}",
        "---|".repeat(columns.split('|').count())
    );
}
