//! This crate beside the others.

use integration::deployment::Topology;

use crate::runner::{COLUMNS, Runner, cells, heading};
use crate::sample::{Sample, median};
use crate::workload::{Action, Peer, Workload};

/// A workload's title, and the median rate of each peer that ran it correctly.
pub type Row = (String, Vec<(Peer, f64)>);

pub async fn plain() -> Vec<Row> {
    let working = Workload {
        work_micros: 1000,
        ..Workload::contended(64).delayed()
    };
    let workloads = [
        (
            "256 tasks, distinct names, loopback",
            Workload::distinct(256),
        ),
        (
            "1 task, distinct names, 1 ms",
            Workload::distinct(1).delayed(),
        ),
        (
            "256 tasks, distinct names, 1 ms",
            Workload::distinct(256).delayed(),
        ),
        (
            "the same, waiting for each release",
            Workload {
                action: Action::Run,
                ..Workload::distinct(256).delayed()
            },
        ),
        ("3 × 64 tasks, one name, loopback", Workload::contended(64)),
        (
            "3 × 64 tasks, one name, 1 ms",
            Workload::contended(64).delayed(),
        ),
        ("the same, with 1 ms of work", working),
    ];
    let peers = [
        Peer::Ours,
        Peer::Rslock,
        Peer::Rlock,
        Peer::RlockOnDrop,
        Peer::Redisson,
        Peer::Floor,
    ];
    table(
        Topology::Single,
        "Plain locks",
        workloads.map(|(title, workload)| (title.to_owned(), workload)),
        &peers,
    )
    .await
}

pub async fn kinds() {
    let workloads = ["fair", "read", "write"].into_iter().flat_map(|kind| {
        [
            ("256 tasks, distinct names", Workload::distinct(256)),
            ("3 × 64 tasks, one name", Workload::contended(64)),
        ]
        .map(|(title, workload)| (format!("{kind}: {title}"), workload.kind(kind)))
    });
    table(
        Topology::Single,
        "Fair, read and write locks, on loopback",
        workloads,
        &[Peer::Ours, Peer::Redisson],
    )
    .await;
}

pub async fn permits() {
    let working = Workload {
        work_micros: 5000,
        ..Workload::contended(64)
    };
    let workloads = [
        ("256 tasks, distinct names", Workload::distinct(256)),
        ("3 × 64 tasks, one name", Workload::contended(64)),
        ("the same, with 5 ms of work", working),
    ];
    let workloads = workloads.map(|(title, workload)| (title.to_owned(), workload.kind("permits")));
    table(
        Topology::Single,
        "Eight permits, on loopback",
        workloads,
        &[Peer::Ours, Peer::Redisson],
    )
    .await;
}

/// rlock and the floor do not support a cluster.
pub async fn cluster() {
    let workloads = [(
        "256 tasks, distinct names".to_owned(),
        Workload::distinct(256),
    )];
    table(
        Topology::Cluster,
        "On a cluster of six nodes",
        workloads,
        &[Peer::Ours, Peer::Rslock, Peer::Redisson],
    )
    .await;
}

async fn table(
    topology: Topology,
    title: &str,
    workloads: impl IntoIterator<Item = (String, Workload)>,
    peers: &[Peer],
) -> Vec<Row> {
    let (mut runner, mut rows) = (Runner::start(topology).await, Vec::new());
    heading(
        title,
        &format!("Workload | Library | {COLUMNS} | Least share | Note"),
    );
    for (title, workload) in workloads {
        let samples = runner.compare(&workload, peers).await;
        let correct = peers
            .iter()
            .zip(&samples)
            .filter(|(_, samples)| samples.iter().all(Sample::is_correct));
        let rates: Vec<_> = correct
            .map(|(peer, samples)| (*peer, median(samples.iter().map(Sample::rate))))
            .collect();
        let best_peer = rates
            .iter()
            .skip(1)
            .filter(|(peer, _)| *peer != Peer::Floor)
            .map(|(_, rate)| *rate)
            .fold(0.0, f64::max);
        for (peer, samples) in peers.iter().zip(&samples) {
            let mut notes = Vec::new();
            if *peer == Peer::Ours {
                notes.push(format!(
                    "**{:.2}×** the best library",
                    rates[0].1 / best_peer
                ));
            }
            if workload.work_micros > 0 {
                notes.push(format!(
                    "in use {:.0}%",
                    median(samples.iter().map(|sample| sample.held as f64
                        / sample.seconds
                        / 1e7
                        / f64::from(workload.capacity())))
                ));
            }
            if !samples.iter().all(Sample::is_correct) {
                let (keys, faults) = samples.iter().fold((0, 0), |most, sample| {
                    (sample.keys_left.max(most.0), sample.faults.max(most.1))
                });
                notes.push(format!(
                    "not counted: up to {keys} keys left and {faults} errors"
                ));
            }
            let share = (workload.clients > 1).then(|| {
                format!(
                    "{:.0}%",
                    100.0 * median(samples.iter().map(Sample::smallest_share))
                )
            });
            let title = if *peer == Peer::Ours { &title } else { "" };
            println!(
                "| {title} | {peer} | {} | {} | {} |",
                cells(samples),
                share.unwrap_or_default(),
                notes.join("; ")
            );
        }
        rows.push((title, rates));
    }
    rows
}
