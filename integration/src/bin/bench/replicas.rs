//! What users wait for: real processes, a round trip of 1 ms, and handlers that do work.

use std::time::Instant;

use axum_lock::{Kind, Locks};
use futures_util::future::join_all;
use integration::deployment::Topology;
use integration::ms;
use integration::server::Server;

use crate::runner::{Runner, heading, setting};
use crate::sample::{Sample, count, median, millis};
use crate::workload::{Names, Peer, Workload};

const PEERS: [Peer; 5] = [
    Peer::Ours,
    Peer::Rslock,
    Peer::Rlock,
    Peer::Redisson,
    Peer::Floor,
];

fn of(samples: &[Sample], measure: impl Fn(&Sample) -> f64) -> f64 {
    median(samples.iter().map(measure))
}

pub async fn handlers() {
    let mut runner = Runner::start(Topology::Single).await;
    let titles = PEERS.map(|peer| peer.to_string()).join(" | ");
    heading(
        "Replicas with real handlers: cycles a second, and the longest wait in ms",
        &format!("Names | Replicas | Handler | {titles} | Of the best library's rate"),
    );
    for (title, names, tasks) in [("one", Names::One, 1), ("skewed", Names::Skewed, 8)] {
        let sizes = [3, 10, 30].map(|replicas| [1, 5, 50].map(|work| (replicas, work)));
        for (replicas, work) in sizes.concat() {
            let workload = Workload {
                names,
                tasks,
                ..Workload::replicas(replicas, work)
            };
            let samples = runner.compare(&workload, &PEERS).await;
            let rates = Vec::from_iter(samples.iter().map(|samples| of(samples, Sample::rate)));
            let cell = |(samples, rate): (&Vec<Sample>, &f64)| {
                let longest = millis(of(samples, |sample| sample.waits[2] as f64));
                let is_correct = samples.iter().all(Sample::is_correct);
                let note = if is_correct { "" } else { ", with faults" };
                format!("{} ({longest}){note}", count(*rate))
            };
            let cells = Vec::from_iter(samples.iter().zip(&rates).map(cell)).join(" | ");
            let best = rates[1..4].iter().copied().fold(0.0, f64::max);
            println!(
                "| {title} | {replicas} | {work} ms | {cells} | {:.2}× |",
                rates[0] / best
            );
        }
    }
}

pub async fn idle_time() {
    let mut runner = Runner::start(Topology::Single).await;
    heading(
        "Idle time between holders in different processes",
        "Kind | Idle ms | Round trips",
    );
    for kind in ["plain", "fair", "write"] {
        let samples = runner
            .compare(&Workload::replicas(3, 5).kind(kind), &[Peer::Ours])
            .await
            .remove(0);
        let idle = of(&samples, |sample| {
            (1e9 * sample.seconds - sample.held as f64) / (sample.rate() * sample.seconds)
        });
        println!(
            "| {kind} | {} | {:.2} |",
            millis(idle),
            idle / runner.round_trip_nanos()
        );
    }
}

/// Readers that arrive behind a line of writers, each of which holds the lock for one tick of tokio's timer.
pub async fn readers_behind_writers() {
    let server = Server::start("").await;
    let clients = join_all(
        [(); 3].map(|()| async { Locks::connect(server.url()).await.expect("Redis is up") }),
    )
    .await;
    let commands = || {
        server
            .info::<f64>("total_commands_processed")
            .expect("Redis is up")
    };
    let (mut counts, mut times) = (Vec::new(), Vec::new());
    for _ in 0..setting("BENCH_ROUNDS", 5) {
        let (before, start) = (commands(), Instant::now());
        let take = |index: usize, kind: Kind| {
            tokio::spawn(
                clients[index % 3]
                    .lock("doc")
                    .kind(kind)
                    .run(|_| tokio::time::sleep(ms(1))),
            )
        };
        let mut tasks = Vec::from_iter((0..200).map(|index| take(index, Kind::Write)));
        tokio::time::sleep(ms(20)).await;
        tasks.extend((0..2000).map(|index| take(index, Kind::Read)));
        assert!(
            join_all(tasks)
                .await
                .iter()
                .all(|result| matches!(result, Ok(Ok(()))))
        );
        counts.push(commands() - before);
        times.push(start.elapsed().as_nanos() as f64);
    }
    heading(
        "2,000 readers behind 200 writers",
        "Redis commands, with those inside scripts | ms",
    );
    println!("| {} | {} |", count(median(counts)), millis(median(times)));
}
