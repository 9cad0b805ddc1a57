//! Slow, large and duplex request bodies.

use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::Version;
use axum::routing::post;
use axum_lock::{IdempotencyLayer, LockLayer, Locks};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::support::{App, Gate, channel_body, request, secs, until_status};

/// `first` bytes at once, and then `each` bytes every 8 s, `count` times.
fn trickle(first: usize, each: usize, count: usize) -> Body {
    let rest = stream::repeat(each).take(count).then(async |each| {
        sleep(secs(8)).await;
        each
    });
    let chunks = stream::iter([first]).chain(rest);
    Body::from_stream(chunks.map(|size| Ok::<_, Infallible>(vec![0; size])))
}

fn counting(locks: &Locks) -> Router {
    let count = async |body: Body| match body.collect().await {
        Ok(body) => body.to_bytes().len().to_string(),
        Err(error) => error.to_string(),
    };
    Router::new().route("/", post(count).layer(LockLayer::new(locks, "res")))
}

#[tokio::test(start_paused = true)]
async fn a_body_within_the_limit_is_read_before_the_lock_is_taken() {
    for (first, limit) in [(70_000, 2 << 20), (3 << 20, 4 << 20)] {
        let locks = Locks::in_memory();
        let app = counting(&locks).layer(DefaultBodyLimit::max(limit));
        let slow = tokio::spawn(app.send(request("POST /", &[], trickle(first, 1, 100))));
        sleep(secs(5)).await;
        assert_eq!(locks.status().names, 0);
        slow.await.unwrap().assert_problem(408, "stalled");
    }
}

#[tokio::test(start_paused = true)]
async fn a_larger_body_must_keep_a_least_rate() {
    let (app, first) = (counting(&Locks::in_memory()), 3 << 20);
    let start = Instant::now();
    let reply = app
        .send(request("POST /", &[], trickle(first, 1, 100)))
        .await;
    assert_eq!(
        (reply.text(), start.elapsed()),
        ("the request body stalled", secs(10))
    );

    let reply = app
        .send(request("POST /", &[], trickle(first, 40_000, 10)))
        .await;
    assert_eq!(reply.text(), (first + 400_000).to_string());
    let reply = app.send(request("POST /", &[], trickle(1, 1, 10))).await;
    assert_eq!(reply.text(), "11");
}

#[tokio::test(start_paused = true)]
async fn a_duplex_stream_is_answered_message_by_message() {
    for (media_type, version) in [
        ("application/grpc+proto", Version::HTTP_2),
        ("application/x-ndjson", Version::HTTP_11),
        ("", Version::HTTP_2),
    ] {
        let echo = post(async |request: Request| request.into_body());
        let app = Router::new().route("/", echo.layer(LockLayer::new(&Locks::in_memory(), "res")));
        let (sender, body) = channel_body();
        let mut request = request("POST /", &[("content-type", media_type)], body);
        *request.version_mut() = version;
        let mut answers = app.oneshot(request).await.unwrap().into_body();
        for _ in 0..2 {
            let send_later = async {
                sleep(secs(60)).await;
                sender.send(Ok("ping".into())).unwrap();
            };
            let (answer, ()) = tokio::join!(answers.frame(), send_later);
            assert_eq!(answer.unwrap().unwrap().into_data().unwrap(), "ping");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_client_may_pause_only_after_its_first_message() {
    for (start, answer) in [
        (&b"\0\0\0\0\x02a"[..], "the request body stalled"),
        (b"\0", "the request body stalled"),
        (b"\0\0\0\0\x01a", "6"),
    ] {
        let (sender, body) = channel_body();
        sender.send(Ok(Bytes::from(start))).unwrap();
        let call = counting(&Locks::in_memory()).send(request(
            "POST /",
            &[("content-type", "application/grpc")],
            body,
        ));
        let end_later = async move {
            sleep(secs(60)).await;
            drop(sender);
        };
        assert_eq!(tokio::join!(call, end_later).0.text(), answer);
    }
}

#[tokio::test(start_paused = true)]
async fn all_buffered_bodies_share_one_budget() {
    let (locks, gate) = (
        Locks::builder().body_budget(250_000).in_memory(),
        Gate::new(),
    );
    let idempotency = IdempotencyLayer::api(&locks, |_| Some("me")).key_optional();
    let app = Router::new()
        .route(
            "/{id}",
            gate.handler().layer(LockLayer::new(&locks, "res:{id}")),
        )
        .layer(idempotency);
    let keyed = |id: u8, body: Body| {
        app.send(request(
            &format!("POST /{id}"),
            &[("idempotency-key", "k")],
            body,
        ))
    };
    let unkeyed = |id: u8, body: Body| app.send(request(&format!("POST /{id}"), &[], body));
    let large = || Body::from(vec![0; 100_000]);
    let admitted = [
        tokio::spawn(keyed(1, large())),
        tokio::spawn(unkeyed(2, large())),
    ];
    gate.until_runs((2, 0)).await;

    let start = Instant::now();
    keyed(3, large()).await.assert_problem(503, "no room");
    unkeyed(3, large()).await.assert_problem(503, "no room");
    keyed(3, trickle(100_000, 0, 1))
        .await
        .assert_problem(503, "no room");
    unkeyed(3, trickle(100_000, 0, 1))
        .await
        .assert_problem(503, "no room");
    assert_eq!(start.elapsed(), secs(0));

    let small = tokio::spawn(keyed(4, "{}".into()));
    gate.until_runs((3, 0)).await;
    gate.open();
    for reply in admitted.into_iter().chain([small]) {
        assert_eq!(reply.await.unwrap().status, 200);
    }
    until_status(&locks, 0, 0).await;
    assert_eq!(keyed(3, vec![0; 300_000].into()).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_slow_handler_is_not_taken_for_a_slow_client() {
    let slow = async |mut body: Body| {
        while let Some(frame) = body.frame().await {
            frame.unwrap();
            sleep(secs(20)).await;
        }
    };
    let app = Router::new().route(
        "/",
        post(slow).layer(LockLayer::new(&Locks::in_memory(), "res")),
    );
    let chunks = stream::iter([3 << 20, 1, 1, 1]).then(async |size| {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(vec![0; size])
    });
    assert_eq!(
        app.send(request("POST /", &[], Body::from_stream(chunks)))
            .await
            .status,
        200
    );
}
