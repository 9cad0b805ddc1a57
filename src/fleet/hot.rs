//! The names that were waited for most, lately. The waits are sampled, and only a few names are kept.

use std::cmp::Reverse;
use std::time::Duration;

use ahash::HashMap;
use tokio::time::Instant;

use super::report::Hot;
use crate::name::LockName;

const MAX_NAMES: usize = 64;
/// Of those, this many are chosen by the last interval alone, so that a newly hot name can get in.
const NEWCOMERS: usize = 16;
pub(super) const INTERVALS: usize = 24;
pub(super) const INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct HotNames {
    /// The milliseconds waited in each interval, the oldest first.
    names: HashMap<LockName, [u64; INTERVALS]>,
    /// When the last interval began.
    began: Instant,
}

fn total(waited: &[u64; INTERVALS]) -> u64 {
    waited.iter().sum()
}

impl HotNames {
    pub(super) fn new() -> Self {
        Self {
            names: HashMap::default(),
            began: Instant::now(),
        }
    }

    /// Drops the intervals that are too old, and the names that have nothing left.
    fn advance(&mut self) {
        let passed = (self.began.elapsed().as_secs() / INTERVAL.as_secs()) as u32;
        if passed == 0 {
            return;
        }
        self.began += INTERVAL * passed;
        let dropped = INTERVALS.min(passed as usize);
        self.names.retain(|_, waited| {
            waited[..dropped].fill(0);
            waited.rotate_left(dropped);
            total(waited) > 0
        });
    }

    /// Adds one sample: how long each name has been waited for since the last.
    pub(super) fn add(&mut self, sample: impl IntoIterator<Item = (LockName, Duration)>) {
        self.advance();
        for (name, waited) in sample {
            self.names.entry(name).or_default()[INTERVALS - 1] += waited.as_millis() as u64;
        }
        if self.names.len() > MAX_NAMES {
            let mut names = Vec::from_iter(std::mem::take(&mut self.names));
            names.select_nth_unstable_by_key(NEWCOMERS, |(_, waited)| {
                Reverse(waited[INTERVALS - 1])
            });
            names[NEWCOMERS..].select_nth_unstable_by_key(MAX_NAMES - NEWCOMERS, |(_, waited)| {
                Reverse(total(waited))
            });
            self.names = names.into_iter().take(MAX_NAMES).collect();
        }
    }

    pub(super) fn list(&mut self) -> Vec<Hot> {
        self.advance();
        let hot = |(name, waited): (&LockName, &[u64; INTERVALS])| Hot {
            name: name.to_string(),
            waited_ms: waited.to_vec(),
        };
        self.names.iter().map(hot).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_hot_name_stays_among_a_million_others_and_then_ages_out() {
        let (mut names, tick) = (HotNames::new(), Duration::from_millis(100));
        for round in 0..1000 {
            let others = (0..1000).map(|index| (format!("{round}:{index}").into(), tick));
            names.add(others.chain([("hot".into(), 2 * tick)]));
            assert!(names.names.capacity() <= 2 * MAX_NAMES);
        }
        tokio::time::advance(2 * INTERVAL).await;
        let list = names.list();
        let hot = list.iter().find(|hot| hot.name == "hot").unwrap();
        assert_eq!(hot.waited_ms[INTERVALS - 3..], [200_000, 0, 0]);

        tokio::time::advance(INTERVAL * INTERVALS as u32).await;
        assert!(names.list().is_empty());
    }
}
