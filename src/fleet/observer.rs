//! The one task that answers the other processes and samples this one's waits. It holds its engine
//! weakly, and ends when that is dropped.

use std::convert::Infallible;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ahash::HashMap;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::mailbox::Mailbox;
use super::process::Fleet;
use super::slow::{SLOW, SlowWaits};
use crate::backoff::Backoff;
use crate::engine::{Engine, Role, WaitAlarm};
use crate::name::LockName;
use crate::platform;

/// The pause between samples while anyone waits. It grows with the number of names to look at, so that
/// sampling stays a small part of the process's time.
const SAMPLE_PAUSE: Duration = Duration::from_millis(100);
const PAUSE_FOR_EACH_NAME: Duration = Duration::from_micros(5);
/// The longest pause before subscribing again.
const MAX_LISTEN_PAUSE: Duration = Duration::from_secs(1);

struct Observer {
    fleet: Arc<Fleet>,
    engine: Weak<Engine>,
    alarm: Arc<WaitAlarm>,
}

impl Fleet {
    /// Starts the task on the current runtime, unless it is running or there is none.
    pub(crate) fn start(self: &Arc<Self>, engine: &Arc<Engine>) {
        if !self.has_observer.load(Relaxed)
            && let Ok(runtime) = Handle::try_current()
            && !self.has_observer.swap(true, SeqCst)
        {
            let observer = Observer {
                fleet: self.clone(),
                engine: Arc::downgrade(engine),
                alarm: engine.wait_alarm.clone(),
            };
            platform::spawn(&runtime, async move {
                tokio::select! {
                    biased;
                    _ = observer.answer() => {}
                    _ = observer.sample() => {}
                }
            });
        }
    }
}

impl Observer {
    async fn answer(&self) -> Option<Infallible> {
        if !self.engine.upgrade()?.store.backend().is_shared() {
            return std::future::pending().await;
        }
        let (mailbox, mut messages) = Mailbox::new();
        let receive = async {
            loop {
                let message = messages.recv().await?;
                self.fleet.receive(&self.engine.upgrade()?, &message);
            }
        };
        // One member of a quorum may keep failing while the others deliver, so the two run side by side.
        tokio::select! {
            biased;
            ended = self.stay_subscribed(&mailbox) => ended,
            ended = receive => ended,
        }
    }

    async fn stay_subscribed(&self, mailbox: &Arc<Mailbox>) -> Option<Infallible> {
        let mut backoff = Backoff::default();
        loop {
            mailbox.listen(self.engine.upgrade()?.store.backend(), &self.fleet.client);
            let listening = Instant::now();
            mailbox.closed.notified().await;
            if listening.elapsed() > 4 * MAX_LISTEN_PAUSE {
                backoff = Backoff::default();
            }
            sleep(backoff.next(MAX_LISTEN_PAUSE)).await;
        }
    }

    async fn sample(&self) -> Option<Infallible> {
        let mut slow = SlowWaits::default();
        let mut last_sample = Instant::now();
        loop {
            // It is armed first, so a wait that this sample misses still rings it.
            self.alarm.arm();
            let (engine, now) = (self.engine.upgrade()?, Instant::now());
            let mut waited: HashMap<LockName, Duration> = HashMap::default();
            let names = engine.for_each_wait(|name, wait| {
                // A leader's standby and a tick's other replicas are meant to wait.
                if wait.taker.role != Role::Caller {
                    return;
                }
                // A wait stands for all those that began and ended since the last sample.
                *waited.entry(name.clone()).or_default() += now - last_sample;
                if (last_sample..now).contains(&(wait.since + SLOW)) {
                    slow.add(name, wait);
                }
            });
            last_sample = now;
            let is_quiet = waited.is_empty();
            self.fleet.hot.lock().add(waited);
            slow.warn(&self.fleet, &engine).await;
            drop(engine);

            if is_quiet && slow.is_empty() {
                self.alarm.rung().await;
                last_sample = Instant::now();
            }
            // If the alarm rang because the engine was dropped, the task ends without a pause.
            if self.engine.strong_count() > 0 {
                sleep(SAMPLE_PAUSE + PAUSE_FOR_EACH_NAME * names as u32).await;
            }
        }
    }
}

impl Drop for Observer {
    /// Lets it be started again if its runtime has stopped.
    fn drop(&mut self) {
        self.fleet.has_observer.store(false, SeqCst);
    }
}
