//! The API policy, and replays.

use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Path, Request};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::{MethodRouter, any, post};
use axum_lock::{DoNotRecord, Idempotency, IdempotencyLayer, LockLayer, Locks};
use futures_util::StreamExt;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Full};
use tower::ServiceExt;

use crate::support::{App, Gate, answering, channel_body, request, secs, until_status};

fn api(locks: &Locks) -> IdempotencyLayer {
    IdempotencyLayer::api(locks, |parts| {
        Some(parts.headers.get("caller")?.to_str().ok()?.to_owned())
    })
}

fn app(handler: MethodRouter) -> (Router, Locks) {
    let locks = Locks::in_memory();
    (
        Router::new().route("/{id}", handler.layer(api(&locks))),
        locks,
    )
}

fn keyed(line: &str, body: impl Into<Body>) -> Request {
    request(line, &[("caller", "7"), ("idempotency-key", "k")], body)
}

#[tokio::test]
async fn a_key_is_the_same_quoted_or_bare() {
    let (app, _) = app(post(async |claim: Idempotency| claim.key().to_owned()));
    for (index, key) in [r#"a"b"#, r#" "a\"b" "#].into_iter().enumerate() {
        let reply = app
            .send(request(
                "POST /1",
                &[("caller", "7"), ("Idempotency-Key", key)],
                (),
            ))
            .await;
        assert_eq!((reply.text(), reply.is_replay()), (r#"a"b"#, index > 0));
    }
}

#[tokio::test]
async fn a_bad_key_or_no_caller_is_400_with_no_claim() {
    let gate = Gate::opened();
    let (app, locks) = app(gate.handler());
    let long = "k".repeat(256);
    let cases: [(&[&str], &str); 7] = [
        (&[], "is missing"),
        (&["\"\""], "is empty"),
        (&["\"k"], "no closing quote"),
        (&["\"k\"x"], "after its closing quote"),
        (&["é"], "printable ASCII"),
        (&[&long], "longer than 255"),
        (&["a", "b"], "repeated"),
    ];
    for (keys, detail) in cases {
        let headers: Vec<_> = keys
            .iter()
            .map(|key| ("idempotency-key", *key))
            .chain([("caller", "7")])
            .collect();
        app.send(request("POST /1", &headers, ()))
            .await
            .assert_problem(400, detail);
    }
    app.send(request("POST /1", &[("idempotency-key", "k")], ()))
        .await
        .assert_problem(400, "caller");
    assert_eq!((gate.runs(), locks.status().names), ((0, 0), 0));
}

#[tokio::test]
async fn safe_methods_and_optional_keys_pass() {
    let locks = Locks::in_memory();
    let handler = any(async |claim: Option<Idempotency>| claim.is_some().to_string());
    let app = Router::new().route("/", handler.layer(api(&locks).key_optional()));
    for (request, claimed) in [
        (request("POST /", &[], ()), "false"),
        (keyed("GET /", ()), "false"),
        (keyed("POST /", ()), "true"),
    ] {
        assert_eq!(app.send(request).await.text(), claimed);
    }
}

#[tokio::test]
async fn callers_methods_and_paths_have_separate_records() {
    let gate = Gate::opened();
    let (inner, _) = app(gate.handler());
    let app = Router::new().nest("/a", inner.clone()).nest("/b", inner);
    let cases = [
        ("7", "POST /a/1"),
        ("007", "POST /a/1"),
        ("7", "PUT /a/1"),
        ("7", "POST /a/2"),
        ("7", "POST /b/1"),
    ];
    for replayed in [false, true] {
        for (caller, line) in cases {
            assert_eq!(
                app.send(request(
                    line,
                    &[("caller", caller), ("idempotency-key", "k")],
                    ()
                ))
                .await
                .is_replay(),
                replayed
            );
        }
    }
    assert_eq!(gate.runs(), (5, 5));
}

#[tokio::test]
async fn another_body_or_query_is_422() {
    let (app, _) = app(post(async |body: Bytes| body));
    assert_eq!(
        app.send(keyed("POST /1?a", &b"\0\xff"[..])).await.body,
        &b"\0\xff"[..]
    );
    app.send(keyed("POST /1?a", "other"))
        .await
        .assert_problem(422, "another payload");
    app.send(keyed("POST /1?b", &b"\0\xff"[..]))
        .await
        .assert_problem(422, "another payload");
}

#[tokio::test(start_paused = true)]
async fn duplicates_are_refused_or_queue_and_only_one_runs() {
    let (locks, gate) = (Locks::in_memory(), Gate::new());
    let [refusing, waiting] = [api(&locks), api(&locks).wait(secs(5))]
        .map(|layer| Router::new().route("/", gate.handler().layer(layer)));
    let replies = tokio::spawn(join_all(
        [(); 5].map(|()| waiting.send(keyed("POST /", ()))),
    ));
    until_status(&locks, 1, 4).await;
    refusing
        .send(keyed("POST /", ()))
        .await
        .assert_problem(409, "still running");
    gate.open();
    assert_eq!(
        (
            replies
                .await
                .unwrap()
                .iter()
                .filter(|reply| reply.is_replay())
                .count(),
            gate.runs()
        ),
        (4, (1, 1))
    );
}

#[tokio::test]
async fn a_replay_is_exact_but_for_cookies_and_hop_by_hop_headers() {
    let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), 7.into())]);
    let gzip = Bytes::from_static(b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x03\0\0\0\0\0\0\0\0\0");
    let body = Full::new(gzip.clone()).with_trailers(std::future::ready(Some(
        Ok::<_, Infallible>(trailers.clone()),
    )));
    let headers = [
        ("content-encoding", "gzip"),
        ("link", "a"),
        ("link", "b"),
        ("set-cookie", "s"),
        ("connection", "X-Hop"),
        ("x-hop", "1"),
    ];
    let decorate =
        axum::middleware::map_response(move |response: axum::response::Response| async move {
            (
                StatusCode::PAYMENT_REQUIRED,
                AppendHeaders(headers),
                response,
            )
        });
    let (app, _) = app(answering(Body::new(body)).layer(decorate));
    let (mut first, mut replay) = (
        app.send(keyed("POST /1", ())).await,
        app.send(keyed("POST /1", ())).await,
    );
    assert!(
        ["set-cookie", "connection", "x-hop"]
            .iter()
            .all(|name| first.headers.remove(*name).is_some())
    );
    assert!(replay.headers.remove("idempotent-replayed").is_some());
    assert_eq!(
        (replay.status, replay.headers, replay.body, replay.trailers),
        (402, first.headers, gzip, Some(trailers))
    );
}

