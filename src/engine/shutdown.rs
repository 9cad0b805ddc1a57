//! Shutting down: jobs get the default wait to finish, requests get their longest hold, and then
//! everything is released.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::shared::Engine;
use crate::config::Settings;
use crate::platform;

struct Task(Arc<Engine>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.unfinished.fetch_sub(1, SeqCst);
    }
}

impl Engine {
    /// Runs a task that a shutdown waits for. Outside a runtime it is dropped.
    pub(crate) fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        self.unfinished.fetch_add(1, SeqCst);
        let counted = Task(self.clone());
        platform::spawn(&runtime, async move {
            task.await;
            drop(counted);
        });
    }

    /// Completes once the shutdown has begun.
    pub(crate) async fn closing(&self) {
        let began = self.began_closing.notified();
        if !self.is_closing.load(SeqCst) {
            began.await;
        }
    }

    pub(crate) async fn shut_down(&self) {
        self.is_closing.store(true, SeqCst);
        self.began_closing.notify_waiters();
        let Settings {
            wait,
            longest_hold,
            lease,
            ..
        } = self.settings;
        let (start, held) = (Instant::now(), || self.census().held > 0);

        // A detached request may wait for as long as the longest hold, and then hold for as long.
        let requests = || {
            let mut has_requests = self.unfinished.load(SeqCst) > 0;
            self.queues
                .for_each_lease(|lease| has_requests |= lease.is_held_by_request());
            has_requests
        };
        wait_while(start + wait, || held() || requests()).await;
        self.revoke("the process is shutting down", |lease| {
            !lease.is_held_by_request()
        });
        if requests() {
            tracing::warn!(
                unfinished = self.unfinished.load(SeqCst),
                "shutdown is waiting for requests and for records; if it is cut short, their work may run again"
            );
        }
        wait_while(start + 2 * longest_hold, requests).await;

        self.revoke("the process is shutting down", |_| true);
        let patience = wait.clamp(self.settings.store_timeout().min(lease), lease);
        wait_while(Instant::now() + patience, || {
            self.census().names > 0 || self.store.backend().owes_releases()
        })
        .await;
    }
}

async fn wait_while(end: Instant, busy: impl Fn() -> bool) {
    while busy() && Instant::now() < end {
        sleep(Duration::from_millis(5)).await;
    }
}
