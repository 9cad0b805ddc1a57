//! One name as the whole fleet sees it: the store's word, put together with the processes' reports.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use ahash::HashMap;
use futures_util::future::join_all;
use serde::{Serialize, Serializer};

use super::process::{Fleet, MAX_CALLERS, MAX_ROWS};
use super::report::{Caller, NameReport, Process, Question, Report};
use crate::engine::Engine;
use crate::error::Error;
use crate::name::{LockName, Space};
use crate::store::{Failure, LockInfo};

const BETWEEN_HOLDERS: &str = "a holder that is just taking or releasing it";

/// Who holds a name and who waits for it, in all processes. See [`Locks::who`](crate::Locks::who).
///
/// It serializes as an entry of [`Admin`](crate::Admin)'s JSON.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Activity {
    /// The name, without the key prefix. For an idempotent request, this is its record's id.
    pub name: String,
    /// `plain`, `read` or `write` for a lock, and otherwise `permits`, `once` or `request`.
    pub kind: String,
    /// Up to 16 holders as the store knows them, each as `<client id>:<number>`.
    pub holders: Vec<String>,
    /// The time left unless the lease is renewed.
    #[serde(rename = "ttl_ms", serialize_with = "as_millis")]
    pub ttl: Duration,
    /// Up to 16 holders, the oldest first.
    pub held_by: Vec<Party>,
    /// How many hold it.
    pub holding: usize,
    /// Up to 16 waiters, the oldest first.
    pub waiters: Vec<Party>,
    /// How many wait for it.
    pub waiting: usize,
    /// For permits, the limit that the oldest holder asked with.
    pub limit: Option<u32>,
}

/// A holder or a waiter. For a holder whose process did not answer, only the label is known.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Party {
    /// The process's `HOSTNAME`, or else its system's name.
    pub host: Option<String>,
    /// The process's id.
    pub pid: Option<u32>,
    /// A request's method and route, or the file and line of a job's call.
    pub label: String,
    /// The request's `X-Request-Id`, `X-Correlation-Id` or `traceparent`.
    pub request_id: Option<String>,
    /// For a holder, how long it has held the name, in milliseconds.
    pub held_ms: Option<u64>,
    /// For a waiter, how long it has waited, in milliseconds.
    pub waited_ms: Option<u64>,
}

fn as_millis<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(duration.as_millis() as u64)
}

impl Party {
    pub(super) fn new(process: &Process, caller: &Caller) -> Self {
        let is_holder = caller.lease.is_some();
        Self {
            host: Some(process.host.clone()),
            pid: Some(process.pid),
            label: caller.label.clone(),
            request_id: caller.request_id.clone(),
            held_ms: is_holder.then_some(caller.ms),
            waited_ms: (!is_holder).then_some(caller.ms),
        }
    }

    fn unknown(label: &str) -> Self {
        Self {
            label: label.to_owned(),
            ..Self::default()
        }
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)?;
        if let (Some(host), Some(pid)) = (&self.host, self.pid) {
            write!(f, " on {host} (pid {pid})")?;
        }
        if let Some(id) = &self.request_id {
            write!(f, ", request {id}")?;
        }
        match self.held_ms.or(self.waited_ms) {
            Some(millis) => write!(f, ", for {:.1} s", millis as f64 / 1000.0),
            None => Ok(()),
        }
    }
}

/// The kind and the name of a stored name, as they are shown. A lock's kind depends on its holder.
pub(super) fn kind_and_name(stored: &LockName) -> (Option<&'static str>, &str) {
    match Space::of(stored) {
        (Space::Lock, name) => (None, name),
        (Space::Permits, name) => (Some("permits"), name),
        (Space::Once, name) => (Some("once"), name),
        (Space::Request, name) => (Some("request"), name),
    }
}

/// The reports on each name, each with its process.
pub(super) struct ByName<'a> {
    reports: &'a [Report],
    names: HashMap<&'a str, Vec<(&'a Process, &'a NameReport)>>,
}

impl<'a> ByName<'a> {
    pub(super) fn new(reports: &'a [Report]) -> Self {
        let mut names: HashMap<_, Vec<_>> = HashMap::default();
        for report in reports {
            for name in &report.names {
                names
                    .entry(&*name.name)
                    .or_default()
                    .push((&report.process, name));
            }
        }
        Self { reports, names }
    }

