//! This process's part: it asks the others, and it answers them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ahash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::hot::HotNames;
use super::jobs::{JobEntry, Jobs};
use super::mailbox::{fleet_channel, own_channel};
use super::report::{Blocked, Busy, Caller, Message, NameReport, Process, Question, Report};
use crate::engine::{Engine, Holding, Presence, Role};
use crate::error::Error;
use crate::name::{LockName, Space};
use crate::store::Holder;

/// How long the others have to answer. The page asks twice, and must load within a second.
pub(super) const ANSWER_TIME: Duration = Duration::from_millis(400);
/// The most holders, and the most waiters, that are described for one name.
pub(super) const MAX_CALLERS: usize = 16;
/// The most busy names, jobs, and blocked parties in one report.
pub(super) const MAX_ROWS: usize = 100;
/// A wait or a hold that is older than this overlaps those in every other answer to the same question.
/// So a cycle of them is one that existed at one moment.
const SETTLED: Duration = Duration::from_millis(500);
const _: () = assert!(SETTLED.as_millis() > ANSWER_TIME.as_millis());

pub(crate) struct Fleet {
    pub(super) client: String,
    host: String,
    pub(super) has_observer: AtomicBool,
    pub(super) hot: Mutex<HotNames>,
    jobs: Jobs,
    /// Where the answers to each open question go.
    open: Mutex<HashMap<u64, mpsc::UnboundedSender<Report>>>,
    next_id: AtomicU64,
}

/// What the fleet has said. The first report is this process's own.
pub(super) struct Reports {
    pub(super) all: Vec<Report>,
    /// How many processes got the question and did not answer in time.
    pub(super) silent: usize,
}

struct OpenQuestion<'a>(&'a Fleet, u64);

impl Drop for OpenQuestion<'_> {
    fn drop(&mut self) {
        self.0.open.lock().remove(&self.1);
    }
}

impl Fleet {
    pub(crate) fn new(engine: &Engine) -> Arc<Self> {
        let system_name = || gethostname::gethostname().to_string_lossy().into_owned();
        Arc::new(Self {
            client: engine.client.to_string(),
            host: std::env::var("HOSTNAME").unwrap_or_else(|_| system_name()),
            has_observer: AtomicBool::new(false),
            hot: Mutex::new(HotNames::new()),
            jobs: Jobs::default(),
            open: Mutex::default(),
            next_id: AtomicU64::new(0),
        })
    }

    pub(crate) fn host(&self) -> &str {
        &self.host
    }

    /// `period_ms` is `None` for a leader.
    pub(crate) fn add_job(&self, name: &LockName, period_ms: Option<u64>) -> JobEntry {
        self.jobs.add(name, period_ms)
    }

    /// Asks every process. It stops waiting once all have answered, or `enough` of them.
    pub(super) async fn ask(&self, engine: &Engine, about: Question, enough: usize) -> Reports {
        let store = engine.store.backend();
        let (sender, mut answers) = mpsc::unbounded_channel();
        let open = OpenQuestion(self, self.next_id.fetch_add(1, Relaxed));
        self.open.lock().insert(open.1, sender);
        let mut all = vec![self.report(engine, &about)];

        let end = Instant::now() + ANSWER_TIME;
        let question = Message::Question {
            asker: self.client.clone(),
            id: open.1,
            about,
        };
        let sent = timeout_at(end, send(engine, &fleet_channel(store), &question)).await;
        // The listeners include this process. A server that reports none does not count them, and
        // then only the time ends the wait.
        let (listeners, expected) = match sent {
            Ok(Ok(0)) => (0, enough),
            Ok(Ok(listeners)) => (listeners, listeners.min(enough)),
            Ok(Err(_)) | Err(_) => (0, 0),
        };
        while all.len() < expected
            && let Ok(Some(report)) = timeout_at(end, answers.recv()).await
        {
            all.push(report);
        }
        let silent = listeners.saturating_sub(all.len());
        Reports { all, silent }
    }

    /// Acts on a message from the store. One that it cannot read is from a later version.
    pub(super) fn receive(&self, engine: &Arc<Engine>, message: &[u8]) {
        match serde_json::from_slice(message) {
            Ok(Message::Question { asker, id, about }) if asker != self.client => {
                let report = Box::new(self.report(engine, &about));
                let (channel, sender) =
                    (own_channel(engine.store.backend(), &asker), engine.clone());
                tokio::spawn(async move {
                    send(&sender, &channel, &Message::Answer { id, report }).await
                });
            }
            Ok(Message::Answer { id, report }) => {
                if let Some(answers) = self.open.lock().get(&id) {
                    _ = answers.send(*report);
                }
            }
            Ok(Message::ForcedRelease { name, holders }) => {
                let holders: Vec<_> = holders
                    .iter()
                    .filter_map(|holder| Holder::parse(holder))
                    .collect();
                engine.forced_release(&name.into(), &holders);
            }
            Ok(Message::Question { .. }) | Err(_) => {}
        }
    }

    /// Frees a lock, and tells its holders so in the same step.
    pub(crate) async fn force_release(engine: &Engine, name: LockName) -> Result<bool, Error> {
        let local = engine.activity(&name).map(|activity| activity.holdings);
        let local = Vec::from_iter(local.into_iter().flatten().map(|holding| holding.holder));
        // It is submitted first, or a local holder's own release could let in a waiter for it to hit.
        let release = engine
            .store
            .force_release(name.clone(), fleet_channel(engine.store.backend()));
        engine.revoke_holders(&name, &local);
        Ok(release.await?)
    }

