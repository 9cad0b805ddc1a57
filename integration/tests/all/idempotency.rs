//! Idempotency across processes, and under faults.

use axum::body::Bytes;
use futures_util::future::join_all;
use integration::proxy::{CLAIM, RECORD, Trap};
use integration::replica::{Replica, Reply};
use integration::server::Server;
use integration::{eventually, unix_micros};

use crate::support::*;

fn pay(replica: &Replica, query: &str) -> impl Future<Output = Reply> + use<> {
    replica.client.send(
        &format!("POST /pay?{query}"),
        &[("idempotency-key", "k"), ("x-tenant", "t")],
        Bytes::new(),
    )
}

async fn until_running(replica: &Replica) {
    eventually("the handler runs", async || {
        replica.status("held").await == 1
    })
    .await;
}

#[tokio::test]
async fn a_hundred_duplicates_run_once_through_three_leases_and_a_hang_up() {
    let server = Server::start("").await;
    let replicas = replicas(3, &server.url(), &[("LEASE_MS", 1500)]).await;
    let duplicates = |id, query| {
        join_all(
            (0..100)
                .map(|index| replicas[index % 3].client.deliver(id, query))
                .collect::<Vec<_>>(),
        )
    };
    let replies = duplicates("at once", "ms=50").await;
    assert!(
        replies
            .iter()
            .all(|reply| reply.hold() == replies[0].hold())
    );
    assert_eq!(replies.iter().filter(|reply| !reply.is_replay()).count(), 1);

    let first = tokio::spawn(replicas[0].client.deliver("slow", "ms=4600"));
    until_running(&replicas[0]).await;
    first.abort();
    let replies = duplicates("slow", "").await;
    assert!(
        replies
            .iter()
            .all(|reply| reply.is_replay() && reply.hold().end - reply.hold().start >= 4_600_000)
    );
    until_no_keys(&server).await;
}

#[tokio::test]
async fn a_failed_or_killed_delivery_can_be_retried_within_a_lease() {
    let server = Server::start("").await;
    let mut replicas = replicas(2, &server.url(), &[("LEASE_MS", 1500)]).await;
    let failed = replicas[0].client.deliver("id", "status=500").await;
    tokio::spawn(replicas[0].client.deliver("id", "ms=60000"));
    until_running(&replicas[0]).await;
    replicas[0].process.kill();
    let (killed, retry) = (unix_micros(), replicas[1].client.deliver("id", "").await);
    assert_eq!(
        (failed.status, retry.status, retry.is_replay()),
        (500, 200, false)
    );
    assert!(
        retry.hold().start < killed + 1_500_000 + SLACK_MICROS
            && retry.hold().fence > failed.hold().fence
    );
}

#[tokio::test]
async fn a_first_request_costs_two_round_trips_and_a_replay_one() {
    let (_server, proxy) = proxied().await;
    let mut replicas = replicas(1, &proxy.url(), &[]).await;
    proxy.take_script_count();
    assert_eq!(
        (
            pay(&replicas[0], "").await.is_replay(),
            proxy.take_script_count()
        ),
        (false, 2)
    );
    assert!(pay(&replicas[0], "").await.is_replay());
    replicas[0].process.signal("TERM");
    eventually("the process has ended", async || {
        replicas[0].process.exit_status().is_some()
    })
    .await;
    assert_eq!(proxy.take_script_count(), 1);
}

#[tokio::test]
async fn if_redis_fails_at_the_record_the_answer_is_sent_and_shutdown_stores_it() {
    let (server, proxy) = proxied().await;
    let (mut cut_off, direct) = (
        replicas(1, &proxy.url(), &[]).await,
        replicas(1, &server.url(), &[]).await,
    );
    let query = format!("ms={WINDOW_MS}");
    let first = tokio::spawn(pay(&cut_off[0], &query));
    until_running(&cut_off[0]).await;
    proxy.cut();
    let first = first.await.unwrap();
    assert_eq!(
        (first.status, pay(&direct[0], &query).await.status),
        (200, 409)
    );
    cut_off[0].process.signal("TERM");
    proxy.heal();
    eventually("the process has ended", async || {
        cut_off[0].process.exit_status().is_some()
    })
    .await;
    assert_eq!(pay(&direct[0], &query).await.hold(), first.hold());
}

