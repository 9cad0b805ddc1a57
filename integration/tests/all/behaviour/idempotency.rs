use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::http::{Method, Request, StatusCode};
use axum::routing::post;
use axum_lock::{Idempotency, IdempotencyLayer, Locks, RecordState};
use futures_util::future::join_all;
use integration::{eventually, ms};
use tower::ServiceExt;

use super::Pair;
use crate::support::{LEASE, SOON, WINDOW_MS};

super::cases![
    duplicates_run_once_and_get_its_answer,
    a_refusal_is_not_recorded,
    a_record_expires,
    a_record_is_looked_up_and_forgotten
];

/// The handler sleeps for as many milliseconds as the body says, or refuses with 429.
fn app(layer: IdempotencyLayer, runs: &Arc<AtomicUsize>) -> Router {
    let runs = runs.clone();
    let handler = move |claim: Idempotency, body: String| async move {
        runs.fetch_add(1, SeqCst);
        tokio::time::sleep(ms(body
            .parse()
            .map_err(|_| StatusCode::TOO_MANY_REQUESTS)?))
        .await;
        Ok::<_, StatusCode>([&[0, 255][..], &claim.fence().to_be_bytes()].concat())
    };
    Router::new().route("/", post(handler).route_layer(layer))
}

fn layer(locks: &Locks) -> IdempotencyLayer {
    IdempotencyLayer::api(locks, |_| Some("caller"))
}

async fn send(app: &Router, body: impl ToString) -> (u16, Bytes) {
    let request = Request::post("/")
        .header("idempotency-key", "k")
        .body(Body::from(body.to_string()))
        .unwrap();
    let response = app.clone().oneshot(request).await.unwrap();
    (
        response.status().as_u16(),
        to_bytes(response.into_body(), usize::MAX).await.unwrap(),
    )
}

async fn duplicates_run_once_and_get_its_answer(Pair { a, b }: Pair) {
    let (runs, work) = (Arc::default(), 3 * LEASE.as_millis());
    let apps = [&a, &b].map(|locks| app(layer(locks).wait(2 * SOON), &runs));
    let impatient = async {
        eventually("the first is running", async || runs.load(SeqCst) > 0).await;
        send(&app(layer(&b), &runs), work).await.0
    };
    let (answers, refused) = tokio::join!(
        join_all((0..20).map(|index| send(&apps[index % 2], work))),
        impatient
    );
    assert!(
        answers
            .iter()
            .all(|answer| answer.0 == 200 && *answer == answers[0]),
        "{answers:?}"
    );
    assert_eq!(
        (refused, send(&apps[1], 0).await.0, runs.load(SeqCst)),
        (409, 422, 1)
    );
}

async fn a_refusal_is_not_recorded(Pair { a, b }: Pair) {
    let runs = Arc::default();
    assert_eq!(send(&app(layer(&a), &runs), "refuse").await.0, 429);
    assert_eq!(send(&app(layer(&b), &runs), 0).await.0, 200);
    assert_eq!(runs.load(SeqCst), 2);
}

async fn a_record_expires(Pair { a, .. }: Pair) {
    let app = app(layer(&a).keep_for(ms(300)), &Arc::default());
    let first = send(&app, 0).await;
    eventually("the key runs again", async || {
        Some(send(&app, 0).await).is_some_and(|next| next.0 == 200 && next != first)
    })
    .await;
}

async fn a_record_is_looked_up_and_forgotten(Pair { a, b }: Pair) {
    let (runs, other) = (Arc::default(), layer(&b));
    let (app, id) = (
        app(layer(&a), &runs),
        other.record_id("caller", Method::POST, "/", "k"),
    );
    let seen_running = eventually("it is running", async || {
        matches!(other.look_up(&id).await.unwrap(), RecordState::Running)
    });
    tokio::join!(send(&app, WINDOW_MS), seen_running);
    // A quorum's slowest member may still have the claim, and get the record after it was forgotten.
    eventually("it runs again", async || {
        let is_done = matches!(other.look_up(&id).await.unwrap(), RecordState::Done(_));
        is_done && other.forget(&id).await.unwrap() && send(&app, 0).await.0 == 200
    })
    .await;
    assert_eq!(runs.load(SeqCst), 2);
}
