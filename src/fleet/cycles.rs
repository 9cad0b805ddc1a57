//! Cycles of waits: each member holds a name that the one before it waits for.

use ahash::HashMap;
use serde::Serialize;

use super::report::{Blocked, Process, Report};
use super::view::{Party, kind_and_name};

const MAX_CYCLES: usize = 10;

#[derive(Serialize)]
pub(super) struct Member {
    #[serde(flatten)]
    pub(super) party: Party,
    /// What the member before it waits for.
    pub(super) holds: String,
    pub(super) waits_for: String,
    /// Its process's client id, and its number there.
    #[serde(skip)]
    pub(super) id: (String, u64),
}

struct Graph<'a> {
    waits: Vec<(&'a Process, &'a Blocked)>,
    /// For each name, the waits of the parties that hold it.
    waits_of_holders: HashMap<&'a str, Vec<usize>>,
    /// False for a wait that will be served once those in its way have been.
    is_stuck: Vec<bool>,
}

impl Graph<'_> {
    fn id(&self, wait: usize) -> (&str, u64) {
        let (process, blocked) = self.waits[wait];
        (&process.client, blocked.party)
    }

    /// The waits that keep this one waiting.
    fn blockers(&self, wait: usize) -> Vec<usize> {
        let blocked = self.waits[wait].1;
        let mut blockers = self
            .waits_of_holders
            .get(&*blocked.waits_for)
            .cloned()
            .unwrap_or_default();
        blockers.retain(|blocker| self.is_stuck[*blocker]);
        // A holder of a permit that is not itself stuck will make room.
        let permits = |&blocker: &usize| {
            let holds = self.waits[blocker].1.holds.iter();
            (
                self.id(blocker),
                holds.filter(|name| **name == blocked.waits_for).count(),
            )
        };
        let stuck_permits = || {
            blockers
                .iter()
                .map(permits)
                .collect::<HashMap<_, _>>()
                .values()
                .sum::<usize>()
        };
        if blocked
            .caller
            .limit
            .is_some_and(|limit| stuck_permits() < limit as usize)
        {
            return Vec::new();
        }
        // One branch of a party may well wait for another.
        blockers.retain(|blocker| self.id(*blocker) != self.id(wait));
        blockers
    }

    /// Leaves only the waits that have a stuck wait in their way.
    fn rule_out_the_served(&mut self) {
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for wait in 0..self.waits.len() {
                if self.is_stuck[wait] && self.blockers(wait).is_empty() {
                    (self.is_stuck[wait], has_changed) = (false, true);
                }
            }
        }
    }

    /// A depth-first search from `start` that skips what is `visited`. Returns the first cycle that it meets.
    fn find_cycle(&self, start: usize, visited: &mut [bool]) -> Option<Vec<usize>> {
        visited[start] = true;
        let mut path = vec![(start, self.blockers(start))];
        while let Some((_, blockers)) = path.last_mut() {
            let Some(next) = blockers.pop() else {
                path.pop();
                continue;
            };
            if !std::mem::replace(&mut visited[next], true) {
                path.push((next, self.blockers(next)));
            } else if let Some(at) = path.iter().position(|(wait, _)| *wait == next) {
                return Some(path[at..].iter().map(|(wait, _)| *wait).collect());
            }
        }
        None
    }

    fn members(&self, cycle: &[usize]) -> Vec<Member> {
        let name = |wait: usize| {
            kind_and_name(&(&self.waits[wait].1.waits_for).into())
                .1
                .to_owned()
        };
        let before = cycle.iter().cycle().skip(cycle.len() - 1);
        let member = |(&wait, &before): (&usize, &usize)| {
            let (process, blocked) = self.waits[wait];
            Member {
                party: Party::new(process, &blocked.caller),
                holds: name(before),
                waits_for: name(wait),
                id: (process.client.clone(), blocked.party),
            }
        };
        cycle.iter().zip(before).map(member).collect()
    }
}

/// Some cycles that share no wait. There is at least one if the reports have any.
pub(super) fn find(reports: &[Report]) -> Vec<Vec<Member>> {
    let mut waits = Vec::new();
    for report in reports {
        waits.extend(
            report
                .blocked
                .iter()
                .map(|blocked| (&report.process, blocked)),
        );
    }
    // Every process then finds the same cycles.
    waits.sort_by_key(|(process, blocked)| (&process.client, blocked.party));
    let mut waits_of_holders: HashMap<&str, Vec<usize>> = HashMap::default();
    for (wait, (_, blocked)) in waits.iter().enumerate() {
        for name in &blocked.holds {
            waits_of_holders.entry(name).or_default().push(wait);
        }
    }
    let mut visited = vec![false; waits.len()];
    let is_stuck = vec![true; waits.len()];
    let mut graph = Graph {
        waits,
        waits_of_holders,
        is_stuck,
    };
    graph.rule_out_the_served();
    let mut cycles = Vec::new();
    for start in 0..visited.len() {
        if !visited[start] && cycles.len() < MAX_CYCLES {
            cycles.extend(
                graph
                    .find_cycle(start, &mut visited)
                    .map(|cycle| graph.members(&cycle)),
            );
        }
    }
    cycles
}
