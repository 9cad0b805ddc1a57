//! The periodic job and the leader, and the record of what they did.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::routing::{MethodRouter, get};
use axum_lock::{Guard, Locks, Tick};
use integration::jobs::Event;
use integration::{ms, unix_micros};
use serde::Serialize;
use tokio::time::sleep;

#[derive(Clone, Default, Serialize)]
struct Done {
    ticks: Vec<Ran>,
    terms: Vec<Term>,
}

#[derive(Clone, Serialize)]
struct Ran {
    tick: u64,
}

#[derive(Clone, Serialize)]
struct Term {
    start: u64,
    end: Option<u64>,
    fence: i64,
}

#[derive(Clone, Default)]
struct Log {
    done: Arc<Mutex<Done>>,
    /// What is printed outlives the process.
    prints: bool,
}

impl Log {
    fn with<T>(&self, action: impl FnOnce(&mut Done) -> T) -> T {
        action(&mut self.done.lock().expect("nothing panics under it"))
    }

    fn print(&self, tick: Option<u64>, fence: i64) {
        if self.prints {
            let event = Event {
                time: unix_micros(),
                tick,
                fence,
            };
            println!(
                "{}",
                serde_json::to_string(&event).expect("an event is JSON")
            );
        }
    }

    fn tick(&self, tick: &Tick) {
        let since_epoch = tick.scheduled().duration_since(SystemTime::UNIX_EPOCH);
        let scheduled = since_epoch.unwrap_or_default().as_millis() as u64;
        self.with(|done| done.ticks.push(Ran { tick: scheduled }));
        self.print(Some(scheduled), tick.fence());
    }

    async fn lead(&self, guard: Guard) {
        let (start, fence) = (unix_micros(), guard.fence());
        self.with(|done| {
            done.terms.push(Term {
                start,
                end: None,
                fence,
            })
        });
        let _ends = EndOfTerm(self);
        loop {
            self.print(None, fence);
            sleep(ms(10)).await;
        }
    }
}

struct EndOfTerm<'a>(&'a Log);

impl Drop for EndOfTerm<'_> {
    fn drop(&mut self) {
        self.0.with(|done| {
            done.terms
                .last_mut()
                .map(|term| term.end = Some(unix_micros()))
        });
    }
}

/// Starts the jobs, and returns the route that shows and stops them.
pub fn start(locks: &Locks, period: Option<Duration>, leads: bool, prints: bool) -> MethodRouter {
    let log = Log {
        prints,
        ..Log::default()
    };
    let mut tasks = Vec::new();
    if let Some(period) = period {
        let (every, log) = (locks.every("tick", period), log.clone());
        tasks.push(tokio::spawn(every.run(async move |tick| log.tick(&tick))).abort_handle());
    }
    if leads {
        let (leader, log) = (locks.leader("leader"), log.clone());
        tasks.push(
            tokio::spawn(leader.run(async move |guard| log.lead(guard).await)).abort_handle(),
        );
    }
    get(async move || Json(log.with(|done| done.clone()))).delete(async move || {
        for task in &tasks {
            task.abort();
        }
    })
}
