//! What the Redis script does, as a data structure. A command and a time go in, and an answer and
//! the signals come out.
//!
//! The in-memory store and the simulation both run on it, and a test holds it to real Redis. It
//! leaves out only the turns that the script gives to waiters outside the line, such as Java's.

#[cfg(test)]
mod against_redis;
mod line;
mod lock;
mod permits;
mod records;

use std::time::Duration;

use ahash::HashMap;
use bytes::Bytes;
use tokio::time::Instant;

use self::line::{Line, Waiter};
use self::lock::Lock;
use self::permits::Permits;
use self::records::Records;
use super::command::{Answer, Busy, Command, Holder, LineUse, Op, Place, ReleaseMode};
use super::listing::LockInfo;
use super::signal::{Offer, Signal, Signals};
use crate::kind::Kind;
use crate::name::LockName;

#[derive(Default)]
pub(crate) struct Model {
    locks: HashMap<LockName, Lock>,
    lines: HashMap<LockName, Line>,
    permits: HashMap<LockName, Permits>,
    records: Records,
    /// They never expire here, as there is only one for each periodic job.
    marks: HashMap<LockName, u64>,
    /// The last number that was given to a grant or to a place.
    counter: u64,
}

/// One command as it runs.
struct Step<'a> {
    model: &'a mut Model,
    command: &'a Command,
    now: Instant,
    signal: Option<Signal>,
}

impl Model {
    /// Its grants have numbers above `floor`.
    pub(crate) fn new(floor: u64) -> Self {
        Self {
            counter: floor,
            ..Self::default()
        }
    }

    /// A release's answer counts no listeners, since the model does not know of any.
    pub(crate) fn run(&mut self, command: &Command, now: Instant) -> (Answer, Signals) {
        if command.kind.permit_limit().is_some() {
            return self.run_on_permits(command, now);
        }
        let mut step = Step {
            model: self,
            command,
            now,
            signal: None,
        };
        step.drop_lock_if_over();
        let answer = step.answer();
        let signal = step.signal;
        if self.lines.get(&command.name).is_some_and(Line::is_empty) {
            self.lines.remove(&command.name);
        }
        (answer, Signals::from_iter(signal))
    }

    fn run_on_permits(&mut self, command: &Command, now: Instant) -> (Answer, Signals) {
        let mut signals = Signals::new();
        let mut step = permits::Step {
            permits: self.permits.entry(command.name.clone()).or_default(),
            counter: &mut self.counter,
            signals: &mut signals,
            command,
            now,
        };
        let answer = step.answer();
        if step.permits.is_empty() {
            self.permits.remove(&command.name);
        }
        (answer, signals)
    }

    pub(crate) fn record_bytes(&self) -> usize {
        self.records.bytes
    }

    /// The names that are held, in no order.
    pub(crate) fn held(&self, now: Instant) -> impl Iterator<Item = &LockName> {
        self.locks
            .iter()
            .filter(move |(_, lock)| !lock.is_over(now))
            .map(|(name, _)| name)
    }

    pub(crate) fn info(&self, name: &LockName, now: Instant) -> Option<LockInfo> {
        Some(self.locks.get(name)?.info(name, now))
    }

    #[cfg(test)]
    pub(crate) fn has_permits_in_use(&mut self, now: Instant) -> bool {
        self.permits
            .values_mut()
            .any(|permits| permits.is_in_use(now))
    }

    #[cfg(test)]
    pub(crate) fn has_waiters(&mut self, now: Instant) -> bool {
        self.lines
            .values_mut()
            .any(|line| line.head(None, now).is_some())
    }
}

