//! Permits on a layer, in an extractor and in a job.

use axum::Router;
use axum::extract::Path;
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum_lock::{Error, LockLayer, LockName, Lockable, Locked, Locks};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::support::{App, Gate, answering, channel_body, request, secs, until_status};

#[derive(serde::Deserialize)]
struct Plan(u32);

impl Lockable for Plan {
    fn lock_names(&self) -> impl IntoIterator<Item: Into<LockName>> {
        ["export"]
    }

    fn permits(&self, _: &Parts) -> Option<u32> {
        Some(self.0)
    }
}

#[tokio::test(start_paused = true)]
async fn layers_extractors_and_jobs_share_a_names_permits() {
    let (locks, gate) = (Locks::in_memory(), Gate::new());
    let by_header = LockLayer::new(&locks, "export")
        .permits_from(|parts| parts.headers.get("plan")?.to_str().ok()?.parse().ok());
    let app = Router::new()
        .route(
            "/fixed",
            gate.handler()
                .layer(LockLayer::new(&locks, "export").permits(3)),
        )
        .route("/header", gate.handler().layer(by_header))
        .route(
            "/{plan}",
            post(async |_: Locked<Path<Plan>>| ()).layer(LockLayer::scope(&locks)),
        );
    let _job = locks.lock("export").permits(3).await.unwrap();
    let running = [
        app.send(request("POST /fixed", &[], ())),
        app.send(request("POST /header", &[("plan", "3")], ())),
    ];
    let running = tokio::spawn(join_all(running));
    gate.until_runs((2, 0)).await;

    app.ask("POST /fixed")
        .await
        .assert_problem(429, "no_permit");
    app.ask("POST /3").await.assert_problem(429, "no_permit");
    app.ask("POST /header")
        .await
        .assert_problem(400, "number of permits");
    assert_eq!(app.ask("POST /4").await.status, 200);
    gate.open();
    assert!(
        running
            .await
            .unwrap()
            .iter()
            .all(|reply| reply.status == 200)
    );
}

#[tokio::test(start_paused = true)]
async fn a_permit_is_held_to_the_end_of_a_stream() {
    let (locks, (sender, body)) = (Locks::in_memory(), channel_body());
    let app = Router::new().route(
        "/",
        answering(body).layer(LockLayer::new(&locks, "x").permits(1)),
    );
    let response = app.oneshot(request("GET /", &[], ())).await.unwrap();
    assert!(matches!(
        locks.lock("x").permits(1).wait(secs(100)).await,
        Err(Error::NoPermit)
    ));
    drop(sender);
    axum::body::to_bytes(response.into_body(), 0).await.unwrap();
    until_status(&locks, 0, 0).await;
}

/// Six branches that each hold one of three permits for 20 s. Returns how many seconds that took.
async fn fan_out(locks: &Locks) -> u64 {
    let start = Instant::now();
    let branch = |_| {
        locks
            .lock("api")
            .permits(3)
            .wait(secs(600))
            .run(|_| sleep(secs(20)))
    };
    assert!(join_all((0..6).map(branch)).await.iter().all(Result::is_ok));
    start.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn branches_each_take_a_permit_unless_they_run_inside_one() {
    let locks = Locks::in_memory();
    assert_eq!(fan_out(&locks).await, 40);
    assert_eq!(
        locks.lock("other").run(|_| fan_out(&locks)).await.unwrap(),
        40
    );
    assert_eq!(
        locks
            .lock("api")
            .permits(1)
            .run(|_| fan_out(&locks))
            .await
            .unwrap(),
        120
    );

    let inner = locks.clone();
    let handler = get(async move || fan_out(&inner).await.to_string());
    let app = Router::new().route("/", handler.layer(LockLayer::scope(&locks)));
    assert_eq!(app.ask("GET /").await.text(), "40");
}

#[tokio::test(start_paused = true)]
async fn a_run_that_loses_its_permit_is_stopped() {
    let (locks, faults) = Locks::builder().in_memory_with_faults();
    let work = async |permit: axum_lock::Guard| {
        assert!(matches!(permit.pass().await, Err(Error::Unsupported(_))));
        faults.lose("x");
        sleep(secs(1)).await;
    };
    assert!(matches!(
        locks.lock("x").permits(2).run(work).await,
        Err(Error::Lost)
    ));
    assert!(matches!(
        locks.lock("%%x").permits(2).await,
        Err(Error::ReservedName)
    ));
}

#[tokio::test(start_paused = true)]
async fn a_fan_out_that_is_under_way_outlasts_a_shutdown() {
    let locks = Locks::builder().wait(secs(100)).in_memory();
    let job = locks.lock("other").run(async |_| {
        sleep(secs(2)).await;
        fan_out(&locks).await
    });
    let stop = async {
        sleep(secs(1)).await;
        locks.shutdown().await;
    };
    assert_eq!(tokio::join!(job, stop).0.unwrap(), 40);
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_stopped_if_it_loses_its_second_permit() {
    let locks = Locks::in_memory();
    let inner = locks.clone();
    let handler = get(async move || {
        let _first = inner.lock("x").permits(2).await.unwrap();
        let _second = inner
            .lock("x")
            .permits(2)
            .fixed_lease(secs(1))
            .await
            .unwrap();
        sleep(secs(5)).await;
    });
    let app = Router::new().route("/", handler.layer(LockLayer::scope(&locks)));
    app.ask("GET /").await.assert_problem(503, "lost");
}
