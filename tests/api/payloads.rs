//! Which retries have the same payload.

use axum::Router;
use axum::routing::post;
use axum_lock::{IdempotencyLayer, Locks};

use crate::support::{App, request};

const JSON: &str = "Application/JSON; charset=utf-8";
const FORM: &str = "application/x-www-form-urlencoded";

fn api() -> IdempotencyLayer {
    IdempotencyLayer::api(&Locks::in_memory(), |_| Some("me"))
}

/// Sends two requests with one key, each a query, a media type and a body. Returns the second's status.
async fn retry(layer: IdempotencyLayer, both: [(&str, &str, &str); 2]) -> u16 {
    let app = Router::new().route("/", post(async || "done").layer(layer));
    let mut status = 0;
    for (query, media_type, body) in both {
        let headers = [("idempotency-key", "k"), ("content-type", media_type)];
        let reply = app
            .send(request(
                &format!("POST /?{query}"),
                &headers,
                body.to_owned(),
            ))
            .await;
        assert!(!reply.headers.contains_key("idempotent-fingerprint"));
        assert_eq!(reply.is_replay(), status == 200 && reply.status == 200);
        status = reply.status;
    }
    status
}

#[tokio::test]
async fn json_is_compared_by_its_values() {
    let deep = |inner: &str| "[".repeat(5000) + inner + &"]".repeat(5000);
    for (one, other, status) in [
        (
            r#"{"a":1,"b":{"c":[1,"é"],"d":1e400}}"#,
            "{ \"b\": {\"d\": 1e400, \"c\": [1, \"\\u00e9\"]},\n\"a\": 1 }",
            200,
        ),
        (&deep("1"), &format!(" {}", deep("1")), 200),
        (&deep("1"), &deep("2"), 422),
        (
            "[0.10000000000000000000001]",
            "[0.10000000000000000000002]",
            422,
        ),
        ("100000000000000000000001", "100000000000000000000002", 422),
        (r#"["\ud83d"]"#, r#"["\ud83e"]"#, 422),
        (r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#, 422),
        ("[1,2]", "[2,1]", 422),
        ("[1]", r#"["1"]"#, 422),
        ("{", "{ ", 422),
    ] {
        assert_eq!(
            retry(api(), [("", JSON, one), ("", JSON, other)]).await,
            status,
            "{one:.80}"
        );
    }
}

#[tokio::test]
async fn a_query_or_a_form_is_compared_by_its_values() {
    for (one, other, status) in [
        ("a=1&b=x+y", "b=x%20y&%61=1&", 200),
        ("a=1&a=2", "a=2&a=1", 422),
        ("a=%ff", "a=%fe", 422),
        ("a=1%26b=2", "a=1&b=2", 422),
        ("a=x%2By", "a=x+y", 422),
    ] {
        assert_eq!(
            retry(api(), [(one, "", "body"), (other, "", "body")]).await,
            status,
            "{one}"
        );
        assert_eq!(
            retry(api(), [("", FORM, one), ("", FORM, other)]).await,
            status,
            "{one}"
        );
    }
    assert_eq!(
        retry(api(), [("", FORM, r#""1+2""#), ("", FORM, r#""1 2""#)]).await,
        422
    );
}

#[tokio::test]
async fn a_multipart_body_is_compared_without_its_boundary() {
    let form = |boundary: &str, name: &str, content: &str| {
        (
            format!("multipart/form-data; boundary={boundary}"),
            format!(
                "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{content}\r\n--{boundary}--\r\n"
            ),
        )
    };
    let one = form("x", "note", "hello");
    for (other, status) in [
        (form("yy", "note", "hello"), 200),
        (form("yy", "note", "hallo"), 422),
        (form("x", "nota", "hello"), 422),
    ] {
        let both = [("", &*one.0, &*one.1), ("", &*other.0, &*other.1)];
        assert_eq!(retry(api(), both).await, status);
        // The response is not kept, and the retry is still known for what it is.
        assert_eq!(
            retry(api().response_limit(0), both).await,
            if status == 200 { 410 } else { 422 }
        );
    }
}

#[tokio::test]
async fn the_applications_fingerprint_alone_decides() {
    let by_type =
        || api().fingerprint(|parts, _| parts.headers["content-type"].as_bytes().to_vec());
    assert_eq!(
        retry(by_type(), [("a", JSON, "1"), ("b", JSON, "2")]).await,
        200
    );
    assert_eq!(
        retry(by_type(), [("", JSON, "1"), ("", FORM, "1")]).await,
        422
    );
}
