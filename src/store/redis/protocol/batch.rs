//! Group commit: the calls that are ready together, as one pipeline.
//!
//! A batch is its bare releases, then its script calls and fetches, then a `WAIT` if replicas are to
//! acknowledge them, and last a `PING`.

use std::collections::VecDeque;
use std::time::Duration;

use ahash::{HashMap, HashSet, RandomState};
use deadpool_redis::redis::cluster_routing::Slot;
use deadpool_redis::redis::{self, Pipeline};

use super::call::{Call, Packing};
use super::layout::Layout;
use super::script::{self, Header};
use super::{fetch, release};
use crate::kind::Kind;
use crate::store::redis::keys::Keys;
use crate::store::{BATCH_SIZE, LineUse, Op};

/// The most bytes in a batch, unless it is one call. They take 10 ms at 100 Mbit/s.
const MAX_BYTES: usize = 128 * 1024;

/// How many of these calls, from the first on, fit in one batch.
pub(crate) fn fitting(calls: &[Call]) -> usize {
    let mut bytes = 0;
    let fits = |call: &&Call| {
        bytes += call.bytes();
        bytes <= MAX_BYTES
    };
    calls
        .iter()
        .take(BATCH_SIZE)
        .take_while(fits)
        .count()
        .max(1)
        .min(calls.len())
}

/// The commands of one script call, or one fetch.
pub(crate) struct Group {
    pub(crate) calls: Vec<Call>,
    pub(crate) is_fetch: bool,
    /// An `ASKING` comes before it.
    pub(crate) asking: bool,
}

pub(crate) struct Batch {
    pub(crate) releases: Vec<Call>,
    pub(crate) groups: Vec<Group>,
    pub(crate) layout: Layout,
    /// How many replicas its `WAIT` asks for. With zero it has none.
    pub(crate) wait_for: usize,
    /// What its `PING` echoes. If that reply is in its place, no earlier one was lost.
    pub(crate) echo: u64,
    pub(crate) bytes: usize,
    /// Hashes of the names in `groups`.
    scripted: HashSet<u64>,
}

impl Batch {
    pub(crate) fn len(&self) -> usize {
        self.releases.len()
            + self
                .groups
                .iter()
                .map(|group| group.calls.len())
                .sum::<usize>()
    }

    pub(crate) fn into_calls(self) -> impl Iterator<Item = Call> {
        self.releases
            .into_iter()
            .chain(self.groups.into_iter().flat_map(|group| group.calls))
    }
}

/// What the state of the master asks of a batch.
pub(crate) struct Terms {
    /// How many replicas to wait for, and for how long.
    pub(crate) wait_for: usize,
    pub(crate) ack_time: Duration,
    /// A renewal puts back a lease that the server lacks.
    pub(crate) restores: bool,
    /// A release may pass its lock to the head of the line.
    pub(crate) offers: bool,
}

/// Makes the batches of one connection.
pub(crate) struct Packer {
    pub(crate) layout: Layout,
    /// The server may lack the script.
    pub(crate) load: bool,
    echo: u64,
    hasher: RandomState,
}

impl Packer {
    pub(crate) fn new(layout: Layout) -> Self {
        Self {
            layout,
            load: false,
            echo: 0,
            hasher: RandomState::new(),
        }
    }

    pub(crate) fn pack(
        &mut self,
        keys: &Keys,
        mut calls: Vec<Call>,
        terms: &Terms,
        in_flight: &VecDeque<Batch>,
    ) -> (Batch, Pipeline) {
        let layout = self.layout;
        let bytes = calls.iter().map(Call::bytes).sum();
        let wait_for = if calls.iter().any(Call::is_promise) {
            terms.wait_for
        } else {
            0
        };
        let (releases, scripted) = self.take_releases(&mut calls, in_flight);
        let mut pipeline = Pipeline::with_capacity(2 * releases.len() + 3);
        release::encode(
            &mut pipeline,
            keys,
            layout,
            releases.iter().map(|call| &call.command),
        );
        let mut groups = Vec::new();
        for (slot, mut calls) in self.split(keys, calls) {
            let asking = calls.iter().any(|call| call.asking);
            if asking {
                pipeline.add_command(redis::cmd("ASKING"));
            }
            let fetch = calls
                .first()
                .filter(|call| matches!(call.command.op, Op::Fetch { .. }));
            let is_fetch = fetch.is_some();
            if let Some(call) = fetch {
                pipeline.add_command(fetch::encode(keys, call));
            } else {
                let header = Header {
                    keys,
                    layout,
                    slot,
                    tail: gather_tail(&mut calls),
                    load: std::mem::take(&mut self.load),
                    restores: terms.restores,
                    offers: terms.offers,
                };
                pipeline.add_command(script::encode(&header, &calls));
            }
            groups.push(Group {
                calls,
                is_fetch,
                asking,
            });
        }
        if wait_for > 0 {
            pipeline
                .cmd("WAIT")
                .arg(wait_for)
                .arg(terms.ack_time.as_millis() as u64);
        }
        self.echo += 1;
        pipeline.cmd("PING").arg(self.echo);
        (
            Batch {
                releases,
                groups,
                layout,
                wait_for,
                echo: self.echo,
                bytes,
                scripted,
            },
            pipeline,
        )
    }

