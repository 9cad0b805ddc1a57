//! `replica` under wrk, with each route against one that has no layer.

use std::process::Command;

use integration::deployment::Topology;
use integration::replica::Replica;

use crate::runner::{Runner, heading, setting};
use crate::sample::{count, median, spread};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bin/bench/requests.lua");

/// Requests a second. In `line`, `#` stands for an id: one of `ids`, in turn.
fn wrk(port: u16, line: &str, ids: u32) -> f64 {
    let mut command = Command::new("wrk");
    command.args([
        "-t1",
        "-c256",
        "-d1s",
        "-s",
        SCRIPT,
        &format!("http://127.0.0.1:{port}"),
        "--",
    ]);
    let output = command
        .args(line.split(' '))
        .arg(ids.to_string())
        .output()
        .expect("wrk runs; integration/bench installs it");
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        !report.contains("Non-2xx") && !report.contains("Socket errors"),
        "{report}"
    );
    report
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok())
        .expect("wrk reports a rate")
}

pub async fn run() {
    const MANY: u32 = 20_000;
    let runner = Runner::start(Topology::Single).await;
    let program = std::env::current_exe()
        .expect("this program's path")
        .with_file_name("replica");
    let replica = Replica::start(program, &runner.deployment.url(), &[]).await;
    heading(
        "HTTP, by wrk with 256 connections",
        "Route | Requests/s (range) | Of a route with no layer",
    );
    for (title, line, ids) in [
        ("layer, distinct names", "POST /layer/#", MANY),
        ("layer, one name", "POST /layer/#", 1),
        ("extractor, distinct names", "POST /extract/#", MANY),
        ("extractor, one name", "POST /extract/#", 1),
        ("`scope`, taking no lock", "POST /scope/#", MANY),
        ("a layer that does nothing", "POST /identity/#", MANY),
        ("header name", "POST /header", MANY),
        ("closure name", "POST /closure/#", MANY),
        ("layer and extractor, one lock", "POST /nested/#", MANY),
        ("two names", "POST /pair/#/x#", MANY),
        ("permits, distinct names", "POST /permits/8/#", MANY),
        ("`once`, nearly all stored", "POST /once/#", 1000),
        ("stream", "GET /stream/#", MANY),
        ("idempotency, nearly all replays", "POST /pay", 1000),
    ] {
        let (mut rates, mut ratios) = (Vec::new(), Vec::new());
        for _ in 0..setting("BENCH_ROUNDS", 5) {
            let (plain, rate) = (
                wrk(replica.client.port, "POST /plain/#", ids),
                wrk(replica.client.port, line, ids),
            );
            rates.push(rate);
            ratios.push(rate / plain);
            assert_eq!(runner.sweep().await, 0);
        }
        println!(
            "| {title} | {} | {:.0}% |",
            spread(rates, count),
            100.0 * median(ratios)
        );
    }
}
