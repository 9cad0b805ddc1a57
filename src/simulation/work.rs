//! What the simulated callers do, through the public API.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, Request};
use axum::response::Response;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};

use super::checker::{Ask, Checker};
use crate::{Error, Guard, IdempotencyLayer, Kind, LockLayer, Locks};

const NAMES: [(&str, &[Kind]); 3] = [
    ("plain", &[Kind::Plain]),
    ("exclusive", &[Kind::Plain, Kind::Fair, Kind::Write]),
    (
        "shared",
        &[Kind::Plain, Kind::Read, Kind::Read, Kind::Write],
    ),
];

#[derive(Clone)]
pub(super) struct Caller {
    pub(super) process: usize,
    pub(super) locks: Locks,
    pub(super) checker: Arc<Checker>,
    /// The index of the name that most of this seed's work is on.
    pub(super) favourite: usize,
    pub(super) may_lose_records: bool,
    pub(super) has_restarts: bool,
}

pub(super) fn millis(range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}

impl Caller {
    pub(super) async fn work(self, steps: usize) {
        for _ in 0..steps {
            match fastrand::u8(..15) {
                0..5 => self.job().await,
                5..7 => self.impatient_job().await,
                7 => self.set().await,
                8 => self.nested().await,
                9 => self.request().await,
                10 | 11 => self.once().await,
                12 => self.stored_result().await,
                _ => self.permits().await,
            }
            if fastrand::bool() {
                sleep(millis(0..60)).await;
            }
        }
    }

    fn ask(&self, index: usize, is_patient: bool) -> Ask {
        let (name, kinds) = NAMES[index];
        let kind = kinds[fastrand::usize(..kinds.len())];
        let kind = if self.locks.supports(kind) {
            kind
        } else {
            Kind::Plain
        };
        Ask {
            process: self.process,
            name,
            kind,
            since: Instant::now(),
            is_patient,
        }
    }

    fn start_asking(&self, is_patient: bool) -> Ask {
        let index = if fastrand::u8(..4) == 0 {
            fastrand::usize(..NAMES.len())
        } else {
            self.favourite
        };
        let ask = self.ask(index, is_patient);
        self.checker.asks(ask);
        ask
    }

    fn refused(&self, ask: Ask, error: &Error, is_expected: bool) {
        self.checker.note(format_args!(
            "process {} gave up on {}: {error}",
            self.process, ask.name
        ));
        self.checker.stops_asking(ask);
        self.checker.require(
            is_expected || !self.checker.is_calm(),
            format_args!("refused for no reason: {error}"),
        );
    }

    /// Most holds are short enough for a hand-over, and a few outlast a lease.
    async fn hold(&self, ask: Ask, guard: Guard) {
        let guard = self.checker.enters(ask, guard);
        let longest = if fastrand::u8(..16) == 0 {
            4000
        } else {
            [6, 6, 60][fastrand::usize(..3)]
        };
        sleep(millis(2..longest)).await;
        self.checker.require(
            !guard.is_lost() || !self.checker.is_calm(),
            "a lock was lost for no reason",
        );
        self.checker.uses(ask.name);
    }

    async fn job(&self) {
        let ask = self.start_asking(true);
        match self.locks.lock(ask.name).kind(ask.kind).await {
            Ok(guard) => self.hold(ask, guard).await,
            Err(error) => self.refused(ask, &error, false),
        }
    }

    /// It has a short wait or none, or is cancelled.
    async fn impatient_job(&self) {
        let ask = self.start_asking(false);
        let acquire = self.locks.lock(ask.name).kind(ask.kind);
        let result = match fastrand::u8(..3) {
            0 => acquire.no_wait().await,
            1 => acquire.wait(millis(1..100)).await,
            _ => timeout(millis(0..40), acquire)
                .await
                .unwrap_or(Err(Error::Busy)),
        };
        match result {
            Ok(guard) => self.hold(ask, guard).await,
            Err(error) => self.refused(ask, &error, matches!(error, Error::Busy)),
        }
    }

    /// Sets have names of their own, since a set's first name is held unseen while it waits.
    async fn set(&self) {
        let mut names = ["a", "b", "c"];
        fastrand::shuffle(&mut names);
        let names = &names[..2];
        let Ok(guard) = self.locks.lock_all(names.iter().copied()).await else {
            return self
                .checker
                .require(!self.checker.is_calm(), "a set was refused");
        };
        let hold = |name| {
            let ask = Ask {
                name,
                ..self.ask(0, false)
            };
            self.hold(ask, guard.clone())
        };
        join_all(names.iter().copied().map(hold)).await;
    }

    /// Branches that re-enter a lock, and must do so one at a time.
    async fn branches(&self, ask: Ask, outer: &Guard) {
        let inside = AtomicU32::new(0);
        let branch = async || {
            let Ok(guard) = self.locks.lock(ask.name).await else {
                return;
            };
            if guard.fence() != outer.fence() {
                return self
                    .checker
                    .require(outer.is_lost(), "a branch did not re-enter");
            }
            self.checker.require(
                inside.fetch_add(1, Relaxed) == 0,
                "two branches entered at once",
            );
            sleep(millis(1..3)).await;
            inside.fetch_sub(1, Relaxed);
        };
        join_all([branch(), branch()]).await;
    }

    async fn inside(&self, ask: Ask, guard: Guard) {
        let guard = self.checker.enters(ask, guard);
        sleep(millis(2..4)).await;
        self.branches(ask, &guard).await;
        self.checker.uses(ask.name);
    }

    async fn nested(&self) {
        let ask = self.start_asking(true);
        let result = self
            .locks
            .lock(ask.name)
            .kind(ask.kind)
            .run(|guard| self.inside(ask, guard));
        if let Err(error) = result.await {
            self.refused(ask, &error, false);
        }
    }

    /// A request under a layer, whose client may hang up.
    async fn request(&self) {
        let (ask, caller) = (self.start_asking(false), self.clone());
        let handler = service_fn(move |request: Request| {
            let caller = caller.clone();
            async move {
                let guard = Guard::from_request_parts(&mut request.into_parts().0, &())
                    .await
                    .unwrap();
                caller.inside(ask, guard).await;
                Ok::<_, Infallible>(Response::new(Body::empty()))
            }
        });
        let service = LockLayer::new(&self.locks, ask.name)
            .kind(ask.kind)
            .layer(handler);
        let patience = if fastrand::bool() {
            millis(0..40)
        } else {
            Duration::from_mins(1)
        };
        _ = timeout(patience, service.oneshot(Request::new(Body::empty()))).await;
        self.checker.stops_asking(ask);
    }

    /// A request with an idempotency key. A replay proves that its work is recorded.
    async fn once(&self) {
        let (key, checker) = (fastrand::u8(..2), self.checker.clone());
        let handler = service_fn(move |_: Request| {
            let checker = checker.clone();
            async move {
                checker.starts_once(key);
                if checker.is_calm() {
                    checker.finishes_once(key);
                }
                sleep(millis(0..30)).await;
                Ok::<_, Infallible>(Response::new(Body::empty()))
            }
        });
        let service = IdempotencyLayer::api(&self.locks, |_| Some(1))
            .wait(millis(0..2000))
            .layer(handler);
        let request = Request::post("/").header("idempotency-key", key.to_string());
        let Ok(response) = service.oneshot(request.body(Body::empty()).unwrap()).await;
        self.checker.note(format_args!(
            "process {} got {} for key {key}",
            self.process,
            response.status()
        ));
        if response.headers().contains_key("idempotent-replayed") && !self.may_lose_records {
            self.checker.finishes_once(key);
        }
    }
}