    fn report(&self, engine: &Engine, about: &Question) -> Report {
        let store = engine.store.backend();
        let mut report = Report {
            process: Process {
                client: self.client.clone(),
                host: self.host.clone(),
                pid: std::process::id(),
                version: env!("CARGO_PKG_VERSION").to_owned(),
                reason: engine.readiness().err().map(|error| error.for_operator()),
                warning: store.replication().err().map(|cause| cause.to_string()),
                ..Process::default()
            },
            names: about
                .names
                .iter()
                .filter_map(|name| name_report(engine, &name.into()))
                .collect(),
            ..Report::default()
        };
        if let Some(search) = &about.search {
            report.process.held = engine.census().held;
            engine.for_each_wait(|_, wait| {
                report.process.waiting += usize::from(wait.taker.role == Role::Caller)
            });
            let search = search.to_lowercase();
            report.busiest = busiest(engine, |name| is_found(name, &search));
            report.hot = self.hot.lock().list();
            report.jobs = self.jobs.list(MAX_ROWS);
        } else if about.permits_and_claims {
            report.busiest = busiest(engine, |name| Space::of(name).0 != Space::Lock);
        }
        if about.blocked {
            report.blocked = blocked(engine);
        }
        report
    }
}

async fn send(engine: &Engine, channel: &LockName, message: &Message) -> Result<usize, Error> {
    let json =
        serde_json::to_vec(message).map_err(|_| Error::Unsupported("a message is not JSON"))?;
    engine
        .store
        .backend()
        .broadcast(channel, &json)
        .await
        .map_err(Error::Unavailable)
}

/// Whether a stored name has `search` in it, in any case. `search` must be in lower case.
pub(super) fn is_found(name: &LockName, search: &str) -> bool {
    search.is_empty() || Space::of(name).1.to_lowercase().contains(search)
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

pub(super) fn describe(presence: &Presence) -> Caller {
    let Presence { taker, kind, since } = presence;
    let owner = taker.owner.upgrade();
    let request = owner.as_ref().and_then(|owner| owner.request());
    let call_site = || format!("{}:{}", taker.call_site.file(), taker.call_site.line());
    Caller {
        label: match (request, taker.role) {
            (Some(request), _) => request.route(),
            (None, Role::Caller) => call_site(),
            (None, Role::Leader) => format!("leader at {}", call_site()),
            (None, Role::Tick) => format!("tick at {}", call_site()),
        },
        request_id: request.and_then(|request| request.id()),
        kind: kind.to_string(),
        limit: kind.permit_limit(),
        role: taker.role,
        ms: millis(since.elapsed()),
        lease: None,
    }
}

fn name_report(engine: &Engine, name: &LockName) -> Option<NameReport> {
    let activity = engine.activity(name)?;
    let holder = |holding: &Holding| {
        let left = holding.ends.saturating_duration_since(Instant::now());
        Caller {
            lease: Some((holding.holder.to_string(), millis(left))),
            ..describe(&holding.presence)
        }
    };
    Some(NameReport {
        name: name.to_string(),
        holders: activity
            .holdings
            .iter()
            .take(MAX_CALLERS)
            .map(holder)
            .collect(),
        waiters: activity
            .waiters
            .iter()
            .take(MAX_CALLERS)
            .map(describe)
            .collect(),
        holding: activity.holdings.len(),
        waiting: activity.waiters.len(),
    })
}

fn busiest(engine: &Engine, is_wanted: impl Fn(&LockName) -> bool) -> Vec<Busy> {
    let busy = |name: LockName| {
        let activity = engine.activity(&name)?;
        let (waiter, holding) = (activity.waiters.first(), activity.holdings.first());
        let oldest = waiter.or(holding.map(|holding| &holding.presence))?;
        Some(Busy {
            name: name.to_string(),
            is_awaited: waiter.is_some(),
            ms: millis(oldest.since.elapsed()),
        })
    };
    let names = engine.busiest_names(MAX_ROWS, is_wanted);
    names.into_iter().filter_map(busy).collect()
}

fn blocked(engine: &Engine) -> Vec<Blocked> {
    let now = Instant::now();
    let is_settled = |presence: &Presence| presence.since + SETTLED <= now;
    let mut waits = Vec::new();
    engine.for_each_wait(|name, wait| {
        waits.extend(is_settled(wait).then(|| (name.clone(), wait.clone())))
    });
    if waits.is_empty() {
        return Vec::new();
    }
    let parties: HashSet<u64> = waits.iter().map(|(_, wait)| wait.taker.party).collect();
    let mut holds: HashMap<u64, Vec<String>> = HashMap::default();
    for (name, hold) in engine.holds_of(|party| parties.contains(&party)) {
        let names = holds.entry(hold.taker.party).or_default();
        if is_settled(&hold) && names.len() < MAX_ROWS {
            names.push(name.to_string());
        }
    }
    waits.sort_by_key(|(_, wait)| wait.since);
    let blocked = |(name, wait): &(LockName, Presence)| {
        Some(Blocked {
            party: wait.taker.party,
            holds: holds.get(&wait.taker.party)?.clone(),
            caller: describe(wait),
            waits_for: name.to_string(),
        })
    };
    waits.iter().filter_map(blocked).take(MAX_ROWS).collect()
}