    /// Takes out the releases that need no script, and returns the other calls' names too.
    ///
    /// A release must not overtake a script call on the same name, which may be refused and resent.
    fn take_releases(
        &self,
        calls: &mut Vec<Call>,
        in_flight: &VecDeque<Batch>,
    ) -> (Vec<Call>, HashSet<u64>) {
        let mut scripted = HashSet::with_capacity_and_hasher(calls.len(), Default::default());
        let releases = extract(calls, |call| {
            let name = self.hasher.hash_one(&call.command.name);
            let leaves = release::applies(&call.command, self.layout)
                && !call.asking
                && !scripted.contains(&name)
                && !in_flight.iter().any(|batch| batch.scripted.contains(&name));
            if !leaves {
                scripted.insert(name);
            }
            leaves
        });
        (releases, scripted)
    }

    /// Splits by slot and by weight, keeping the order within each slot.
    fn split(&self, keys: &Keys, calls: Vec<Call>) -> Vec<(Option<Slot>, Vec<Call>)> {
        if self.layout == Layout::Whole
            && (1..=BATCH_SIZE).contains(&calls.iter().map(Call::weight).sum())
        {
            return vec![(None, calls)];
        }
        let mut groups: Vec<(Option<Slot>, Vec<Call>)> = Vec::new();
        // For each slot, the group that is being filled and the room left in it.
        let mut open: HashMap<Option<Slot>, (usize, usize)> = HashMap::default();
        for call in calls {
            let slot = (self.layout != Layout::Whole).then(|| keys.slot(&call.command.name));
            let weight = if call.packing == Packing::Shared {
                call.weight()
            } else {
                usize::MAX
            };
            let (index, room) = open.entry(slot).or_default();
            if weight > *room {
                *index = groups.len();
                *room = BATCH_SIZE;
                groups.push((slot, Vec::new()));
            }
            *room = room.saturating_sub(weight);
            groups[*index].1.push(call);
        }
        groups
    }
}

/// Moves to the end each plain acquire that skips the line and is the last command on its name, and counts them.
fn gather_tail(calls: &mut Vec<Call>) -> usize {
    let is_plain_acquire = |call: &Call| {
        matches!(call.command.op, Op::Acquire(LineUse::Skip)) && call.command.kind == Kind::Plain
    };
    if let [only] = &calls[..] {
        return usize::from(is_plain_acquire(only));
    }
    let mut later = HashSet::with_capacity_and_hasher(calls.len(), Default::default());
    let mut moves: Vec<bool> = calls
        .iter()
        .rev()
        .map(|call| later.insert(call.command.name.as_str()) && is_plain_acquire(call))
        .collect();
    let tail = extract(calls, |_| moves.pop() == Some(true));
    let count = tail.len();
    calls.extend(tail);
    count
}

fn extract(calls: &mut Vec<Call>, chosen: impl FnMut(&mut Call) -> bool) -> Vec<Call> {
    let mut taken = Vec::with_capacity(calls.len());
    taken.extend(calls.extract_if(.., chosen));
    taken
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Command, Reply};

    fn records(sizes: &[usize]) -> Vec<Call> {
        let record = |size: &usize| Command::on("x".into(), Op::Record(vec![0; *size].into()));
        sizes
            .iter()
            .map(|size| Call::new(record(size), Reply::Nobody))
            .collect()
    }

    #[test]
    fn a_batch_is_capped_by_count_and_by_bytes_but_never_empty() {
        assert_eq!(fitting(&records(&[0; 2 * BATCH_SIZE])), BATCH_SIZE);
        assert_eq!(fitting(&records(&[MAX_BYTES / 4; 8])), 3);
        assert_eq!(fitting(&records(&[2 * MAX_BYTES, 0])), 1);
        assert_eq!(fitting(&[]), 0);
    }
}
