//! A model server, and the processes that listen to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::error::Cause;
use crate::name::LockName;
use crate::store::model::Model;
use crate::store::{Answer, Command, Failure, Op, Outcome, Signal};

type Subscriber = Box<dyn Fn(Signal) + Send>;

#[derive(Default)]
pub(super) struct Server(Mutex<State>);

#[derive(Default)]
struct State {
    model: Model,
    subscribers: BTreeMap<LockName, BTreeMap<usize, Subscriber>>,
    /// After a restart it grants nothing until the leases that it has forgotten have run out.
    closed_until: Option<Instant>,
}

impl Server {
    pub(super) fn new() -> Arc<Self> {
        Arc::default()
    }

    pub(super) fn run(&self, command: &Command) -> Outcome {
        let (mut state, now) = (self.0.lock(), Instant::now());
        if matches!(command.op, Op::Acquire(_) | Op::Claim | Op::ReadMark)
            && Some(now) < state.closed_until
        {
            return Err(Failure::NotSent(Cause::new(
                "the server has just restarted",
            )));
        }
        let (mut answer, signals) = state.model.run(command, now);
        for signal in signals {
            let Some(subscribers) = state.subscribers.get(&command.name) else {
                break;
            };
            subscribers
                .values()
                .for_each(|subscriber| subscriber(signal));
            if let Answer::Released { listeners } = &mut answer {
                *listeners = subscribers.len() as u32;
            }
        }
        Ok(answer)
    }

    pub(super) fn subscribe(&self, name: LockName, process: usize, subscriber: Subscriber) {
        subscriber(Signal::Listening);
        self.0
            .lock()
            .subscribers
            .entry(name)
            .or_default()
            .insert(process, subscriber);
    }

    pub(super) fn unsubscribe(&self, name: &LockName, process: usize) {
        if let Some(subscribers) = self.0.lock().subscribers.get_mut(name) {
            subscribers.remove(&process);
        }
    }

    /// Its tokens start again from `clock`, which is past every token that any server has given.
    pub(super) fn restart_empty(&self, lease: Duration, clock: u64) {
        let mut state = self.0.lock();
        state.model = Model::new(clock);
        state.closed_until = Some(Instant::now() + lease);
        for subscriber in std::mem::take(&mut state.subscribers)
            .values()
            .flat_map(BTreeMap::values)
        {
            subscriber(Signal::Closed);
        }
    }

    /// What it still has, apart from records and the subscriptions of the processes in `crashed`.
    pub(super) fn leftovers(&self, crashed: &[usize]) -> Option<&'static str> {
        let (mut state, now) = (self.0.lock(), Instant::now());
        if state.model.held(now).next().is_some() {
            Some("a lock")
        } else if state.model.has_permits_in_use(now) {
            Some("a permit")
        } else if state.model.has_waiters(now) {
            Some("a place in a line")
        } else if state
            .subscribers
            .values()
            .flat_map(BTreeMap::keys)
            .any(|process| !crashed.contains(process))
        {
            Some("a subscription")
        } else {
            None
        }
    }
}
