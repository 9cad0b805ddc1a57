//! Which deliveries count as one, for senders that sign more, or less, than a body.

use std::time::{Duration, SystemTime};

use axum::Router;
use axum::extract::Request;
use axum::routing::{any, post};
use axum_lock::webhook::{DeliveryId, Encoding, SecretError, Sender, Timestamp};
use axum_lock::{Idempotency, IdempotencyLayer, Locks};
use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};

use crate::support::{App, request, secs};

const URL: &str = "https://app.example/hooks/7";
const DAY: u64 = 24 * 60 * 60;

fn mac(secret: &str, text: &str) -> Vec<u8> {
    let key = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).unwrap();
    key.chain_update(text).finalize().into_bytes().to_vec()
}

fn base64_mac(text: &str) -> String {
    BASE64_STANDARD.encode(mac("s", text))
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// Answers with the delivery's id, under `/hooks/{id}`.
fn app(sender: Result<Sender, SecretError>) -> Router {
    let layer = IdempotencyLayer::webhook(&Locks::in_memory(), "test", sender.unwrap());
    let handler = async |claim: Option<Idempotency>| {
        claim.map_or("no id".to_owned(), |claim| claim.key().to_owned())
    };
    let hooks = Router::new().route("/{id}", any(handler).layer(layer));
    Router::new().nest("/hooks", hooks)
}

/// Sends genuine deliveries in turn, and says of each whether it was a replay.
async fn replays<const N: usize>(app: &Router, requests: [Request; N]) -> Vec<bool> {
    let mut replays = Vec::new();
    for request in requests {
        let reply = app.send(request).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        replays.push(reply.is_replay());
    }
    replays
}

fn paddle(secret: &str, time: u128, body: &str) -> Request {
    let signature = hex::encode(mac(secret, &format!("{time}:{body}")));
    let header = format!("ts={time};h1={signature}");
    let headers = [("paddle-signature", header.as_str())];
    request("POST /hooks/7", &headers, body.to_owned())
}

fn twilio(query: &str, form: &str, token: &str) -> Request {
    let mut pairs = Vec::from_iter(form.split('&'));
    pairs.sort_unstable();
    let signature = base64_mac(&format!("{URL}{query}{}", pairs.concat().replace('=', "")));
    let headers = [
        ("x-twilio-signature", signature.as_str()),
        ("i-twilio-idempotency-token", token),
    ];
    request(&format!("POST /hooks/7{query}"), &headers, form.to_owned())
}

fn adyen_item(event: &str, success: &str) -> Value {
    json!({ "NotificationRequestItem": {
        "pspReference": "P1",
        "originalReference": null,
        "amount": { "value": 5, "currency": "EUR" },
        "eventCode": event,
        "success": success,
        "additionalData": { "hmacSignature": base64_mac(&format!("P1::::5:EUR:{event}:{success}")) },
    }})
}

fn adyen(items: &[&Value]) -> Request {
    let body = json!({ "notificationItems": items }).to_string();
    request("POST /hooks/7", &[], body)
}

fn adyen_app() -> Router {
    app(Sender::adyen([hex::encode("s")]))
}

#[tokio::test]
async fn a_time_may_be_in_seconds_or_milliseconds() {
    let (app, body) = (app(Sender::paddle(["s"])), r#"{"event_id":"e1"}"#);
    let times = [now().as_secs().into(), now().as_millis()];
    let requests = times.map(|time| paddle("s", time, body));
    assert_eq!(replays(&app, requests).await, [false, true]);
    let stale = paddle("s", (now() - secs(310)).as_millis(), body);
    app.send(stale).await.assert_problem(401, "five minutes");
}

#[tokio::test]
async fn oddities_away_from_the_id_do_no_harm() {
    let app = app(Sender::paddle(["s"]));
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    for (body, id) in [
        (r#"{"note":"\ud83d","event_id":"a"}"#.to_owned(), "a"),
        (r#"{"size":1e400,"event_id":-7}"#.to_owned(), "-7"),
        ("\u{feff}{\"event_id\":\"\\u0062\"}".to_owned(), "b"),
        (format!(r#"{{"deep":{deep},"event_id":"c"}}"#), "c"),
        (r#"{"event_id":"x","event_id":"d"}"#.to_owned(), "d"),
    ] {
        let reply = app.send(paddle("s", now().as_millis(), &body)).await;
        assert_eq!(reply.text(), id);
    }
}

#[tokio::test]
async fn quotes_may_be_around_a_secret_or_a_part_of_it() {
    let (app, body) = (app(Sender::paddle(["'s'\n"])), r#"{"event_id":"e1"}"#);
    let requests = ["s", "'s'"].map(|secret| paddle(secret, now().as_millis(), body));
    assert_eq!(replays(&app, requests).await, [false, true]);
}

#[tokio::test]
async fn square_may_sign_the_query_or_not() {
    let (app, body) = (app(Sender::square(URL, ["s"])), r#"{"event_id":"e1"}"#);
    let signing = |url: &str| {
        let signature = base64_mac(&format!("{url}{body}"));
        let headers = [("x-square-hmacsha256-signature", signature.as_str())];
        request("POST /hooks/7?ms=1", &headers, body)
    };
    let requests = [signing(URL), signing(&format!("{URL}?ms=1"))];
    assert_eq!(replays(&app, requests).await, [false, true]);
    let reply = app.send(signing("http://app.example/hooks/7")).await;
    reply.assert_problem(401, "check the public URL");
}

#[tokio::test]
async fn each_status_of_a_twilio_message_runs_once_whatever_its_token() {
    let app = app(Sender::twilio("https://app.example/", ["s"]));
    let requests = [
        twilio("", "MessageSid=SM1&MessageStatus=sent", "a"),
        twilio("", "MessageSid=SM1&MessageStatus=delivered", "a"),
        twilio("", "MessageStatus=sent&MessageSid=SM1", "b"),
        twilio("?shop=2", "MessageSid=SM1&MessageStatus=sent", "a"),
    ];
    assert_eq!(replays(&app, requests).await, [false, false, true, false]);
}

#[tokio::test]
async fn a_twilio_message_runs_once_however_its_signed_text_is_split() {
    let app = app(Sender::twilio(URL, ["s"]));
    let signature = base64_mac(&format!("{URL}?shop=2MessageSidSM1"));
    let splits = [
        ("?shop=2", "MessageSid=SM1", "a"),
        ("?shop=2", "MessageSi=dSM1", "b"),
        ("?shop=2Mess", "ageSid=SM1", "c"),
        ("", "%3Fshop%3D2MessageSid=SM1", "d"),
    ];
    let requests = splits.map(|(query, form, token)| {
        let headers = [
            ("x-twilio-signature", signature.as_str()),
            ("i-twilio-idempotency-token", token),
        ];
        request(&format!("POST /hooks/7{query}"), &headers, form)
    });
    assert_eq!(replays(&app, requests).await, [false, true, true, true]);
}

#[tokio::test]
async fn a_twilio_message_is_the_same_without_the_public_urls_own_query() {
    let app = app(Sender::twilio(&format!("{URL}?shop=2"), ["s"]));
    let mut requests = ["a", "b"].map(|token| twilio("?shop=2", "MessageSid=SM1", token));
    *requests[1].uri_mut() = "/hooks/7".parse().unwrap();
    assert_eq!(replays(&app, requests).await, [false, true]);
}

#[tokio::test]
async fn a_delivery_is_accepted_only_on_a_path_that_fits_the_public_url() {
    let body = r#"{"event_id":"e1"}"#;
    let signature = base64_mac(&format!("{URL}{body}"));
    let headers = [("x-square-hmacsha256-signature", signature.as_str())];
    let (other, parameter) = (Some("must end with the other"), Some("route parameter"));
    for (route, path, refusal) in [
        ("/hooks/{id}", "/hooks/7", None),
        ("/api/hooks/{id}", "/api/hooks/7", None),
        ("/{id}", "/7", None),
        ("/", "/", None),
        ("/hooks/{id}", "/hooks/8", other),
        ("/hooks/{id}", "/hooks/77", other),
        ("/hooks/7/", "/hooks/7/", other),
        ("/webhooks/7", "/webhooks/7", other),
        ("/oks/7", "/oks/7", other),
        ("/{tenant}/hooks/7", "/acme/hooks/7", parameter),
        ("/api/{*rest}", "/api/a/hooks/7", parameter),
    ] {
        for (sender, mut request) in [
            (
                Sender::square(URL, ["s"]),
                request("POST /", &headers, body),
            ),
            (
                Sender::twilio(URL, ["s"]),
                twilio("", "MessageSid=SM1", "a"),
            ),
        ] {
            let layer = IdempotencyLayer::webhook(&Locks::in_memory(), "test", sender.unwrap());
            let app = Router::new().route(route, post(async || ()).route_layer(layer));
            *request.uri_mut() = path.parse().unwrap();
            let reply = app.send(request).await;
            if let Some(detail) = refusal {
                reply.assert_problem(401, detail);
            } else {
                assert_eq!(reply.status, 200, "{path}: {reply:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_caller_can_press_the_same_key_twice() {
    let app = app(Sender::twilio(URL, ["s"]));
    let requests = ["a", "b", "a"].map(|token| twilio("", "CallSid=CA1&Digits=1", token));
    assert_eq!(replays(&app, requests).await, [false, false, true]);
}

#[tokio::test]
async fn twilio_refuses_a_body_that_its_signature_does_not_cover() {
    let app = app(Sender::twilio(URL, ["s"]));
    let hashed = format!("?bodySHA256={}", "0".repeat(64));
    for (query, body, detail) in [
        ("", "{}".to_owned(), "does not match"),
        (&hashed, "{}".to_owned(), "`bodySHA256`"),
        ("", "a&".repeat(1_000_000), "over 1000 parameters"),
    ] {
        let request = twilio(query, "", "a").map(|_| body.into());
        app.send(request).await.assert_problem(401, detail);
    }
}

#[tokio::test]
async fn each_event_and_outcome_of_an_adyen_payment_runs_once() {
    let (failed, done) = (
        adyen_item("CAPTURE", "false"),
        adyen_item("CAPTURE", "true"),
    );
    let refund = adyen_item("REFUND", "true");
    let mut later = done.clone();
    later["NotificationRequestItem"]["eventDate"] = "tomorrow".into();
    let app = adyen_app();
    let new = [&[&failed][..], &[&done], &[&refund], &[&done, &refund]];
    assert_eq!(replays(&app, new.map(adyen)).await, [false; 4]);
    let again = [&[&later][..], &[&done, &done], &[&refund, &done]];
    assert_eq!(replays(&app, again.map(adyen)).await, [true; 3]);
}

#[tokio::test]
async fn nothing_unsigned_travels_with_an_adyen_item() {
    let (app, real) = (adyen_app(), adyen_item("CAPTURE", "false"));
    let mut forged = real.clone();
    forged["NotificationRequestItem"]["success"] = "true".into();
    for items in [[&real, &forged], [&forged, &real]] {
        let reply = app.send(adyen(&items)).await;
        reply.assert_problem(401, "does not match");
    }
    let twice = real
        .to_string()
        .replace(r#""success""#, r#""succes\u0073":"true","success""#);
    for (items, detail) in [
        (format!("[{twice}]"), "`success` more than once"),
        (format!(r#"[],"notificationItems":[{real}]"#), "than once"),
        (format!("[{real},{{}}]"), "hmacSignature"),
        (format!("[[{real}]]"), "an array"),
        ("[]".to_owned(), "no `notificationItems`"),
        ("[".to_owned(), "not JSON"),
    ] {
        let body = format!(r#"{{"notificationItems":{items}}}"#);
        let reply = app.send(request("POST /hooks/7", &[], body)).await;
        reply.assert_problem(401, detail);
    }
}

#[tokio::test(start_paused = true)]
async fn adyens_records_outlast_its_thirty_days_of_retries() {
    let (app, item) = (adyen_app(), adyen_item("CAPTURE", "true"));
    for (days, is_replay) in [(0, false), (34, true), (2, false)] {
        tokio::time::advance(secs(days * DAY)).await;
        assert_eq!(replays(&app, [adyen(&[&item])]).await, [is_replay]);
    }
}

#[tokio::test]
async fn a_closure_verifies_and_a_handshake_leaves_no_record() {
    let sender = Sender::from_fn(DeliveryId::body_hash(), |delivery| {
        match delivery.json("/a~1b/0")?.as_str() {
            "good" => Ok(()),
            _ => Err("not from Acme".into()),
        }
    });
    let app = app(Ok(sender.handshake("/type", 0)));
    let send = |body: &'static str| request("POST /hooks/7", &[], body);
    let (ping, event) = (r#"{"a/b":["good"],"type":0}"#, r#"{"a/b":["good"]}"#);
    let bodies = [ping, ping, event, r#"{"a/b":["good",1]}"#, event];
    let replayed = replays(&app, bodies.map(send)).await;
    assert_eq!(replayed, [false, false, false, false, true]);
    for (body, detail) in [
        (r#"{"a/b":["bad"],"type":0}"#, "not from Acme"),
        (r#"{"a/b":["bad"],"a/b":["good"]}"#, "more than once"),
    ] {
        app.send(send(body)).await.assert_problem(401, detail);
    }
}

#[tokio::test]
async fn a_wrong_token_is_refused_before_the_body_is_read() {
    let sender = Sender::token("X-Token", DeliveryId::body_hash(), ["old", "new"]).unwrap();
    let layer = IdempotencyLayer::webhook(&Locks::in_memory(), "test", sender).body_limit(2);
    let app = Router::new().route("/", post(async || ()).layer(layer));
    let send = |token, body: &'static str| request("POST /", &[("x-token", token)], body);
    let requests = [send("old", "{}"), send("new", "{}")];
    assert_eq!(replays(&app, requests).await, [false, true]);
    for token in ["", "ne", "newer"] {
        let reply = app.send(send(token, "over the limit")).await;
        reply.assert_problem(401, "does not match");
    }
}

#[test]
fn an_unusable_key_or_url_is_named() {
    assert_eq!(Sender::adyen(["abc"]).unwrap_err(), SecretError::NotHex);
    for blank in ["", "''", " \"\"\n"] {
        for sender in [
            Sender::adyen([blank]),
            Sender::twilio(URL, [blank]),
            Sender::token("x-token", DeliveryId::body_hash(), [blank]),
        ] {
            assert_eq!(sender.unwrap_err(), SecretError::Empty);
        }
    }
    for url in ["", "/hooks", "app.example/hooks", "ftp://app.example"] {
        for sender in [Sender::square(url, ["s"]), Sender::twilio(url, ["s"])] {
            assert_eq!(sender.unwrap_err(), SecretError::NotAUrl);
        }
    }
}

#[test]
fn a_description_that_cannot_work_panics_with_the_fix() {
    type Mistake = fn(Sender) -> Sender;
    let mistakes: [(Mistake, &str); 8] = [
        (|sender| sender.signs("{method}"), "must have {body}"),
        (|sender| sender.signs("{url}{body}"), "call `.url(..)`"),
        (|sender| sender.signs("{timestamp}{body}"), "`.timestamp("),
        (
            |sender| sender.url(URL).unwrap().signs("{body}"),
            "must have {url}",
        ),
        (
            |sender| {
                sender
                    .url(URL)
                    .unwrap()
                    .timestamp(Timestamp::Json("/t"), "{body}")
            },
            "must have {url}",
        ),
        (|sender| sender.signs("{path}{body}"), "may have only"),
        (
            |sender| sender.timestamp(Timestamp::Field("t="), "{body}"),
            "must have {timestamp}",
        ),
        (|_| Sender::adyen(["00"]).unwrap().prefix("v1="), "only for"),
    ];
    for (mistake, fix) in mistakes {
        let sender = || Sender::new("x-acme", Encoding::Hex, DeliveryId::body_hash(), ["s"]);
        let panic = std::panic::catch_unwind(|| mistake(sender().unwrap())).unwrap_err();
        assert!(panic.downcast::<String>().unwrap().contains(fix), "{fix}");
    }
}
