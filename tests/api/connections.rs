//! Real sockets.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::WebSocketUpgrade;
use axum::routing::any;
use axum_lock::{Guard, LockLayer, Locks};
use futures_util::FutureExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{App, Gate, request, until_status};

async fn serve(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

#[tokio::test]
async fn a_hang_up_leaves_the_queue_but_does_not_free_a_running_handlers_lock() {
    for http2 in [false, true] {
        let (locks, gate, dropped) = (Locks::in_memory(), Gate::new(), Gate::opened());
        // The outer middleware is dropped by the hang-up, which is how the test sees it arrive.
        let seen = dropped.clone();
        let witness = axum::middleware::from_fn(move |request, next: axum::middleware::Next| {
            let (alive, ended) = tokio::sync::oneshot::channel::<()>();
            let seen = seen.clone();
            tokio::spawn(async move {
                _ = ended.await;
                seen.pass().await;
            });
            async move { (next.run(request).await, alive).0 }
        });
        let address = serve(
            Router::new()
                .route("/", gate.handler().layer(LockLayer::new(&locks, "res")))
                .layer(witness),
        )
        .await;
        let client = Client::builder(TokioExecutor::new())
            .http2_only(http2)
            .build_http::<Body>();
        let send = || {
            tokio::spawn(client.request(request(&format!("POST http://{address}/"), &[], "body")))
        };

        let running = send();
        gate.until_runs((1, 0)).await;
        let waiting = send();
        until_status(&locks, 1, 1).await;
        running.abort();
        waiting.abort();
        dropped.until_runs((2, 2)).await;
        until_status(&locks, 1, 0).await;
        gate.open();
        until_status(&locks, 0, 0).await;
        assert_eq!(gate.runs(), (1, 1));
    }
}

#[tokio::test]
async fn two_requests_on_one_connection_are_two_owners() {
    let locks = Locks::in_memory();
    let kept = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let keep = async move |guard: Guard| kept.lock().unwrap().push(guard);
    let address = serve(Router::new().route(
        "/",
        any(keep).layer(LockLayer::new(&locks, "res").no_wait()),
    ))
    .await;
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nhost: a\r\n\r\nGET / HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n").await.unwrap();
    let mut replies = String::new();
    stream.read_to_string(&mut replies).await.unwrap();
    assert!(
        replies.starts_with("HTTP/1.1 200") && replies.contains("HTTP/1.1 409"),
        "{replies}"
    );
}

#[tokio::test]
async fn a_websocket_holds_the_lock_only_if_it_takes_the_guard() {
    let locks = Locks::in_memory();
    let keeping = async |guard: Guard, upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async move |mut socket| {
            socket.recv().await;
            drop(guard);
        })
    };
    let plain = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| drop(socket.recv().await))
    };
    let app = Router::new()
        .route("/1", any(keeping))
        .route("/0", any(plain))
        .layer(LockLayer::new(&locks, "res"));
    let address = serve(app).await;
    for held in [0, 1] {
        let socket = tokio_tungstenite::connect_async(format!("ws://{address}/{held}"))
            .await
            .unwrap();
        assert_eq!(locks.status().held, held);
        drop(socket);
        until_status(&locks, 0, 0).await;
    }
}

#[tokio::test]
async fn a_waiter_with_a_large_body_leaves_when_its_client_disconnects() {
    let (locks, gate) = (Locks::in_memory(), Gate::opened());
    let layer = LockLayer::new(&locks, "res").wait(Duration::from_mins(10));
    let address = serve(Router::new().route("/", gate.handler().layer(layer))).await;
    let _held = locks.lock("res").await.unwrap();
    let mut stream = TcpStream::connect(address).await.unwrap();
    let head = b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 1000000\r\n\r\n";
    stream
        .write_all(&[head, &[0; 1_000_000][..]].concat())
        .await
        .unwrap();
    until_status(&locks, 1, 1).await;
    drop(stream);
    until_status(&locks, 1, 0).await;
    assert_eq!(gate.runs(), (0, 0));
}

#[tokio::test]
async fn a_handler_keeps_its_span_when_its_client_disconnects() {
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    let (locks, gate) = (Locks::in_memory(), Gate::new());
    let (work, (report, mut reports)) = (gate.clone(), tokio::sync::mpsc::unbounded_channel());
    let handler = any(async move || {
        work.pass().await;
        report.send(tracing::Span::current().id()).unwrap();
    });
    let app = Router::new().route("/", handler.layer(LockLayer::new(&locks, "res")));
    let span = tracing::info_span!("request");
    // The span is entered for each poll, but not for the drop, as in tower-http's `Trace`.
    let mut call = Box::pin(app.ask("POST /"));
    assert!(span.in_scope(|| (&mut call).now_or_never()).is_none());
    gate.until_runs((1, 0)).await;
    drop(call);
    gate.open();
    assert_eq!(reports.recv().await.unwrap(), Some(span.id().unwrap()));
}