#[tokio::test]
async fn what_is_recorded_depends_on_the_status_and_the_handler() {
    let handler = async |Path(status): Path<u16>| {
        (
            StatusCode::from_u16(status).unwrap(),
            (status == 502).then_some(DoNotRecord),
            (),
        )
            .into_response()
    };
    let (app, _) = app(post(handler));
    for (status, recorded) in [
        (204, true),
        (404, true),
        (500, true),
        (401, false),
        (403, false),
        (408, false),
        (415, false),
        (429, false),
        (502, false),
    ] {
        app.send(keyed(&format!("POST /{status}"), ())).await;
        let again = app.send(keyed(&format!("POST /{status}"), ())).await;
        assert_eq!((again.status, again.is_replay()), (status, recorded));
    }
}

#[tokio::test]
async fn an_inner_layers_refusal_is_not_recorded_even_through_a_hook() {
    let (locks, gate) = (Locks::in_memory(), Gate::opened());
    let lock = LockLayer::new(&locks, "res")
        .no_wait()
        .on_rejection(|_| StatusCode::ACCEPTED);
    let app = Router::new()
        .route("/", gate.handler().layer(lock))
        .layer(api(&locks));
    let held = locks.lock("res").await.unwrap();
    assert_eq!(app.send(keyed("POST /", ())).await.status, 202);
    drop(held);
    assert_eq!(
        (app.send(keyed("POST /", ())).await.status, gate.runs()),
        (200, (1, 1))
    );
}

