//! What one run measured, and medians over runs.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Sample {
    /// For each client, the cycles that ended within the run's time.
    pub cycles: Vec<u64>,
    /// All cycles, those that ended later included.
    pub total: u64,
    /// The median, the 99th percentile and the longest wait, in nanoseconds.
    pub waits: [u64; 3],
    /// Nanoseconds spent under the lock.
    pub held: u64,
    /// Errors, and times that two held one lock.
    pub faults: u64,
    pub memory: u64,
    pub seconds: f64,
    pub redis_micros: f64,
    pub keys_left: usize,
}

impl Sample {
    /// One run of several processes. Its quantiles are the medians of theirs.
    pub fn merge(parts: &[Self]) -> Self {
        let sum = |field: fn(&Self) -> u64| parts.iter().map(field).sum();
        let quantile =
            |index: usize| median(parts.iter().map(|part| part.waits[index] as f64)) as u64;
        let longest = parts.iter().map(|part| part.waits[2]).max().unwrap_or(0);
        Self {
            cycles: parts
                .iter()
                .flat_map(|part| &part.cycles)
                .copied()
                .collect(),
            total: sum(|part| part.total),
            waits: [quantile(0), quantile(1), longest],
            held: sum(|part| part.held),
            faults: sum(|part| part.faults),
            memory: sum(|part| part.memory),
            ..Self::default()
        }
    }

    pub fn rate(&self) -> f64 {
        self.cycles.iter().sum::<u64>() as f64 / self.seconds
    }

    pub fn redis_micros_each(&self) -> f64 {
        self.redis_micros / self.total.max(1) as f64
    }

    pub fn smallest_share(&self) -> f64 {
        *self.cycles.iter().min().unwrap_or(&0) as f64
            / self.cycles.iter().sum::<u64>().max(1) as f64
    }

    pub fn is_correct(&self) -> bool {
        self.faults == 0 && self.keys_left == 0
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// A median, with the lowest and the highest beside it.
pub fn spread(values: impl IntoIterator<Item = f64>, show: fn(f64) -> String) -> String {
    let values: Vec<_> = values.into_iter().collect();
    let [low, high] =
        [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick).unwrap_or_default());
    format!("{} ({}–{})", show(median(values)), show(low), show(high))
}

pub fn count(value: f64) -> String {
    match value {
        ..1e3 => format!("{value:.0}"),
        ..1e5 => format!("{:.1}k", value / 1e3),
        _ => format!("{:.0}k", value / 1e3),
    }
}

pub fn millis(nanos: f64) -> String {
    let millis = nanos / 1e6;
    format!("{millis:.*}", if millis < 10.0 { 2 } else { 0 })
}

/// Counts durations to within 3%, in a fixed space, so that it does not show in a peer's memory.
pub struct Histogram(Vec<AtomicU64>, AtomicU64);

impl Histogram {
    pub fn new() -> Self {
        Self(
            (0..64 * 32).map(|_| AtomicU64::new(0)).collect(),
            AtomicU64::new(0),
        )
    }

    pub fn record(&self, nanos: u64) {
        let nanos = nanos.max(32);
        let shift = nanos.ilog2() - 5;
        self.0[shift as usize * 32 + (nanos >> shift) as usize - 32].fetch_add(1, Relaxed);
        if nanos > self.1.load(Relaxed) {
            self.1.fetch_max(nanos, Relaxed);
        }
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|count| count.load(Relaxed)).sum()
    }

    pub fn summary(&self) -> [u64; 3] {
        let quantile = |share: f64| {
            let (rank, mut seen) = ((self.total() as f64 * share) as u64, 0);
            let bucket = self.0.iter().position(|count| {
                seen += count.load(Relaxed);
                seen > rank
            });
            bucket.map_or(0, |bucket| (32 + bucket as u64 % 32) << (bucket / 32))
        };
        [quantile(0.5), quantile(0.99), self.1.load(Relaxed)]
    }
}
