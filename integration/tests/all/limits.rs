//! Each limit at ten times its size, and memory over many names.

use std::process::Command;

use axum::body::Bytes;
use axum_lock::{Error, LockName, Locks};
use futures_util::future::join_all;
use integration::process::resident_bytes;
use integration::server::Server;
use integration::{ms, within};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

const MEMORY_CAP_KIB: u32 = 600 * 1024;

/// Runs the calling test again in a process of its own, with a cap on its memory. Returns true there.
fn is_capped(test: &str) -> bool {
    if std::env::var_os("CAPPED").is_some() {
        return true;
    }
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!(
        "ulimit -d {MEMORY_CAP_KIB} && exec \"$0\" --exact limits::{test}"
    ));
    let output = shell
        .arg(std::env::current_exe().unwrap())
        .env("CAPPED", "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && report.contains("1 passed"),
        "{}",
        report.replace("test result", "result")
    );
    false
}

#[tokio::test]
async fn ten_times_each_limit_is_refused_under_a_memory_cap() {
    if !is_capped("ten_times_each_limit_is_refused_under_a_memory_cap") {
        return;
    }
    let server = Server::start("").await;
    let (locks, replicas) = (
        connect(server.url()).await,
        replicas(1, &server.url(), &[]).await,
    );
    let client = &replicas[0].client;
    assert_eq!(
        client
            .post(&format!("/layer/{}", "x".repeat(5120)))
            .await
            .status,
        400
    );
    let pay = |key: &str, body: Vec<u8>| {
        client.send(
            "POST /pay",
            &[("idempotency-key", key), ("x-tenant", "t")],
            Bytes::from(body),
        )
    };
    assert_eq!(pay(&"k".repeat(2550), Vec::new()).await.status, 400);
    // The server stops reading, so the client may see the connection close instead of the 413.
    assert!([413, 0].contains(&pay("k", vec![0; 20 << 20]).await.status));
    assert_eq!(pay("k", vec![0; 2 << 20]).await.status, 200);
    assert!(matches!(
        locks.lock_all((0..640).map(|index| ("n", index))).await,
        Err(Error::TooManyNames(64))
    ));

    let _holder = locks.lock("hot").await.unwrap();
    let mut waiters = Vec::new();
    for _ in 0..100_000 {
        let mut waiter = locks.lock("hot").into_future();
        match futures_util::poll!(&mut waiter) {
            std::task::Poll::Pending => waiters.push(waiter),
            std::task::Poll::Ready(result) => assert!(matches!(result, Err(Error::TooManyWaiters))),
        }
    }
    assert_eq!(waiters.len(), 10_000);
}

#[tokio::test]
async fn memory_is_flat_over_a_million_names() {
    if !is_capped("memory_is_flat_over_a_million_names") {
        return;
    }
    let server = Server::start("").await;
    let cycle = async |locks: &Locks, names: std::ops::Range<u32>| {
        for first in names.step_by(250) {
            let guards = join_all((first..first + 250).map(|index| {
                locks
                    .lock(LockName::from(format!("n:{index}")))
                    .into_future()
            }));
            assert!(
                within(ms(30_000), "a round", guards)
                    .await
                    .iter()
                    .all(Result::is_ok)
            );
        }
        resident_bytes(std::process::id())
    };
    let locks = connect(server.url()).await;
    let (early, late) = (
        cycle(&locks, 0..100_000).await,
        cycle(&locks, 100_000..1_000_000).await,
    );
    // Four bytes for each name would show.
    assert!(late < early + 3_000_000, "{early} grew to {late}");
    until_no_keys(&server).await;
}

#[tokio::test]
async fn ten_times_the_body_budget_is_refused_under_a_memory_cap() {
    if !is_capped("ten_times_the_body_budget_is_refused_under_a_memory_cap") {
        return;
    }
    let server = Server::start("").await;
    let replica = replicas(1, &server.url(), &[]).await.remove(0);
    let body = vec![b' '; 24 << 20];
    // Each holds back its last byte, so the server keeps whatever it has let in.
    let head = format!(
        "POST /hooks/github HTTP/1.1\r\nhost: a\r\nx-hub-signature-256: sha256={}\r\ncontent-length: {}\r\n\r\n",
        "0".repeat(64),
        body.len() + 1
    );
    let deliver = async |_| {
        let mut stream = TcpStream::connect(("127.0.0.1", replica.client.port))
            .await
            .unwrap();
        stream.write_all(head.as_bytes()).await.unwrap();
        stream.write_all(&body).await.is_ok().then_some(stream)
    };
    let kept = within(SOON, "the deliveries", join_all((0..107).map(deliver))).await;
    assert_eq!(replica.client.post("/layer/1").await.status, 200);

    let mut verified = 0;
    for mut stream in kept.into_iter().flatten() {
        let mut status = [0; 12];
        _ = stream.write_all(b" ").await;
        _ = stream.read_exact(&mut status).await;
        verified += usize::from(status == *b"HTTP/1.1 401");
    }
    assert!((1..=11).contains(&verified), "{verified} were let in");
}
