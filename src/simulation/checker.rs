//! The promises, checked as the simulation runs.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Guard, Kind};

/// With no faults, a lock that someone waits for is not left free for longer than this. A waiter
/// that has to rely on its poll takes 500 ms.
const LONGEST_IDLE: Duration = Duration::from_millis(200);
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(10);
/// Two callers that ask within this of each other may be served in either order.
const SAME_TIME: Duration = Duration::from_millis(30);

#[derive(Default)]
pub(super) struct Report {
    pub(super) trace: Vec<String>,
    pub(super) violations: Vec<String>,
}

/// One caller's wait for one name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Ask {
    pub(super) process: usize,
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    pub(super) since: Instant,
    /// It waits until it is served.
    pub(super) is_patient: bool,
}

pub(super) struct Checker {
    start: Instant,
    /// There is one server and there are no faults, so order and timing are promised too.
    is_calm: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    report: Report,
    names: BTreeMap<&'static str, Name>,
    /// The idempotency keys whose work has been recorded for certain.
    finished: Vec<u8>,
    /// The holders of the names that `jobs.rs` uses, which are judged by their number alone.
    counted: BTreeMap<&'static str, Vec<Weak<Guard>>>,
    /// When each tick that has started was due, in milliseconds.
    ticks: Vec<u64>,
}

#[derive(Default)]
struct Name {
    holders: Vec<(Kind, Weak<Guard>)>,
    waiting: Vec<Ask>,
    highest_fence: i64,
    highest_exclusive_fence: i64,
    last_used: Option<Instant>,
}

impl Checker {
    pub(super) fn new(is_calm: bool) -> Arc<Self> {
        Arc::new(Self {
            start: Instant::now(),
            is_calm,
            state: Mutex::default(),
        })
    }

    pub(super) fn is_calm(&self) -> bool {
        self.is_calm
    }

    pub(super) fn note(&self, event: impl Display) {
        let line = format!("{:>6} {event}", self.start.elapsed().as_millis());
        self.state.lock().report.trace.push(line);
    }

    pub(super) fn require(&self, holds: bool, violation: impl Display) {
        if !holds {
            let line = format!(
                "violation at {}: {violation}",
                self.start.elapsed().as_millis()
            );
            self.state.lock().report.violations.push(line);
        }
    }

    pub(super) fn take_report(&self) -> Report {
        std::mem::take(&mut self.state.lock().report)
    }

    fn with<T>(&self, name: &'static str, action: impl FnOnce(&mut Name) -> T) -> T {
        action(self.state.lock().names.entry(name).or_default())
    }

    pub(super) fn asks(&self, ask: Ask) {
        self.note(format_args!(
            "process {} asks for {} ({})",
            ask.process, ask.name, ask.kind
        ));
        self.with(ask.name, |name| name.waiting.push(ask));
    }

    pub(super) fn stops_asking(&self, ask: Ask) {
        self.with(ask.name, |name| {
            if let Some(at) = name.waiting.iter().position(|waiting| *waiting == ask) {
                name.waiting.remove(at);
            }
        });
    }

    /// The hold lasts until the returned guard is dropped or says that it is lost.
    pub(super) fn enters(&self, ask: Ask, guard: Guard) -> Arc<Guard> {
        let (guard, now) = (Arc::new(guard), Instant::now());
        let fence = guard.fence_of(ask.name).unwrap();
        self.note(format_args!(
            "process {} holds {} ({}) with {fence}",
            ask.process, ask.name, ask.kind
        ));
        self.stops_asking(ask);
        if guard.is_lost() {
            return guard;
        }
        let excludes = |other: Kind| ask.kind.is_exclusive() || other.is_exclusive();
        let (has_rival, floor, idle, overtaken) = self.with(ask.name, |name| {
            name.holders
                .retain(|(_, other)| other.upgrade().is_some_and(|other| !other.is_lost()));
            let has_rival = name.holders.iter().any(|(kind, _)| excludes(*kind));
            let idle = name
                .holders
                .is_empty()
                .then(|| now - name.last_used.map_or(ask.since, |used| used.max(ask.since)));
            name.holders.push((ask.kind, Arc::downgrade(&guard)));

            let floor = if ask.kind.is_exclusive() {
                name.highest_fence
            } else {
                name.highest_exclusive_fence
            };
            name.highest_fence = name.highest_fence.max(fence);
            if ask.kind.is_exclusive() {
                name.highest_exclusive_fence = fence;
            }

            // A plain lock may be handed over within its process, and its first try skips the line.
            let is_first_try = now - ask.since <= LONGEST_ROUND_TRIP;
            let is_exempt = ask.kind == Kind::Plain && (fence % 1024 != 0 || is_first_try);
            let is_ahead = |other: &&Ask| match other.kind {
                _ if !other.is_patient => false,
                // It may be behind others in its own process. `order.rs` checks it against the rest.
                Kind::Plain => {
                    ask.kind == Kind::Plain
                        && other.process == ask.process
                        && other.since < ask.since
                }
                kind => !is_exempt && excludes(kind) && other.since + SAME_TIME < ask.since,
            };
            (
                has_rival,
                floor,
                idle,
                name.waiting.iter().find(is_ahead).copied(),
            )
        });
        self.require(!has_rival, format_args!("two holders of {}", ask.name));
        self.require(
            fence > floor,
            format_args!("the token {fence} of {} came after {floor}", ask.name),
        );
        if self.is_calm {
            self.require(
                overtaken.is_none(),
                format_args!("out of order: {overtaken:?} was overtaken"),
            );
            self.require(
                idle < Some(LONGEST_IDLE),
                format_args!("a lost wake-up: {} was free for {idle:?}", ask.name),
            );
        }
        guard
    }

    /// Notes that a name has been in use until now.
    pub(super) fn uses(&self, name: &'static str) {
        self.with(name, |name| name.last_used = Some(Instant::now()));
    }

    /// As [`Self::enters`], for a name that may have `limit` holders.
    pub(super) fn enters_among(
        &self,
        name: &'static str,
        limit: usize,
        guard: Guard,
    ) -> Arc<Guard> {
        let guard = Arc::new(guard);
        let mut state = self.state.lock();
        let holders = state.counted.entry(name).or_default();
        holders.push(Arc::downgrade(&guard));
        holders.retain(|holder| holder.upgrade().is_some_and(|holder| !holder.is_lost()));
        let count = holders.len();
        drop(state);
        self.note(format_args!("{name} has {count} holders"));
        self.require(count <= limit, format_args!("{name} has too many holders"));
        guard
    }

    /// Returns the latest tick that had started before this one.
    pub(super) fn starts_tick(&self, tick: u64) -> Option<u64> {
        self.note(format_args!("tick {tick} runs"));
        let ticks = &mut self.state.lock().ticks;
        let latest = ticks.iter().max().copied();
        ticks.push(tick);
        latest
    }

    pub(super) fn ticks_run(&self) -> usize {
        self.state.lock().ticks.len()
    }

    pub(super) fn starts_once(&self, key: u8) {
        let is_finished = self.state.lock().finished.contains(&key);
        self.note(format_args!("key {key} runs"));
        self.require(
            !is_finished,
            format_args!("key {key} ran again after it was recorded"),
        );
    }

    pub(super) fn finishes_once(&self, key: u8) {
        self.state.lock().finished.push(key);
    }
}