#[tokio::test]
async fn a_record_that_arrives_late_does_not_replace_its_successors() {
    let (server, proxy) = proxied().await;
    let (mut slow, direct) = (
        replicas(1, &proxy.url(), &[("LEASE_MS", 1500)]).await,
        replicas(1, &server.url(), &[]).await,
    );
    proxy.trap(RECORD, Trap::HoldRequest);
    let query = format!("ms={WINDOW_MS}");
    let first = tokio::spawn(slow[0].client.deliver("id", &query));
    until_running(&slow[0]).await;
    proxy.refuse();
    assert_eq!(first.await.unwrap().status, 200);
    slow[0].process.kill();
    let successor = tokio::spawn(direct[0].client.deliver("id", &query));
    until_running(&direct[0]).await;
    proxy.deliver();
    assert_eq!(
        successor.await.unwrap().hold(),
        direct[0].client.deliver("id", "").await.hold()
    );
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_an_error_and_not_a_second_run() {
    let server = Server::start("").await;
    let replicas = replicas(1, &server.url(), &[]).await;
    assert_eq!(pay(&replicas[0], "").await.status, 200);
    // The name and the lifetime are part of the stored format.
    let key = "lock:%%once:f7b81253e26df604325a5a2e0f42ed1a62be15e204c16c634d5d3e6d9663b5bb";
    assert!((86_000..=86_400).contains(&server.run::<i64>(&format!("TTL {key}"))));
    server.exec(&format!("HSET {key} record \x02later"));
    let reply = pay(&replicas[0], "").await;
    assert!(
        reply.status == 500 && String::from_utf8_lossy(&reply.body).contains("unreadable_record"),
        "{reply:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn curls_retry_of_a_multipart_upload_is_replayed_by_another_process() {
    let server = Server::start("").await;
    let replicas = replicas(2, &server.url(), &[]).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"\r\n--\0\xff".repeat(200_000)).unwrap();
    let upload = |replica: usize, note: &str| {
        let output = std::process::Command::new("curl")
            .args(["--silent", "--noproxy", "*", "--write-out", " %{http_code}"])
            .args(["-H", "Idempotency-Key: k", "-H", "X-Tenant: t"])
            .args([
                "-F",
                note,
                "-F",
                &format!("file=@{}", file.path().display()),
            ])
            .arg(format!(
                "http://127.0.0.1:{}/pay",
                replicas[replica].client.port
            ))
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let first = upload(0, "note=hello");
    assert!(first.ends_with(" 200"), "{first}");
    assert_eq!(upload(1, "note=hello"), first);
    assert!(upload(1, "note=hallo").ends_with(" 422"));
}

#[tokio::test]
async fn a_duplicate_that_has_waited_out_an_outage_does_not_wait_for_the_first_request() {
    let (server, proxy) = proxied().await;
    let near = replicas(1, &server.url(), &[]).await.remove(0);
    let far = replicas(1, &proxy.url(), &[]).await.remove(0);
    tokio::spawn(pay(&near, "ms=8000"));
    until_running(&near).await;
    proxy.cut();
    let duplicate = tokio::spawn(pay(&far, "ms=8000"));
    // The length of the outage. If the duplicate missed it, this would prove less but not fail.
    tokio::time::sleep(integration::ms(500)).await;
    proxy.heal();
    assert_eq!(duplicate.await.unwrap().status, 409);
}

#[tokio::test]
async fn a_request_whose_claim_lost_its_reply_is_not_taken_for_its_own_duplicate() {
    let (_server, proxy) = proxied().await;
    let replica = replicas(1, &proxy.url(), &[]).await.remove(0);
    // The request's next try races the release of its first, so one round would prove little.
    for round in 0..6 {
        proxy.refuse();
        proxy.trap(CLAIM, Trap::CutReply);
        let key = round.to_string();
        let headers = [("idempotency-key", key.as_str()), ("x-tenant", "t")];
        let request = tokio::spawn(replica.client.send("POST /pay", &headers, Bytes::new()));
        eventually("the reply is lost", async || proxy.has_sprung()).await;
        // The length of the outage.
        tokio::time::sleep(integration::ms(500)).await;
        proxy.heal();
        assert_eq!(request.await.unwrap().status, 200);
    }
}