    /// `info` is what the store has under the name.
    pub(super) fn activity(&self, stored: &LockName, info: Option<&LockInfo>) -> Activity {
        let reports = self
            .names
            .get(stored.as_str())
            .map_or(&[][..], Vec::as_slice);
        let callers = |side: fn(&NameReport) -> &Vec<Caller>| {
            let mut callers = Vec::new();
            for (process, report) in reports {
                callers.extend(side(report).iter().map(|caller| (*process, caller)));
            }
            callers.sort_by_key(|(_, caller)| Reverse(caller.ms));
            callers
        };
        let (holders, waiters) = (
            callers(|report| &report.holders),
            callers(|report| &report.waiters),
        );
        let parties = |callers: &[(&Process, &Caller)]| {
            Vec::from_iter(
                callers
                    .iter()
                    .take(MAX_CALLERS)
                    .map(|(process, caller)| Party::new(process, caller)),
            )
        };
        let stored_holders = info.map(|info| info.holders.clone()).unwrap_or_default();
        let mut silent = Vec::from_iter(
            stored_holders
                .iter()
                .filter_map(|holder| self.unreported(holder)),
        );
        if holders.is_empty() && silent.is_empty() && !stored_holders.is_empty() {
            silent.push(Party::unknown(BETWEEN_HOLDERS));
        }

        let first = holders
            .first()
            .or(waiters.first())
            .map(|(_, caller)| *caller);
        let (kind, name) = kind_and_name(stored);
        let kind = match (kind, info, first) {
            (Some(kind), ..) => kind.to_owned(),
            (None, Some(info), _) => info.kind.to_string(),
            (None, None, Some(caller)) if caller.kind != "fair" => caller.kind.clone(),
            (None, None, _) => "plain".to_owned(),
        };
        let own_ttl = || {
            Duration::from_millis(
                first
                    .and_then(|caller| caller.lease.as_ref())
                    .map_or(0, |lease| lease.1),
            )
        };
        Activity {
            name: name.to_owned(),
            kind,
            holders: stored_holders,
            ttl: info.map_or_else(own_ttl, |info| info.ttl),
            holding: silent.len()
                + reports
                    .iter()
                    .map(|(_, report)| report.holding)
                    .sum::<usize>(),
            held_by: parties(&holders)
                .into_iter()
                .chain(silent)
                .take(MAX_CALLERS)
                .collect(),
            waiters: parties(&waiters),
            waiting: reports.iter().map(|(_, report)| report.waiting).sum(),
            limit: first.and_then(|caller| caller.limit),
        }
    }

    /// What to show for a holder in the store. If its process has answered, then it is in that answer
    /// or has let go since.
    fn unreported(&self, holder: &str) -> Option<Party> {
        let (client, number) = holder.split_once(':').unwrap_or((holder, ""));
        let is_pass = number == "0";
        if is_pass
            || self
                .reports
                .iter()
                .any(|report| report.process.client == client)
        {
            return None;
        }
        Some(Party::unknown(&format!(
            "no answer from client {client} (Java, an older version, or a process that has stopped)"
        )))
    }
}

impl Activity {
    pub(super) fn is_idle(&self) -> bool {
        self.holders.is_empty() && self.holding == 0 && self.waiting == 0
    }
}

/// What the store has under each of these stored names. A record is not a hold.
pub(super) async fn inspect_all(
    engine: &Engine,
    names: &[LockName],
) -> Result<Vec<Option<LockInfo>>, Error> {
    let outcomes = join_all(names.iter().map(|name| engine.store.inspect(name.clone()))).await;
    let read = |outcome: Result<Option<LockInfo>, Failure>| match outcome {
        Err(Failure::NotALock) => Ok(None),
        outcome => Ok(outcome?),
    };
    outcomes.into_iter().map(read).collect()
}

pub(super) fn about(names: &[LockName]) -> Question {
    Question {
        names: names.iter().map(LockName::to_string).collect(),
        ..Question::default()
    }
}

impl Fleet {
    /// Those of these stored names that are held or awaited.
    pub(crate) async fn activities(
        &self,
        engine: &Engine,
        names: &[LockName],
    ) -> Result<Vec<Activity>, Error> {
        let (infos, reports) = tokio::join!(
            inspect_all(engine, names),
            self.ask(engine, about(names), usize::MAX)
        );
        let by_name = ByName::new(&reports.all);
        let activities = names
            .iter()
            .zip(infos?)
            .map(|(name, info)| by_name.activity(name, info.as_ref()));
        Ok(activities.filter(|activity| !activity.is_idle()).collect())
    }

    /// A page of the store's locks, with their holders and waiters. The store cannot list permits or
    /// claims, so with `permits_and_claims` the busiest of those follow.
    pub(crate) async fn describe_page(
        &self,
        engine: &Engine,
        locks: &[LockInfo],
        permits_and_claims: bool,
    ) -> Result<Vec<Activity>, Error> {
        let names = Vec::from_iter(locks.iter().map(|lock| lock.name.clone()));
        let question = Question {
            permits_and_claims,
            ..about(&names)
        };
        let reports = self.ask(engine, question, usize::MAX).await;
        let by_name = ByName::new(&reports.all);
        let mut activities = Vec::from_iter(
            locks
                .iter()
                .map(|lock| by_name.activity(&lock.name, Some(lock))),
        );

        let mut busiest = Vec::from_iter(reports.all.iter().flat_map(|report| &report.busiest));
        busiest.sort_by_key(|busy| Reverse((busy.is_awaited, busy.ms)));
        let mut others = Vec::from_iter(
            busiest
                .iter()
                .take(MAX_ROWS)
                .map(|busy| LockName::from(&busy.name)),
        );
        others.sort_unstable();
        others.dedup();
        if !others.is_empty() {
            activities.extend(self.activities(engine, &others).await?);
        }
        Ok(activities)
    }
}
