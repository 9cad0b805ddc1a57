//! A real tonic client, against two processes on tonic's server and against axum.

use std::time::Duration;

use axum_lock::Locks;
use grpc_example::proto::ledger_client::LedgerClient;
use grpc_example::proto::{Amount, Receipt};
use integration::deployment::{Deployment, Topology};
use integration::replica::Replica;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status, Streaming};

type Client = LedgerClient<Channel>;

async fn connect(port: u16) -> Client {
    LedgerClient::connect(format!("http://127.0.0.1:{port}"))
        .await
        .unwrap()
}

fn request<T>(message: T, account: &str, key: Option<&str>) -> Request<T> {
    let mut request = Request::new(message);
    let metadata = request.metadata_mut();
    metadata.insert("account", account.parse().unwrap());
    metadata.insert("caller", "me".parse().unwrap());
    if let Some(key) = key {
        metadata.insert("idempotency-key", key.parse().unwrap());
    }
    request
}

async fn deposit(
    client: &Client,
    account: &str,
    key: Option<&str>,
    cents: i64,
) -> Result<Response<Receipt>, Status> {
    client
        .clone()
        .deposit(request(Amount { cents }, account, key))
        .await
}

/// Opens a stream, and has one message answered before it sends another.
async fn session(
    client: &Client,
    account: &str,
) -> (mpsc::UnboundedSender<Amount>, Streaming<Receipt>) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let amounts = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
    let response = client
        .clone()
        .session(request(amounts, account, None))
        .await;
    let mut receipts = response.unwrap().into_inner();
    for cents in [1, 2] {
        sender.send(Amount { cents }).unwrap();
        assert_eq!(receipts.message().await.unwrap().unwrap().cents, cents);
    }
    (sender, receipts)
}

async fn a_stream_holds_the_lock_to_its_end(one: &Client, other: &Client) {
    let (sender, mut receipts) = session(one, "007").await;
    let busy = deposit(other, "7", Some("busy"), 1).await.unwrap_err();
    assert_eq!(
        (busy.code(), busy.message()),
        (Code::Aborted, "the lock is held by someone else")
    );
    drop(sender);
    assert_eq!(receipts.message().await.unwrap(), None);
    deposit(other, "7", Some("busy"), 1).await.unwrap();
    assert_eq!(
        deposit(other, "", None, 1).await.unwrap_err().code(),
        Code::InvalidArgument
    );
}

async fn a_key_runs_once(one: &Client, other: &Client) {
    let first = deposit(one, "8", Some("a"), 5).await.unwrap();
    let replay = deposit(other, "8", Some("a"), 5).await.unwrap();
    assert!(replay.metadata().contains_key("idempotent-replayed"));
    assert_eq!(first.into_inner(), replay.into_inner());
    let reused = deposit(other, "8", Some("a"), 6).await.unwrap_err();
    assert!(reused.message().contains("another payload"), "{reused}");

    // Each error names its run's token. As with 400 and 429, only the first is recorded.
    for (cents, is_recorded) in [(0, true), (1_000_000, false)] {
        let key = cents.to_string();
        let first = deposit(one, "8", Some(&key), cents).await.unwrap_err();
        let again = deposit(other, "8", Some(&key), cents).await.unwrap_err();
        assert_eq!(
            (first.code(), first.message() == again.message()),
            (again.code(), is_recorded)
        );

        // Here the status comes in the trailers, after a message.
        let streamed = async |client: &Client| {
            let amounts = futures_util::stream::iter([Amount { cents: 1 }, Amount { cents }]);
            let response = client
                .clone()
                .session(request(amounts, "8", Some(&key)))
                .await;
            let mut receipts = response.unwrap().into_inner();
            let receipt = receipts.message().await.unwrap();
            assert_eq!(receipts.message().await.unwrap_err().code(), first.code());
            receipt
        };
        assert_eq!(streamed(one).await == streamed(other).await, is_recorded);
    }
}

async fn assert_lost(mut receipts: Streaming<Receipt>) {
    let lost = receipts.message().await.unwrap_err();
    assert_eq!(
        (lost.code(), lost.message()),
        (Code::Unavailable, "the lock was lost")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn two_processes_on_tonics_server() {
    let deployment = Deployment::start(Topology::Single).await;
    let start =
        async || Replica::start(env!("CARGO_BIN_EXE_grpc-example"), &deployment.url(), &[]).await;
    let replicas = [start().await, start().await];
    let (one, other) = (
        connect(replicas[0].client.port).await,
        connect(replicas[1].client.port).await,
    );
    a_stream_holds_the_lock_to_its_end(&one, &other).await;
    a_key_runs_once(&one, &other).await;

    let (_sender, receipts) = session(&one, "9").await;
    drop(deployment);
    assert_lost(receipts).await;
    assert_eq!(
        deposit(&other, "9", None, 1).await.unwrap_err().code(),
        Code::Unavailable
    );
}

#[tokio::test]
async fn one_process_on_axum() {
    let (locks, faults) = Locks::builder()
        .wait(Duration::from_millis(50))
        .in_memory_with_faults();
    // A hook for the application's HTTP routes must not reach gRPC clients.
    let hook = axum_lock::LockLayer::scope(&locks).on_rejection(|_| "sorry");
    let app = axum::Router::new()
        .route_service("/ledger.Ledger/{method}", grpc_example::service(&locks))
        .layer(hook);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, app).into_future());
    let client = connect(port).await;
    a_stream_holds_the_lock_to_its_end(&client, &client).await;
    a_key_runs_once(&client, &client).await;

    let (_sender, receipts) = session(&client, "9").await;
    faults.lose(("account", 9));
    assert_lost(receipts).await;
    faults.set_down(true);
    assert_eq!(
        deposit(&client, "9", None, 1).await.unwrap_err().code(),
        Code::Unavailable
    );
    faults.set_down(false);
    deposit(&client, "10", None, 1).await.unwrap();
}
