//! What must be true of a history, and of what is left after it.

use std::collections::BTreeMap;
use std::time::Instant;

use integration::deployment::Topology;
use integration::history::{Hold, most_at_once, violations};
use integration::jobs::{Event, irregular_ticks, successions};
use integration::ms;

use crate::clients::{Operation, Subject};
use crate::fault::{Fault, Strike};
use crate::world::{TICK_MS, World};

pub fn check(operations: &[Operation], strikes: &[Strike], topology: Topology) -> Vec<String> {
    let unexpected = operations
        .iter()
        .filter(|operation| ![0, 200, 409, 429, 502, 503].contains(&operation.status));
    let mut found: Vec<_> = unexpected
        .map(|operation| format!("{operation:?} did not end as it may"))
        .collect();
    let mut subjects = BTreeMap::<_, Vec<_>>::new();
    for operation in operations
        .iter()
        .filter(|operation| operation.hold.is_some())
    {
        subjects
            .entry(operation.subject)
            .or_default()
            .push(operation);
    }
    for (subject, operations) in subjects {
        let mut runs: Vec<_> = operations
            .iter()
            .filter(|operation| !operation.replayed)
            .filter_map(|run| judged(run, strikes))
            .collect();
        match subject {
            Subject::Permits(limit) => {
                let most = most_at_once(&runs);
                found.extend(
                    (most != limit as usize)
                        .then(|| format!("{most} held one of {limit} permits at once")),
                );
                continue;
            }
            // The callers that waited for a run all report it, and only its own was surely not paused.
            Subject::Once(_) => runs.clear(),
            _ => {}
        }
        found.extend(
            violations(&runs)
                .into_iter()
                .take(1)
                .map(|violation| format!("{subject:?}: {violation}")),
        );
        if matches!(
            subject,
            Subject::Delivery(_) | Subject::Payment(_) | Subject::Once(_)
        ) {
            found.extend(reruns(&operations, strikes, topology));
        }
    }
    found
}

/// Ticks follow each other, and so do leaders.
pub fn check_jobs(events: &[Event], strikes: &[Strike], topology: Topology) -> Vec<String> {
    let met = |[first, second]: &[Event; 2], counts: &dyn Fn(Fault) -> bool| {
        // After a fault, it may take a lease and a failover's pause until a job goes on.
        let overlaps = |strike: &Strike| {
            strike.time.start <= second.time && first.time <= strike.time.end + 5_000_000
        };
        strikes
            .iter()
            .any(|strike| counts(strike.fault) && overlaps(strike))
    };
    let is_pause = |fault: Fault| fault == Fault::PauseProcess;
    let mut found = Vec::new();
    for pair @ [first, second] in irregular_ticks(events, TICK_MS) {
        // A fault can part a tick from its mark, and then that tick is not recorded.
        let is_taken_over = first.tick == second.tick && met(&pair, &|_| true);
        let is_forgotten =
            second.tick <= first.tick && met(&pair, &|fault| fault.loses_data(topology));
        // After Redis has forgotten some ticks, a process that remembers them goes on from where they ended.
        let is_resumed = met(&pair, &|fault| fault.loses_data(topology))
            && events.iter().any(|earlier| {
                earlier.time < second.time && earlier.tick.map(|tick| tick + TICK_MS) == second.tick
            });
        let is_fenced_off = second.fence < first.fence && met(&pair, &is_pause);
        if !(is_taken_over || is_forgotten || is_resumed || is_fenced_off) {
            found.push(format!("the tick {second:?} came after {first:?}"));
        }
    }
    for pair @ [old, new] in successions(events) {
        if new.fence < old.fence && !met(&pair, &is_pause) {
            found.push(format!(
                "the leader {new:?} was at work after its successor {old:?}"
            ));
        }
    }
    found
}

/// A hold that its process was paused in is judged by its token alone.
fn judged(operation: &Operation, strikes: &[Strike]) -> Option<Hold> {
    let mut pauses = strikes.iter().filter(|strike| {
        strike.fault == Fault::PauseProcess && strike.process == operation.process
    });
    let paused = pauses
        .any(|pause| pause.time.start <= operation.answered && operation.sent <= pause.time.end);
    operation.hold.map(|hold| Hold { paused, ..hold })
}

/// Once a key's answer has been given, every later request must get that answer. An answer is sent
/// even if its record could not be stored, so one that met a fault proves nothing until it is replayed.
fn reruns(operations: &[&Operation], strikes: &[Strike], topology: Topology) -> Option<String> {
    let met = |during: (u64, u64), counts: &dyn Fn(Fault) -> bool| {
        // A broken link is noticed and mended a little after the fault has ended.
        strikes.iter().any(|strike| {
            counts(strike.fault)
                && strike.time.start <= during.1
                && during.0 <= strike.time.end + 1_000_000
        })
    };
    let is_proof = |operation: &&&Operation| {
        operation.replayed || !met((operation.sent, operation.answered), &|_| true)
    };
    let proof = operations
        .iter()
        .filter(is_proof)
        .min_by_key(|operation| operation.answered)?;
    // A record that was stored while a member of a quorum was failing has only a bare majority. After
    // a restart the work may run again, and from then on the members have different records.
    let bare_since = operations
        .iter()
        .filter_map(|operation| match operation.hold? {
            hold if operation.replayed => Some((hold.start, hold.end)),
            _ => Some((operation.sent, operation.answered)),
        })
        .filter(|run| topology == Topology::Quorum && met(*run, &|_| true))
        .map(|(start, _)| start)
        .min();
    let may_be_lost = |until: u64| {
        let is_restart = |fault: Fault| fault == Fault::RestartRedis;
        met((proof.sent, until), &|fault| fault.loses_data(topology))
            || bare_since.is_some_and(|since| met((since, until), &is_restart))
    };
    let mut later = operations
        .iter()
        .filter(|later| later.sent > proof.answered && !may_be_lost(later.answered));
    later
        .find(|later| later.hold != proof.hold)
        .map(|later| format!("{later:?} ran again after {proof:?}"))
}

/// What is still in Redis or in a process, well after the last lease must have ended.
pub async fn leftovers(world: &World) -> Vec<String> {
    for process in &world.processes {
        process
            .client
            .send("DELETE /jobs", &[], Default::default())
            .await;
    }
    let start = Instant::now();
    loop {
        let mut left = world.deployment.lock_keys();
        left.extend(
            world
                .deployment
                .nodes
                .iter()
                .flat_map(|node| node.lock_channels()),
        );
        for (index, process) in world.processes.iter().enumerate() {
            for field in ["held", "waiting", "names"] {
                left.extend(
                    (process.status(field).await > 0)
                        .then(|| format!("`{field}` in process {index}")),
                );
            }
        }
        if left.is_empty() || start.elapsed() > ms(15_000) {
            return left
                .into_iter()
                .map(|thing| format!("{thing} is left"))
                .collect();
        }
        tokio::time::sleep(ms(50)).await;
    }
}
