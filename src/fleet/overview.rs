//! Everything that the admin page shows, in two rounds of questions: which names matter most, and then
//! who holds and awaits those. Its size does not depend on how many locks there are.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ahash::HashSet;
use serde::Serialize;
use tokio::time::timeout;

use super::cycles::{self, Member};
use super::hot::{INTERVAL, INTERVALS};
use super::process::{ANSWER_TIME, Fleet, MAX_ROWS, is_found};
use super::report::{Job, Process, Question, Report};
use super::view::{Activity, ByName, about, inspect_all, kind_and_name};
use crate::engine::Engine;
use crate::name::{LockName, Space};

const MAX_HOT_NAMES: usize = 10;

#[derive(Serialize)]
pub(crate) struct Overview {
    /// The first is the one that was asked.
    processes: Vec<Process>,
    /// How many more are connected and did not answer.
    silent: usize,
    locks: Vec<Activity>,
    /// More names are in use than are shown.
    is_cut_short: bool,
    hot: Vec<HotName>,
    interval_ms: u64,
    deadlocks: Vec<Vec<Member>>,
    jobs: Vec<JobView>,
}

#[derive(Serialize)]
struct HotName {
    name: String,
    kind: &'static str,
    waited_ms: [u64; INTERVALS],
}

#[derive(Serialize)]
struct JobView {
    #[serde(flatten)]
    job: Job,
    /// How many processes take part in it.
    processes: usize,
    lock: Activity,
}

impl Fleet {
    /// It never fails. If Redis is down, it has what this process knows.
    pub(crate) async fn overview(&self, engine: &Engine, search: &str) -> Overview {
        let question = Question {
            search: Some(search.to_owned()),
            blocked: true,
            ..Question::default()
        };
        // The listing's first page adds locks that no process reports, such as Java's.
        let (first, listed) = tokio::join!(
            self.ask(engine, question, usize::MAX),
            timeout(ANSWER_TIME, engine.store.backend().list(""))
        );
        let lower_case = search.to_lowercase();
        let jobs = merge_jobs(&first.all);
        let listed = listed.ok().and_then(Result::ok).unwrap_or_default();
        let mut names = rank_names(&first.all);
        if engine.check_name(search).is_ok() {
            names.extend(Space::ALL.map(|space| space.name_for(search)));
        }
        names.extend(
            listed
                .locks
                .into_iter()
                .map(|lock| lock.name)
                .filter(|name| is_found(name, &lower_case)),
        );
        let mut seen: HashSet<LockName> = jobs.keys().map(|name| LockName::from(*name)).collect();
        names.retain(|name| seen.insert(name.clone()));
        let is_cut_short = names.len() > MAX_ROWS;
        names.truncate(MAX_ROWS);
        names.extend(jobs.keys().map(|name| LockName::from(*name)));

        let (second, infos) = tokio::join!(
            self.ask(engine, about(&names), first.all.len()),
            timeout(ANSWER_TIME, inspect_all(engine, &names))
        );
        let infos = infos.ok().and_then(Result::ok).unwrap_or_default();
        let by_name = ByName::new(&second.all);
        let activity = |(index, name): (usize, &LockName)| {
            by_name.activity(name, infos.get(index).and_then(Option::as_ref))
        };
        let mut locks = Vec::from_iter(names.iter().enumerate().map(activity));
        let job_locks = locks.split_off(names.len() - jobs.len());
        locks.retain(|lock| !lock.is_idle());
        locks.sort_by_key(|lock| {
            let longest_wait = lock.waiters.first().and_then(|waiter| waiter.waited_ms);
            // A holder that does not answer has held for an unknown time, and is worth a look.
            let longest_hold = lock
                .held_by
                .first()
                .map(|holder| holder.held_ms.unwrap_or(u64::MAX));
            Reverse((longest_wait, longest_hold))
        });

        let job_view = |((job, processes), lock): ((Job, usize), Activity)| JobView {
            job,
            processes,
            lock,
        };
        let mut processes = Vec::from_iter(first.all.iter().map(|report| report.process.clone()));
        processes[1..].sort_by(|one, other| (&one.host, one.pid).cmp(&(&other.host, other.pid)));
        Overview {
            processes,
            silent: first.silent,
            locks,
            is_cut_short,
            hot: merge_hot(&first.all, &lower_case),
            interval_ms: INTERVAL.as_millis() as u64,
            deadlocks: cycles::find(&first.all),
            jobs: jobs.into_values().zip(job_locks).map(job_view).collect(),
        }
    }
}

/// Those with the longest waits, and then those with the longest holds. A name may come more than once.
fn rank_names(reports: &[Report]) -> Vec<LockName> {
    let mut busiest = Vec::from_iter(reports.iter().flat_map(|report| &report.busiest));
    busiest.sort_by_key(|busy| Reverse((busy.is_awaited, busy.ms)));
    busiest
        .into_iter()
        .map(|busy| (&busy.name).into())
        .collect()
}

/// Each job, with the number of its processes.
fn merge_jobs(reports: &[Report]) -> BTreeMap<&str, (Job, usize)> {
    let mut jobs = BTreeMap::new();
    for job in reports.iter().flat_map(|report| &report.jobs) {
        let (merged, processes) = jobs.entry(&*job.name).or_insert_with(|| (job.clone(), 0));
        *processes += 1;
        merged.last_tick = merged.last_tick.max(job.last_tick);
        merged.failure = merged.failure.take().max(job.failure.clone());
    }
    jobs
}

fn merge_hot(reports: &[Report], search: &str) -> Vec<HotName> {
    let mut names: BTreeMap<LockName, [u64; INTERVALS]> = BTreeMap::new();
    for hot in reports.iter().flat_map(|report| &report.hot) {
        let sums = names.entry((&hot.name).into()).or_default();
        for (sum, waited) in sums.iter_mut().zip(&hot.waited_ms) {
            *sum = sum.saturating_add(*waited);
        }
    }
    let mut names = Vec::from_iter(names.into_iter().filter(|(name, _)| is_found(name, search)));
    names.sort_by_key(|(_, waited)| {
        Reverse(
            waited
                .iter()
                .map(|millis| u128::from(*millis))
                .sum::<u128>(),
        )
    });
    let hot_name = |(stored, waited_ms): (LockName, [u64; INTERVALS])| {
        let (kind, name) = kind_and_name(&stored);
        HotName {
            name: name.to_owned(),
            kind: kind.unwrap_or("lock"),
            waited_ms,
        }
    };
    names
        .into_iter()
        .take(MAX_HOT_NAMES)
        .map(hot_name)
        .collect()
}
