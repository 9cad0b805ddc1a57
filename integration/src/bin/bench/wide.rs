//! This crate's other features and topologies, on their own.

use integration::deployment::Topology;

use crate::runner::{COLUMNS, Runner, cells, heading, setting};
use crate::sample::{Sample, count, median};
use crate::workload::{Action, Names, Payload, Peer, Route, Workload};

pub async fn features() {
    let base = || Workload::distinct(256);
    let mut rows = Vec::new();
    let mut add = |title: String, workload: Workload| rows.push((title, workload, Peer::Ours));
    for tasks in [1, 16, 256, 2560] {
        add(
            format!("distinct names, tasks: {tasks}"),
            Workload::distinct(tasks),
        );
    }
    for tasks in [1, 16, 256, 2560] {
        add(
            format!("one name, tasks: 3 × {tasks}"),
            Workload::contended(tasks),
        );
    }
    add(
        "512-byte names".to_owned(),
        Workload {
            name_len: 512,
            ..base()
        },
    );
    for (title, names) in [("uniform", Names::Uniform), ("skewed", Names::Skewed)] {
        add(
            format!("3 × 85 tasks, 10,000 {title} ids"),
            Workload {
                names,
                ..Workload::contended(85)
            },
        );
    }
    for size in [2, 64] {
        add(
            format!("sets of {size}"),
            Workload {
                action: Action::Set(size),
                ..base()
            },
        );
    }
    add(
        "a lock and ten re-entries".to_owned(),
        Workload {
            action: Action::Reenter,
            ..base()
        },
    );
    for (kind, tasks) in ["fair", "read", "write"]
        .into_iter()
        .flat_map(|kind| [(kind, 5), (kind, 500)])
    {
        add(
            format!("{kind}: {} tasks in two clients, one name", 2 * tasks),
            Workload {
                clients: 2,
                ..Workload::contended(tasks).kind(kind)
            },
        );
    }
    add(
        "`run`, distinct names".to_owned(),
        Workload {
            action: Action::Run,
            ..base()
        },
    );
    add(
        "permits, distinct names, tasks: 2560".to_owned(),
        Workload::distinct(2560).kind("permits"),
    );
    add(
        "permits, one name, tasks: 3 × 640".to_owned(),
        Workload::contended(640).kind("permits"),
    );
    rows.push((
        "in memory, distinct names".to_owned(),
        base(),
        Peer::Embedded,
    ));
    rows.push((
        "in memory, one name".to_owned(),
        Workload {
            names: Names::One,
            ..base()
        },
        Peer::Embedded,
    ));

    let mut runner = Runner::start(Topology::Single).await;
    heading(
        "Other features, on loopback, with 256 tasks unless said",
        &format!("Workload | {COLUMNS}"),
    );
    for (title, workload, peer) in rows {
        println!(
            "| {title} | {} |",
            cells(&runner.compare(&workload, &[peer]).await[0])
        );
    }
}

/// Each way in that carries a body or a result, at three sizes and at ten times the load.
pub async fn payloads() {
    use Payload::{Bytes, Grpc, Json};
    use Route::{Extracted, First, Locked, Replay, Webhook};

    let actions = |size: usize| {
        let request = |route: Route, payload: Payload| Action::Request(route, payload, size);
        let once = |is_stored: bool| Action::Once { is_stored, size };
        [
            ("layer, named from JSON", request(Locked, Json)),
            ("`Locked<Json<_>>`", request(Extracted, Json)),
            ("layer, gRPC", request(Locked, Grpc)),
            ("idempotency, first request", request(First, Bytes)),
            ("the same, JSON", request(First, Json)),
            ("the same, gRPC", request(First, Grpc)),
            ("idempotency, replay", request(Replay, Bytes)),
            ("signed webhook, first delivery", request(Webhook, Json)),
            ("`once`, first call", once(false)),
            ("`once`, stored result", once(true)),
        ]
    };
    // The largest leaves room for JSON's brackets under the limit on a response.
    let columns = [(200, 16), (200, 160), (64 << 10, 16), (1_000_000, 16)];
    let mut runner = Runner::start(Topology::Single).await;
    heading(
        "Bodies and results: calls a second, and Redis µs for each",
        "Interface | 200 B | 200 B, 160 tasks | 64 KiB | 1 MB",
    );
    for (row, (title, _)) in actions(0).into_iter().enumerate() {
        print!("| {title} |");
        for (size, tasks) in columns {
            let workload = Workload {
                action: actions(size)[row].1,
                ..Workload::distinct(tasks)
            };
            let samples = runner.compare(&workload, &[Peer::Ours]).await.remove(0);
            let rate = median(samples.iter().map(Sample::rate));
            let redis = median(samples.iter().map(Sample::redis_micros_each));
            print!(" {} ({redis:.0}) |", count(rate));
        }
        println!();
    }
}

pub async fn topologies() {
    let mut single = Runner::start(Topology::Single).await;
    heading(
        "Topologies, with replica acknowledgement",
        &format!("Topology | Workload | {COLUMNS} | Of one server | Of unacknowledged"),
    );
    for topology in Topology::ALL.into_iter().skip(1) {
        let mut runner = Runner::start(topology).await;
        for (title, workload) in [
            ("256 tasks, distinct names", Workload::distinct(256)),
            ("3 × 64 tasks, one name", Workload::contended(64)),
        ] {
            let (mut samples, mut ratios) = (Vec::<Sample>::new(), Vec::<[f64; 2]>::new());
            for _ in 0..setting("BENCH_ROUNDS", 5) {
                let millis = setting("BENCH_MILLIS", 1000);
                let sample = runner.sample(&workload, Peer::Ours, millis).await;
                let others = [
                    single.sample(&workload, Peer::Ours, millis).await,
                    runner.sample(&workload, Peer::Unacknowledged, millis).await,
                ];
                ratios.push(others.map(|other| 100.0 * sample.rate() / other.rate()));
                samples.push(sample);
            }
            let [alone, unacknowledged] =
                [0, 1].map(|column| median(ratios.iter().map(|row| row[column])));
            println!(
                "| {topology} | {title} | {} | {alone:.0}% | {unacknowledged:.0}% |",
                cells(&samples)
            );
        }
    }
}
