//! What the periodic job and the leader of some replicas did, and what must be true of it.

use serde::{Deserialize, Serialize};

/// A line that `replica` prints with `PRINT_JOBS=1`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Event {
    /// When it was printed, in Unix microseconds.
    pub time: u64,
    /// The tick that ran, in Unix milliseconds. Without one, this is a leader's sign of life.
    pub tick: Option<u64>,
    /// The token of the job's lock.
    pub fence: i64,
}

/// Each pair of successive ticks that is not one period apart. The events are in the order of time.
pub fn irregular_ticks(events: &[Event], period_ms: u64) -> Vec<[Event; 2]> {
    let ticks: Vec<_> = events.iter().filter(|event| event.tick.is_some()).collect();
    let pairs = ticks.windows(2).map(|pair| [*pair[0], *pair[1]]);
    pairs
        .filter(|[first, second]| first.tick.map(|tick| tick + period_ms) != second.tick)
        .collect()
}

/// The last sign of life of a leader and the first of the next, each time that the leader changes.
pub fn successions(events: &[Event]) -> Vec<[Event; 2]> {
    let signs: Vec<_> = events.iter().filter(|event| event.tick.is_none()).collect();
    let pairs = signs.windows(2).map(|pair| [*pair[0], *pair[1]]);
    pairs
        .filter(|[first, second]| first.fence != second.fence)
        .collect()
}
