//! Warnings about waits that have passed a second, and about cycles among them.

use std::time::Duration;

use ahash::{HashMap, HashSet};
use tokio::time::{Instant, timeout};

use super::cycles::{self, Member};
use super::process::{ANSWER_TIME, Fleet, describe};
use super::report::Question;
use super::view::{ByName, about, inspect_all};
use crate::engine::{Engine, Presence};
use crate::name::LockName;

pub(super) const SLOW: Duration = Duration::from_secs(1);
/// One round of warnings has at most this many, and the next comes no sooner than [`ROUND`] later.
const MAX_WARNINGS: usize = 3;
const ROUND: Duration = Duration::from_secs(1);
/// Every process answers each round, so in a large fleet the rounds are further apart.
const ROUND_FOR_EACH_PROCESS: Duration = Duration::from_millis(200);

/// The waits that have become slow since the last round of warnings.
#[derive(Default)]
pub(super) struct SlowWaits {
    /// One for each of a few names.
    waits: Vec<(LockName, Presence)>,
    left_out: usize,
    /// The parties of all of them.
    parties: HashSet<u64>,
    next_round: Option<Instant>,
    /// The members of the cycles that the last round found, and when each cycle was first found.
    known_cycles: HashMap<Vec<(String, u64)>, Instant>,
}

impl SlowWaits {
    pub(super) fn add(&mut self, name: &LockName, wait: &Presence) {
        self.parties.insert(wait.taker.party);
        if self.waits.len() < MAX_WARNINGS && self.waits.iter().all(|(other, _)| other != name) {
            self.waits.push((name.clone(), wait.clone()));
        } else {
            self.left_out += 1;
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waits.is_empty()
    }

    /// Logs them, if a round is due.
    pub(super) async fn warn(&mut self, fleet: &Fleet, engine: &Engine) {
        if self.is_empty() || Some(Instant::now()) < self.next_round {
            return;
        }
        let (start, parties) = (Instant::now(), std::mem::take(&mut self.parties));
        let (names, waits): (Vec<_>, Vec<_>) = self
            .waits
            .drain(..)
            .map(|(name, wait)| (name, describe(&wait)))
            .unzip();
        let question = Question {
            // Only a waiter that holds something can have closed a cycle.
            blocked: !engine.holds_of(|party| parties.contains(&party)).is_empty(),
            ..about(&names)
        };
        let (infos, reports) = tokio::join!(
            timeout(ANSWER_TIME, inspect_all(engine, &names)),
            fleet.ask(engine, question, usize::MAX)
        );
        let processes = (reports.all.len() + reports.silent) as u32;
        self.next_round = Some(start + ROUND.max(ROUND_FOR_EACH_PROCESS * processes));
        let infos = infos.ok().and_then(Result::ok);
        let by_name = ByName::new(&reports.all);
        for (index, (name, wait)) in names.iter().zip(waits).enumerate() {
            let activity =
                by_name.activity(name, infos.as_ref().and_then(|infos| infos[index].as_ref()));
            let holder = match (activity.held_by.first(), engine.readiness()) {
                (Some(holder), _) => holder.to_string(),
                (None, Err(error)) => format!("unknown: {}", error.for_operator()),
                (None, Ok(())) => "nobody at the moment".to_owned(),
            };
            tracing::warn!(
                name = activity.name,
                kind = activity.kind,
                holder,
                waiter = wait.label,
                request_id = wait.request_id,
                waiting = activity.waiting,
                other_slow_waits = std::mem::take(&mut self.left_out),
                "a wait for a lock has passed a second"
            );
        }
        self.warn_of_cycles(fleet, cycles::find(&reports.all));
    }

    /// Logs the new cycles that have a member in this process.
    fn warn_of_cycles(&mut self, fleet: &Fleet, cycles: Vec<Vec<Member>>) {
        let known = std::mem::take(&mut self.known_cycles);
        for cycle in cycles {
            let mut ids = Vec::from_iter(cycle.iter().map(|member| member.id.clone()));
            ids.sort_unstable();
            // The same tasks may deadlock again, and then their waits are younger than the old finding.
            let youngest = cycle
                .iter()
                .filter_map(|member| member.party.waited_ms)
                .min();
            let found = known
                .get(&ids)
                .copied()
                .filter(|found| Some(found.elapsed().as_millis() as u64) <= youngest);
            if found.is_none() && ids.iter().any(|(client, _)| *client == fleet.client) {
                let member = |Member {
                                  party,
                                  holds,
                                  waits_for,
                                  ..
                              }: &Member| {
                    format!("holding `{holds}` and waiting for `{waits_for}`: {party}")
                };
                let members = Vec::from_iter(cycle.iter().map(member)).join("; ");
                tracing::warn!(
                    members,
                    "deadlock: these wait for each other until one of their waits runs out"
                );
            }
            self.known_cycles
                .insert(ids, found.unwrap_or_else(Instant::now));
        }
    }
}
