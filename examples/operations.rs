//! The admin page under lively traffic, with a readiness probe, metrics and a graceful shutdown.
//!
//! ```sh
//! cargo run --example operations
//! ```
//!
//! Then open <http://127.0.0.1:3000/admin>. It needs no Redis. To see a fleet, start several copies with
//! one `REDIS_URL` and different `PORT`s. With `--features metrics`, `/metrics` has figures for Prometheus.

use std::env;
use std::error::Error;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::routing::{get, post};
use axum_lock::{Admin, IdempotencyLayer, LockLayer, Locks};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;
use tower::ServiceExt;

async fn work(millis: std::ops::Range<u64>) {
    sleep(Duration::from_millis(fastrand::u64(millis))).await;
}

/// A mistake, on purpose. It takes the second lock while it holds the first, so two swaps can deadlock.
async fn swap(
    State(locks): State<Locks>,
    Path((_, other)): Path<(String, String)>,
) -> Result<(), axum_lock::Error> {
    work(300..400).await;
    locks
        .lock(("seat", other))
        .run(|_guard| work(50..100))
        .await
}

async fn ready(State(locks): State<Locks>) -> Result<(), axum_lock::Error> {
    locks.status().ready
}

fn routes(locks: &Locks) -> Router {
    let lock = |template: &str| LockLayer::new(locks, template);
    let idempotent =
        IdempotencyLayer::api(locks, |_| Some("demo")).keep_for(Duration::from_mins(1));
    Router::new()
        .route(
            "/accounts/{id}/withdraw",
            post(|| work(100..700)).route_layer(lock("account:{id}")),
        )
        .route(
            "/tenants/{id}/exports",
            post(|| work(2000..6000)).route_layer(lock("export:{id}").permits(2)),
        )
        .route(
            "/seats/{id}/swap/{other}",
            post(swap).route_layer(lock("seat:{id}")),
        )
        .route(
            "/payments",
            post(|| work(500..2500)).route_layer(idempotent),
        )
        .route("/ready", get(ready))
        // This listens on loopback only. In production, put your own authentication in front of it.
        .nest_service("/admin", Admin::new(locks).allow_force_release().router())
        .with_state(locks.clone())
}

/// Starts `count` clients, each of which keeps calling a path that it picks.
fn call(app: &Router, count: usize, pick: fn() -> String) {
    for _ in 0..count {
        let app = app.clone();
        tokio::spawn(async move {
            loop {
                let id = format!("{:08x}", fastrand::u32(..));
                let request = Request::post(pick())
                    .header("x-request-id", &id)
                    .header("idempotency-key", &id);
                _ = app
                    .clone()
                    .oneshot(request.body(Body::empty()).expect("a valid request"))
                    .await;
                work(0..1500).await;
            }
        });
    }
}

fn make_traffic(app: &Router, locks: &Locks) {
    call(app, 10, || {
        format!("/accounts/{}/withdraw", 1000 + 40 / fastrand::u32(1..50))
    });
    call(app, 4, || {
        format!(
            "/tenants/{}/exports",
            ["acme", "acme", "acme", "globex"][fastrand::usize(..4)]
        )
    });
    call(app, 1, || "/seats/12A/swap/14C".to_owned());
    call(app, 1, || "/seats/14C/swap/12A".to_owned());
    call(app, 1, || "/payments".to_owned());
    tokio::spawn(
        locks
            .every("invoices", Duration::from_secs(10))
            .run(async |_tick| work(1000..3000).await),
    );
    tokio::spawn(
        locks
            .leader("outbox")
            .run(async |_guard| std::future::pending::<()>().await),
    );
}

/// Orchestrators stop a process with SIGTERM, and people with Ctrl-C.
async fn stop_signal() {
    #[cfg(unix)]
    if let Ok(mut terminate) =
        tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())
    {
        return tokio::select! { _ = terminate.recv() => {}, _ = tokio::signal::ctrl_c() => {} };
    }
    _ = tokio::signal::ctrl_c().await;
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().init();
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let locks = match env::var("REDIS_URL") {
        Ok(url) => Locks::connect(url).await?,
        Err(_) => Locks::in_memory(),
    };
    let app = routes(&locks).route("/metrics", get(async move || prometheus.render()));
    make_traffic(&app, &locks);

    let port = env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("open http://{}/admin", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(stop_signal())
        .await?;
    locks.shutdown().await;
    Ok(())
}
