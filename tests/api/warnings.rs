//! What is logged about slow waits and deadlocks.

use std::io::Write;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum_lock::{LockLayer, Locks};
use futures_util::future::join_all;
use tokio::time::sleep;
use tracing::subscriber::DefaultGuard;

use crate::support::{App, Gate, request, secs};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    fn capture() -> (Self, DefaultGuard) {
        let log = Self::default();
        let writer = log.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_writer(move || writer.clone())
            .finish();
        (log, tracing::subscriber::set_default(subscriber))
    }

    fn lines_with(&self, text: &str) -> Vec<String> {
        let all = String::from_utf8(self.0.lock().unwrap().clone()).unwrap();
        all.lines()
            .filter(|line| line.contains(text))
            .map(str::to_owned)
            .collect()
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_wait_is_logged_once_with_its_name_and_holder() {
    let ((log, _capturing), locks, gate) = (Log::capture(), Locks::in_memory(), Gate::new());
    let app = Router::new().route(
        "/{id}",
        gate.handler().layer(LockLayer::new(&locks, "res:{id}")),
    );
    tokio::spawn(app.send(request("POST /a%0Ab", &[("x-request-id", "first")], ())));
    gate.until_runs((1, 0)).await;
    _ = locks.lock(("res", "a\nb")).wait(secs(1) / 2).await;
    assert!(log.lines_with("WARN").is_empty());

    app.ask("PUT /a%0Ab").await.assert_problem(409, "busy");
    let [line] = &log.lines_with("WARN")[..] else {
        panic!("{:?}", log.lines_with(""));
    };
    for part in [
        "res:a%0Ab",
        "holder=\"POST /{id} on",
        "request first",
        "waiter=\"PUT /{id}",
    ] {
        assert!(line.contains(part), "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn warnings_are_bounded_and_standbys_cause_none() {
    let ((log, _capturing), locks) = (Log::capture(), Locks::in_memory());
    for _ in 0..2 {
        tokio::spawn(
            locks
                .leader("job")
                .run(async |_| std::future::pending::<()>().await),
        );
    }
    sleep(secs(5)).await;
    assert!(log.lines_with("WARN").is_empty());

    let _held = join_all((0..1000).map(|index| locks.lock(("n", index)).into_future())).await;
    let wait = async |index: u32| {
        sleep(secs(5) * index / 1000).await;
        locks.lock(("n", index)).wait(secs(3)).await
    };
    join_all((0..1000).map(wait)).await;
    assert!((5..=21).contains(&log.lines_with("WARN").len()));
}

#[tokio::test(start_paused = true)]
async fn a_cycle_is_logged_once_and_ends_only_by_its_waits() {
    for (pairs, is_cycle) in [
        ([("a", "b"), ("b", "c"), ("c", "a")], true),
        ([("a", "b"), ("b", "c"), ("c", "d")], false),
    ] {
        let ((log, _capturing), locks) = (Log::capture(), Locks::in_memory());
        let _bystander = locks.lock("d").await.unwrap();
        let job = |(first, second): (&'static str, &'static str)| {
            let locks = locks.clone();
            tokio::spawn(async move {
                let _first = locks.lock(first).await.unwrap();
                sleep(secs(1)).await;
                drop(locks.lock(second).wait(secs(8)).await);
            })
        };
        let start = tokio::time::Instant::now();
        join_all(pairs.map(job)).await;
        assert_eq!(start.elapsed().as_secs(), 9);
        let lines = log.lines_with("deadlock");
        assert_eq!(lines.len(), usize::from(is_cycle), "{lines:?}");
        for (line, (first, second)) in lines.iter().cycle().zip(pairs) {
            assert!(
                line.contains(&format!("holding `{first}` and waiting for `{second}`"))
                    && line.contains(file!())
            );
        }
    }
}
