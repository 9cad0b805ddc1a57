//! A deterministic simulation: several processes, each with a real engine and real layers, share
//! model servers on tokio's paused clock. A seed decides the work and the faults, and one seed
//! always gives one trace.
//!
//! `integration/simulate` runs other seeds than the usual ones.

mod checker;
mod jobs;
mod link;
mod order;
mod server;
mod work;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else {
        return 0..2000;
    };
    let (start, end) = text
        .split_once("..")
        .expect("SEEDS is a range, such as 7..8");
    start.trim().parse().unwrap()..end.trim().parse().unwrap()
}

#[test]
fn every_seed_keeps_the_promises() {
    for seed in seeds() {
        let failure = match catch_unwind(|| world::simulate(seed)) {
            Ok(report) if report.violations.is_empty() => continue,
            Ok(report) => format!(
                "{}\n{}",
                report.trace.join("\n"),
                report.violations.join("\n")
            ),
            Err(_) => "it panicked".to_owned(),
        };
        panic!(
            "{failure}\nthe simulation failed: run it again with SEEDS={seed}..{}",
            seed + 1
        );
    }
}

#[test]
fn one_seed_gives_one_trace() {
    for seed in 0..100 {
        let (first, second) = (world::simulate(seed).trace, world::simulate(seed).trace);
        assert!(first.len() > 10);
        assert_eq!(first, second, "seed {seed}");
    }
}