#[tokio::test]
async fn a_response_over_the_limit_reaches_its_client_and_does_not_run_again() {
    for (length, again) in [(1 << 20, 200), ((1 << 20) + 1, 410), (10 << 20, 410)] {
        let chunks = futures_util::stream::iter(vec![7; length])
            .chunks(4096)
            .map(Ok::<_, Infallible>);
        let (app, _) = app(answering(Body::from_stream(chunks)));
        assert_eq!(app.send(keyed("POST /1", ())).await.body.len(), length);
        assert_eq!(app.send(keyed("POST /1", ())).await.status, again);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_breaks_or_never_ends_is_recorded_as_done() {
    for breaks in [true, false] {
        let (sender, body) = channel_body();
        sender.send(Ok("start".into())).unwrap();
        let (app, locks) = app(answering(body));
        if breaks {
            sender.send(Err(std::io::Error::other("broken"))).unwrap();
            let mut body = app
                .clone()
                .oneshot(keyed("POST /1", ()))
                .await
                .unwrap()
                .into_body();
            assert_eq!(
                body.frame().await.unwrap().unwrap().into_data().unwrap(),
                "start"
            );
            assert!(body.frame().await.unwrap().is_err());
        } else {
            app.send(keyed("POST /1", ()))
                .await
                .assert_problem(503, "lost");
        }
        until_status(&locks, 0, 0).await;
        app.send(keyed("POST /1", ()))
            .await
            .assert_problem(410, "status 200");
    }
}

#[tokio::test]
async fn a_body_over_the_limit_is_413_without_being_read_to_its_end() {
    let (app, locks) = app(Gate::opened().handler());
    let endless = futures_util::stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![0; 4096])));
    app.send(keyed("POST /1", Body::from_stream(endless)))
        .await
        .assert_problem(413, "over the limit");
    app.layer(DefaultBodyLimit::max(3))
        .send(keyed("POST /1", "four"))
        .await
        .assert_problem(413, "over the limit");
    assert_eq!(locks.status().names, 0);
}

#[tokio::test]
async fn a_panic_frees_the_claim() {
    let gate = Gate::opened();
    let runs = gate.clone();
    let (app, _) = app(post(async move || {
        runs.pass().await;
        assert_ne!(runs.runs(), (1, 1), "the first run panics");
    }));
    assert!(tokio::spawn(app.send(keyed("POST /1", ()))).await.is_err());
    assert_eq!(
        (app.send(keyed("POST /1", ())).await.status, gate.runs()),
        (200, (2, 2))
    );
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_outlives_a_time_out_is_recorded() {
    let (locks, gate) = (Locks::in_memory(), Gate::new());
    let layers = tower::ServiceBuilder::new()
        .layer(api(&locks))
        .layer(axum::error_handling::HandleErrorLayer::new(async |_| {
            StatusCode::GATEWAY_TIMEOUT
        }))
        .timeout(secs(1))
        .layer(LockLayer::new(&locks, "res"));
    let app = Router::new().route("/", gate.handler().layer(layers));
    // While it waits for the lock, nothing has run and nothing is recorded.
    let held = locks.lock("res").await.unwrap();
    assert_eq!(app.send(keyed("POST /", ())).await.status, 504);
    drop(held);
    until_status(&locks, 0, 0).await;

    assert_eq!(app.send(keyed("POST /", ())).await.status, 504);
    app.send(keyed("POST /", ()))
        .await
        .assert_problem(409, "still running");
    gate.open();
    until_status(&locks, 0, 0).await;
    let retry = app.send(keyed("POST /", ())).await;
    assert_eq!(
        (retry.status, retry.is_replay(), gate.runs()),
        (200, true, (1, 1))
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_out_a_short_outage_and_gets_503_in_a_long_one() {
    let (locks, faults) = Locks::builder().in_memory_with_faults();
    let gate = Gate::opened();
    let app = Router::new().route("/{id}", gate.handler().layer(api(&locks)));
    faults.set_down(true);
    let recover = async {
        tokio::time::sleep(secs(4)).await;
        faults.set_down(false);
    };
    let (reply, ()) = tokio::join!(app.send(keyed("POST /1", ())), recover);
    assert_eq!((reply.status, gate.runs()), (200, (1, 1)));

    faults.set_down(true);
    let start = tokio::time::Instant::now();
    assert_eq!(app.send(keyed("POST /2", ())).await.status, 503);
    assert!((secs(10)..secs(11)).contains(&start.elapsed()));
    tokio::time::sleep(secs(1)).await;
    let start = tokio::time::Instant::now();
    assert_eq!(app.send(keyed("POST /3", ())).await.status, 503);
    assert_eq!((start.elapsed(), gate.runs()), (secs(0), (1, 1)));
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_duplicates_does_not_shorten_the_outage_that_is_waited_out() {
    let (locks, faults) = Locks::builder().in_memory_with_faults();
    let layer = api(&locks).wait(secs(6));
    let app = Router::new().route("/{id}", Gate::opened().handler().layer(layer));
    faults.set_down(true);
    let recover = async {
        tokio::time::sleep(secs(8)).await;
        faults.set_down(false);
    };
    let (reply, ()) = tokio::join!(app.send(keyed("POST /1", ())), recover);
    assert_eq!(reply.status, 200);
}
