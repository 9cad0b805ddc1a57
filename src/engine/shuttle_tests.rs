//! The engine's threads under shuttle, which picks the next thread at every mutex and atomic.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use shuttle::scheduler::RandomScheduler;
use shuttle::thread;
use tokio::time::Instant;

use super::lease::Lease;
use super::request::{Deadline, LockRequest};
use super::shared::Engine;
use super::telemetry::Label;
use crate::config::Settings;
use crate::platform::IS_SCHEDULED;
use crate::store::Store;
use crate::store::memory::MemoryStore;
use crate::{Kind, Owner};

/// The clock stands still, and the runtime runs no task, so nothing here is rescued by a timer.
fn explore(test: fn(Arc<Engine>)) {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let _entered = runtime.enter();
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    config.max_steps = shuttle::MaxSteps::FailAfter(50_000);
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, 1000), config).run(move || {
        fastrand::seed(1);
        let engine = Engine::new(
            Store::new(Arc::new(MemoryStore::new())),
            Arc::default(),
            Settings::default(),
        );
        engine.has_watchdog.store(true, SeqCst);
        IS_SCHEDULED.set(true);
        test(engine.clone());
        IS_SCHEDULED.set(false);
        assert_eq!(engine.census().names, 0);
        assert!(matches!(
            poll(pin!(engine.store.inspect("name".into()))),
            Poll::Ready(Ok(None))
        ));
    });
}

fn poll<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Polls until the future is done, or gives up after `polls`.
fn drive<F: Future>(future: F, polls: usize) -> Option<F::Output> {
    let mut future = pin!(future);
    for _ in 0..polls {
        if let Poll::Ready(output) = poll(future.as_mut()) {
            return Some(output);
        }
        thread::yield_now();
    }
    None
}

fn acquire(engine: &Arc<Engine>, kind: Kind, polls: usize) -> Option<Arc<Lease>> {
    let mut request = LockRequest::new(&engine.settings, ["name"], Label::JOB);
    request.kind = kind;
    drive(
        engine.acquire(
            &request,
            &request.names[0],
            &Deadline::NEVER,
            &crate::Owner::of(engine.clone()).taker(&request),
        ),
        polls,
    )
    .map(Result::unwrap)
}

/// Each thread has a kind, and a number of polls after which it is cancelled.
fn contend(engine: &Arc<Engine>, threads: &[(Kind, usize)]) {
    let (inside, last_fence) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicI64::new(0)));
    let spawn = |&(kind, polls): &(Kind, usize)| {
        let (engine, inside, last_fence) = (engine.clone(), inside.clone(), last_fence.clone());
        thread::spawn(move || {
            let Some(lease) = acquire(&engine, kind, polls) else {
                return;
            };
            assert_eq!(inside.fetch_add(1, SeqCst), 0, "two holders");
            let (_, fence) = lease.current().unwrap();
            assert!(
                last_fence.swap(fence, SeqCst) < fence,
                "the token did not rise"
            );
            thread::yield_now();
            inside.fetch_sub(1, SeqCst);
            engine.hand_over_or_release(&lease, None);
        })
    };
    let threads: Vec<_> = threads.iter().map(spawn).collect();
    threads
        .into_iter()
        .for_each(|thread| thread.join().unwrap());
}

#[test]
fn the_queue_serves_everyone_one_at_a_time() {
    explore(|engine| {
        contend(
            &engine,
            &[Kind::Plain, Kind::Fair, Kind::Plain].map(|kind| (kind, usize::MAX)),
        )
    });
}

#[test]
fn a_lease_that_is_handed_to_a_waiter_as_it_leaves_goes_on_to_the_next() {
    explore(|engine| {
        contend(
            &engine,
            &[usize::MAX, 2, 6, usize::MAX].map(|polls| (Kind::Plain, polls)),
        )
    });
}

#[test]
fn a_scan_never_misses_a_lease_that_is_taken_beside_it() {
    explore(|engine| {
        let (scanner, lease) = (engine.clone(), Duration::from_secs(1));
        let scan = thread::spawn(move || drop(scanner.scan()));
        let guard = drive(
            Owner::of(engine.clone())
                .lock("name")
                .fixed_lease(lease)
                .into_future(),
            usize::MAX,
        );
        scan.join().unwrap();
        assert!(engine.schedule.next_scan() < Instant::now() + lease);
        assert!(guard.unwrap().is_ok());
    });
}

#[test]
fn an_eviction_and_a_release_free_the_place_once() {
    explore(|engine| {
        let lease = acquire(&engine, Kind::Plain, usize::MAX).unwrap();
        let (watchdog, evicted) = (engine.clone(), lease.clone());
        let eviction = thread::spawn(move || {
            evicted.lose("a test");
            watchdog.release(&evicted, None);
        });
        engine.hand_over_or_release(&lease, None);
        contend(&engine, &[(Kind::Plain, usize::MAX); 2]);
        eviction.join().unwrap();
    });
}