impl Step<'_> {
    fn answer(&mut self) -> Answer {
        let (command, now) = (self.command, self.now);
        match &command.op {
            Op::Acquire(line) => self.acquire(*line),
            Op::Claim => match self.model.records.get(&command.name, now) {
                Some(record) => Answer::Recorded(record),
                None => self.acquire(LineUse::Skip),
            },
            Op::Fetch { .. } => self
                .model
                .records
                .get(&command.name, now)
                .map_or(Answer::NotHeld, Answer::Recorded),
            Op::Renew => self.extend_if_held_by(command.holder),
            Op::Join(host) => self.extend_if_held_by(**host),
            Op::Release(mode) => self.release(*mode),
            Op::Downgrade => self.downgrade(),
            Op::Record(record) => self.record(record),
            Op::Forget if self.model.records.remove(&command.name, now) => Answer::Done,
            Op::Forget => Answer::NotHeld,
            Op::Fence { floor } => {
                self.model.counter = self.model.counter.max(*floor);
                Answer::Granted(self.next_number(), None)
            }
            Op::ReadMark => {
                Answer::Mark(self.model.marks.get(&command.name).map_or(0, |mark| *mark))
            }
            Op::RaiseMark(floor) => {
                let mark = self.model.marks.entry(command.name.clone()).or_default();
                *mark = (*floor).max(*mark);
                Answer::Done
            }
            Op::Inspect => match self.model.info(&command.name, now) {
                Some(info) => Answer::Held(Box::new(info)),
                None => Answer::NotHeld,
            },
            Op::Break(_) if self.lock().is_some() => self.free(),
            Op::Break(_) => Answer::NotHeld,
        }
    }

    fn lock(&mut self) -> Option<&mut Lock> {
        self.model.locks.get_mut(&self.command.name)
    }

    fn line(&mut self) -> Option<&mut Line> {
        self.model.lines.get_mut(&self.command.name)
    }

    fn is_held_by(&mut self, holder: Holder) -> bool {
        let now = self.now;
        self.lock().is_some_and(|lock| lock.has(holder, now))
    }

    fn drop_lock_if_over(&mut self) {
        let now = self.now;
        if self.lock().is_some_and(|lock| lock.is_over(now)) {
            self.model.locks.remove(&self.command.name);
        }
    }

    fn next_number(&mut self) -> u64 {
        self.model.counter += 1;
        self.model.counter
    }

    fn enter(&mut self, holder: Holder, kind: Kind, end: Instant) {
        let lock = self.model.locks.entry(self.command.name.clone());
        lock.or_insert_with(|| Lock::new(kind, self.now))
            .extend(holder, end);
        if let Some(line) = self.line() {
            line.leave(holder);
        }
    }

    fn acquire(&mut self, line_use: LineUse) -> Answer {
        let (command, now) = (self.command, self.now);
        let Some(retry_after) = self.obstacle(line_use) else {
            self.enter(command.holder, command.kind, now + command.ttl);
            return Answer::Granted(self.next_number(), None);
        };
        let mut place = None;
        if line_use == LineUse::Join {
            let next = self.next_number();
            let line = self.model.lines.entry(command.name.clone()).or_default();
            place = Some(Place {
                number: line.stand(command, next, now),
                provisional: None,
            });
        }
        Answer::Busy(Busy { retry_after, place })
    }

    /// How long the asker should wait, or `None` if it may enter.
    fn obstacle(&mut self, line_use: LineUse) -> Option<Duration> {
        let Command { holder, kind, .. } = *self.command;
        let now = self.now;
        match self.lock() {
            Some(lock) if lock.has(holder, now) => return None,
            Some(lock) if lock.kind.is_exclusive() || kind.is_exclusive() => {
                return Some(lock.end - now);
            }
            _ => {}
        }
        let line = self.line()?;
        if line_use == LineUse::Skip {
            return None;
        }
        if !kind.is_exclusive() {
            let writer = line.first(true, None, now)?;
            if line
                .number_of(holder)
                .is_some_and(|number| number < writer.number)
            {
                return None;
            }
        }
        let head = line
            .head(Some(holder), now)
            .filter(|head| head.holder != holder)?;
        // Whoever finds the lock free passes it on, if its last holder has not.
        if self.lock().is_none() && head.kind.is_exclusive() {
            self.offer(head);
        }
        Some(head.due - now)
    }

    fn offer(&mut self, heir: Waiter) {
        self.enter(heir.holder, heir.kind, heir.due.min(self.now + heir.ttl));
        let offer = Offer {
            holder: heir.holder,
            place: heir.number,
            grant: self.next_number(),
        };
        self.signal = Some(Signal::Offered(offer));
    }

    fn extend_if_held_by(&mut self, holder: Holder) -> Answer {
        let command = self.command;
        if !self.is_held_by(holder) {
            return Answer::NotHeld;
        }
        self.enter(command.holder, command.kind, self.now + command.ttl);
        Answer::Extended(None)
    }

    fn release(&mut self, mode: ReleaseMode) -> Answer {
        let holder = self.command.holder;
        let was_held = self.lock().is_some_and(|lock| lock.remove(holder));
        self.drop_lock_if_over();
        let has_freed = was_held && self.lock().is_none();
        match mode {
            ReleaseMode::Quiet => {}
            ReleaseMode::Announce => self.signal = has_freed.then_some(Signal::Released),
            ReleaseMode::PassOn { .. } => {
                let has_left = !was_held && self.line().is_some_and(|line| line.leave(holder));
                if has_freed || has_left {
                    self.pass_on();
                }
            }
        }
        if was_held {
            Answer::Released { listeners: 0 }
        } else {
            Answer::NotHeld
        }
    }

    fn pass_on(&mut self) {
        let now = self.now;
        let held_as = self.lock().map(|lock| lock.kind);
        if held_as.is_some_and(Kind::is_exclusive) {
            return;
        }
        match self.line().and_then(|line| line.head(None, now)) {
            Some(head) if !head.kind.is_exclusive() => {
                let writer = self.line().and_then(|line| line.first(true, None, now));
                let below = writer.map_or(u64::MAX, |writer| writer.number);
                self.signal = Some(Signal::ReadersMayEnter { below });
            }
            _ if held_as.is_some() => {}
            Some(head) => self.offer(head),
            None => self.signal = Some(Signal::Released),
        }
    }

    fn downgrade(&mut self) -> Answer {
        let (holder, now) = (self.command.holder, self.now);
        match self.lock() {
            Some(lock) if lock.kind == Kind::Write && lock.has(holder, now) => {
                lock.kind = Kind::Read
            }
            _ => return Answer::NotHeld,
        }
        self.signal = Some(Signal::Released);
        Answer::Done
    }

    /// A claimant whose lease has ended still did the work, so it may record unless it has a successor.
    fn record(&mut self, record: &Bytes) -> Answer {
        let (command, now) = (self.command, self.now);
        if self.model.records.get(&command.name, now).is_some() {
            return Answer::Done;
        }
        if self.lock().is_some() && !self.is_held_by(command.holder) {
            return Answer::NotHeld;
        }
        self.model
            .records
            .insert(&command.name, record.clone(), now + command.ttl);
        self.free()
    }

    fn free(&mut self) -> Answer {
        self.model.locks.remove(&self.command.name);
        self.signal = Some(Signal::Released);
        Answer::Done
    }
}
