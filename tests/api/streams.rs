//! Bodies, in both directions.

use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::HeaderMap;
use axum::routing::{get, post};
use axum_lock::{LockLayer, Locked, Locks};
use http_body_util::{BodyExt, Full};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::support::{App, Id, Reply, answering, channel_body, request, secs, until_status};

async fn respond(locks: &Locks, body: Body) -> axum::response::Response {
    let app = Router::new().route("/", answering(body).layer(LockLayer::new(locks, "res")));
    app.oneshot(request("GET /", &[], ())).await.unwrap()
}

#[tokio::test]
async fn a_complete_response_frees_the_lock_unread_and_keeps_its_length() {
    let locks = Locks::in_memory();
    for length in [0, 5, 1 << 20] {
        let response = respond(&locks, vec![0; length].into()).await;
        assert_eq!(locks.status().held, 0);
        assert_eq!(response.headers()["content-length"], length.to_string());
        assert_eq!(Reply::of(response).await.body.len(), length);
    }
    let app = Router::new().route("/", get("hello").route_layer(LockLayer::new(&locks, "res")));
    let head = app.ask("HEAD /").await;
    assert_eq!(
        (
            head.headers["content-length"].to_str().unwrap(),
            head.text(),
            locks.status().held
        ),
        ("5", "", 0)
    );
}

#[tokio::test]
async fn trailers_pass_through() {
    let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), 7.into())]);
    let body =
        Full::new(Bytes::from("data")).with_trailers(std::future::ready(Some(
            Ok::<_, Infallible>(trailers.clone()),
        )));
    let reply = Reply::of(respond(&Locks::in_memory(), Body::new(body)).await).await;
    assert_eq!(
        (reply.text(), reply.trailers.as_ref()),
        ("data", Some(&trailers))
    );
}

#[tokio::test]
async fn a_stream_keeps_the_lock_until_it_ends_or_is_dropped() {
    let locks = Locks::in_memory();
    let (sender, body) = channel_body();
    let mut body = respond(&locks, body).await.into_body();
    sender.send(Ok("one".into())).unwrap();
    assert!(body.frame().await.is_some() && locks.status().held == 1);
    drop(sender);
    assert!(body.frame().await.is_none() && locks.status().held == 0);

    let (_sender, body) = channel_body();
    drop(respond(&locks, body).await);
    assert_eq!(locks.status().held, 0);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_stops_reading_loses_the_lock_at_the_longest_hold() {
    let (locks, start) = (Locks::in_memory(), Instant::now());
    let (sender, body) = channel_body();
    let unread = respond(&locks, body).await;
    drop(locks.lock("res").await.unwrap());
    assert_eq!(start.elapsed().as_secs(), 300);
    sender.send(Ok("too late".into())).unwrap();
    assert!(unread.into_body().frame().await.unwrap().is_err());
}

#[tokio::test(start_paused = true)]
async fn a_waiting_stream_ends_in_an_error_when_the_lock_is_lost() {
    let locks = Locks::in_memory();
    let (_sender, body) = channel_body();
    let reader = tokio::spawn(respond(&locks, body).await.into_body().collect());
    sleep(secs(1)).await;
    locks.force_release("res").await.unwrap();
    assert!(reader.await.unwrap().is_err());
}

/// The same upload route, locked by the layer and by the extractor.
fn uploads(locks: &Locks) -> [Router; 2] {
    [
        Router::new().route(
            "/{id}",
            post(async |body: Bytes| body).layer(LockLayer::new(locks, "res:{id}")),
        ),
        Router::new().route(
            "/{id}",
            post(async |_: Locked<Path<Id>>, body: Bytes| body).layer(LockLayer::scope(locks)),
        ),
    ]
}

#[tokio::test(start_paused = true)]
async fn a_small_body_is_read_before_the_lock_is_taken() {
    let locks = Locks::in_memory();
    for app in uploads(&locks) {
        let (sender, body) = channel_body();
        let reply = tokio::spawn(app.send(request("POST /7", &[], body)));
        for _ in 0..3 {
            sender.send(Ok("x".into())).unwrap();
            sleep(secs(9)).await;
            assert_eq!(locks.status().names, 0);
        }
        drop(sender);
        assert_eq!(reply.await.unwrap().text(), "xxx");

        let (_sender, body) = channel_body();
        app.send(request("POST /7", &[], body))
            .await
            .assert_problem(408, "stalled");
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_body_that_stalls_fails_and_frees_the_lock() {
    let locks = Locks::in_memory();
    for app in uploads(&locks) {
        let ((sender, body), start) = (channel_body(), Instant::now());
        let mut request = request("POST /7", &[], body);
        axum::extract::DefaultBodyLimit::max(64 << 20).apply(&mut request);
        // It is within the limit, but more than is read ahead.
        sender.send(Ok(vec![0; 33 << 20].into())).unwrap();
        let reply = tokio::spawn(app.send(request));
        until_status(&locks, 1, 0).await;
        assert_eq!(
            (
                reply.await.unwrap().status,
                start.elapsed().as_secs(),
                locks.status().held
            ),
            (400, 10, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_takes_no_lock_is_left_alone() {
    let app = Router::new()
        .route("/", post(async |body: Bytes| body))
        .layer(LockLayer::scope(&Locks::in_memory()));
    let (sender, body) = channel_body();
    let reply = tokio::spawn(app.send(request("POST /", &[], body)));
    sleep(secs(1000)).await;
    sender.send(Ok("late".into())).unwrap();
    drop(sender);
    assert_eq!(reply.await.unwrap().text(), "late");
}
