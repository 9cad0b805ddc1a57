//! The in-memory store, for one process. It answers each command before `submit` returns.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ahash::HashMap;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::backend::Backend;
use super::command::{Answer, Command, Failure, Op, Outcome, Reply};
use super::listing::Page;
use super::model::Model;
use super::signal::{Listener, Signal};
use crate::error::{Cause, Error};
use crate::name::{LockName, RESERVED};
use crate::platform::Mutex;

/// New claims are refused while the records take more than this.
const MAX_RECORD_BYTES: usize = 1 << 30;
const PAGE_SIZE: usize = 200;
const DOWN: &str = "the in-memory store has been set to be down";

pub(crate) struct MemoryStore {
    tables: Mutex<Tables>,
    /// When it was made, by tokio's clock and since the Unix epoch.
    made: (Instant, Duration),
}

struct Tables {
    model: Model,
    /// Set while a test has taken the store down.
    down_since: Option<Instant>,
    listeners: HashMap<LockName, Arc<dyn Listener>>,
}

impl MemoryStore {
    /// Its tokens start from the clock, so that those kept in a database stay valid after a restart.
    pub(crate) fn new() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let model = Model::new(since_epoch.as_micros() as u64);
        let tables = Tables {
            model,
            down_since: None,
            listeners: HashMap::default(),
        };
        Self {
            tables: Mutex::new(tables),
            made: (Instant::now(), since_epoch),
        }
    }

    pub(crate) fn set_down(&self, is_down: bool) {
        let since = &mut self.tables.lock().down_since;
        *since = is_down.then(|| since.unwrap_or_else(Instant::now));
    }

    fn run(&self, command: &Command) -> Outcome {
        let now = Instant::now();
        let mut tables = self.tables.lock();
        // Redis would get these when it is back, and until then nobody can tell the difference.
        let is_retried = matches!(command.op, Op::Release(_) | Op::Downgrade);
        if tables.down_since.is_some() {
            if is_retried {
                tables.model.run(command, now);
            }
            return Err(Failure::NotSent(Cause::new(DOWN)));
        }
        if matches!(command.op, Op::Claim) && tables.model.record_bytes() > MAX_RECORD_BYTES {
            return match tables
                .model
                .run(&command.with(Op::Fetch { size: 0 }), now)
                .0
            {
                Answer::NotHeld => Err(Failure::NotSent(Cause::new(
                    "the in-memory store is full of records",
                ))),
                recorded => Ok(recorded),
            };
        }
        let (answer, signals) = tables.model.run(command, now);
        for signal in signals {
            if let Some(listener) = tables.listeners.get(&command.name) {
                listener.hear(signal);
            }
        }
        Ok(answer)
    }
}

impl Backend for MemoryStore {
    fn submit(&self, command: Command, reply: Reply) {
        reply.send(self.run(&command));
    }

    fn watch(&self, name: &LockName, listener: Arc<dyn Listener>) {
        let mut tables = self.tables.lock();
        listener.hear(Signal::Listening);
        tables.listeners.insert(name.clone(), listener);
    }

    fn unwatch(&self, name: &LockName) {
        self.tables.lock().listeners.remove(name);
    }

    /// The cursor is the last name of the page before.
    fn list<'a>(&'a self, cursor: &'a str) -> BoxFuture<'a, Result<Page, Error>> {
        if let Err(cause) = self.health() {
            return Box::pin(std::future::ready(Err(Error::Unavailable(cause))));
        }
        let (tables, now) = (self.tables.lock(), Instant::now());
        let is_listed =
            |name: &&LockName| name.as_str() > cursor && !name.as_str().starts_with(RESERVED);
        let mut names: Vec<_> = tables.model.held(now).filter(is_listed).collect();
        let mut next = None;
        if names.len() > PAGE_SIZE {
            next = Some(names.select_nth_unstable(PAGE_SIZE - 1).1.to_string());
            names.truncate(PAGE_SIZE);
        }
        names.sort_unstable();
        let locks = names
            .iter()
            .filter_map(|name| tables.model.info(name, now))
            .collect();
        Box::pin(std::future::ready(Ok(Page { locks, next })))
    }

    fn health(&self) -> Result<(), Cause> {
        match self.tables.lock().down_since {
            Some(_) => Err(Cause::new(DOWN)),
            None => Ok(()),
        }
    }

    /// A test that has paused tokio's clock moves that one ahead of the system's.
    fn unix_time(&self) -> Duration {
        let system = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        system.max(self.made.1 + self.made.0.elapsed())
    }

    fn outage(&self, _name: &LockName) -> Option<(Instant, Cause)> {
        Some((self.tables.lock().down_since?, Cause::new(DOWN)))
    }
}
