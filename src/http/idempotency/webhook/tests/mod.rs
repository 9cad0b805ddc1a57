//! Each preset and documented sender against the deliveries of `integration/fixtures/sign.py`.

mod recipes;

use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use axum::body::{Body, to_bytes};
use axum::routing::post;
use http::Request;
use http::request::Parts;
use serde::Deserialize;
use serde_json::Value;
use tower::ServiceExt;

use super::{SecretError, Sender};
use crate::{IdempotencyLayer, Locks, Rejection};

#[derive(Clone, Debug, Deserialize)]
struct Fixture {
    sender: String,
    secret: String,
    time: u64,
    headers: HashMap<String, String>,
    body: String,
    #[serde(default)]
    url: String,
    request: Option<String>,
    signed: Option<Vec<String>>,
    #[serde(flatten)]
    expected: HashMap<String, Value>,
}

impl Fixture {
    fn sender(&self) -> Sender {
        let (secret, url) = (self.secret.as_str(), self.url.as_str());
        match self.sender.as_str() {
            "github" => Sender::github([secret]).unwrap(),
            "stripe" => Sender::stripe([secret]).unwrap(),
            "shopify" => Sender::shopify([secret]).unwrap(),
            "slack" => Sender::slack([secret]).unwrap(),
            "standard" => Sender::standard([secret]).unwrap(),
            "paddle" => Sender::paddle([secret]).unwrap(),
            "square" => Sender::square(url, [secret]).unwrap(),
            "twilio" => Sender::twilio(url, [secret]).unwrap(),
            "adyen" => Sender::adyen([secret]).unwrap(),
            "adyen_platforms" => recipes::adyen_platforms(secret).unwrap(),
            "discord" => recipes::discord(secret).unwrap(),
            "gitlab" => recipes::gitlab(secret).unwrap(),
            "hubspot" => recipes::hubspot(url, secret).unwrap(),
            "lemon_squeezy" => recipes::lemon_squeezy(secret).unwrap(),
            "linear" => recipes::linear(secret).unwrap(),
            "mailgun" => recipes::mailgun(secret).unwrap(),
            "meta" => recipes::meta(secret).unwrap(),
            "razorpay" => recipes::razorpay(secret).unwrap(),
            "sendgrid" => recipes::sendgrid(secret).unwrap(),
            "zoom" => recipes::zoom(secret).unwrap(),
            other => panic!("no sender is named {other}"),
        }
    }

    fn parts(&self) -> Parts {
        let line = self.request.as_deref().unwrap_or("POST /hooks");
        let (method, uri) = line.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(uri);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        request.body(()).unwrap().into_parts().0
    }

    fn verify(&self, body: &[u8]) -> Result<(), Rejection> {
        let now = UNIX_EPOCH + Duration::from_secs(self.time);
        self.sender().verify(&self.parts(), body, now)
    }

    /// The status of this delivery after a change, which is 200 if it is verified.
    fn status_with(&self, change: impl FnOnce(&mut Self)) -> u16 {
        let mut changed = self.clone();
        change(&mut changed);
        match changed.verify(changed.body.as_bytes()) {
            Ok(()) => 200,
            Err(rejection) => rejection.status().as_u16(),
        }
    }

    fn signed_offsets(&self) -> Vec<usize> {
        let Some(signed) = &self.signed else {
            return (0..self.body.len()).collect();
        };
        let found = signed.iter().flat_map(|part| self.body.match_indices(part));
        found.flat_map(|(at, part)| at..at + part.len()).collect()
    }
}

fn fixtures() -> Vec<Fixture> {
    serde_json::from_str(include_str!("deliveries.json")).unwrap()
}

/// The fixtures of these senders, each of which must have one.
fn fixtures_of(senders: &str) -> Vec<Fixture> {
    let of = |sender| {
        let mut own = fixtures();
        own.retain(|fixture| fixture.sender == sender);
        assert!(!own.is_empty(), "{sender} has no fixture");
        own
    };
    senders.split(' ').flat_map(of).collect()
}

#[test]
fn genuine_deliveries_are_accepted_and_their_ids_found() {
    for fixture in fixtures() {
        let body = fixture.body.as_bytes();
        let verified = fixture.verify(body);
        assert!(verified.is_ok(), "{verified:?} for {fixture:?}");
        let id = fixture
            .sender()
            .delivery_id(&fixture.parts(), body)
            .unwrap();
        match fixture.expected.get("id") {
            Some(expected) => assert_eq!(id.as_deref(), expected.as_str(), "{fixture:?}"),
            None => assert_eq!(id.unwrap().len(), 64),
        }
    }
}

#[test]
fn a_changed_byte_is_refused() {
    for fixture in fixtures() {
        for at in fixture.signed_offsets() {
            let mut body = fixture.body.clone().into_bytes();
            body[at] ^= 1;
            let status = fixture.verify(&body).map_err(|refusal| refusal.status());
            assert_eq!(status.map_err(u16::from), Err(401), "{at} of {fixture:?}");
        }
    }
}

#[test]
fn a_changed_signature_token_or_timestamp_is_refused() {
    for fixture in fixtures() {
        let is_checked = |name: &&String| {
            let name = name.to_lowercase();
            ["signature", "hmac", "token", "timestamp"]
                .iter()
                .any(|word| name.contains(word))
        };
        for name in fixture.headers.keys().filter(is_checked) {
            let status = fixture.status_with(|changed| {
                let value = changed.headers.get_mut(name).unwrap();
                // Stripe's last item is of an old scheme, and base64's last letters are padding.
                let at = value.find(",v0=").unwrap_or(value.len()) - 5;
                let other = if &value[at..=at] == "1" { "2" } else { "1" };
                value.replace_range(at..=at, other);
            });
            assert_eq!(status, 401, "{name} of {fixture:?}");
        }
    }
}

#[test]
fn another_secret_is_refused() {
    for fixture in fixtures() {
        let other = match fixture.sender.as_str() {
            // Not any text is a public key.
            "discord" | "sendgrid" => continue,
            _ => "00112233",
        };
        let status = fixture.status_with(|changed| changed.secret = other.into());
        assert_eq!(status, 401, "{fixture:?}");
    }
}

#[test]
fn a_secret_may_be_pasted_with_quotes_and_white_space() {
    for fixture in fixtures() {
        for pasted in ["\"$\"\n", " '$'\r\n", "\"'$'\"", "$\n"] {
            let status = fixture.status_with(|changed| {
                changed.secret = pasted.replace('$', &fixture.secret);
                changed.url = pasted.replace('$', &fixture.url);
            });
            assert_eq!(status, 200, "{pasted:?} for {fixture:?}");
        }
    }
    for fixture in fixtures_of("standard") {
        let pasted = format!("'v1,{}'", fixture.secret);
        assert_eq!(fixture.status_with(|changed| changed.secret = pasted), 200);
    }
}

#[test]
fn a_time_too_far_off_is_refused() {
    let usual = "stripe slack standard paddle hubspot linear zoom";
    for (senders, tolerance) in [(usual, 300), ("mailgun", 900)] {
        for fixture in fixtures_of(senders) {
            let statuses = [-tolerance - 1, -tolerance, tolerance, tolerance + 1].map(|off| {
                fixture.status_with(|moved| moved.time = moved.time.saturating_add_signed(off))
            });
            assert_eq!(statuses, [401, 200, 200, 401], "{fixture:?}");
        }
    }
}

#[test]
fn another_url_is_refused() {
    for fixture in fixtures_of("square twilio hubspot") {
        let other = fixture.url.replace("example", "test");
        assert_eq!(fixture.status_with(|changed| changed.url = other), 401);
        let line = fixture.request.clone().unwrap();
        let more = line.clone() + if line.contains('?') { "&x=1" } else { "?x=1" };
        // Square signs the URL that it has on file, and its package reads no other.
        let expected = if fixture.sender == "square" { 200 } else { 401 };
        let status = fixture.status_with(|changed| changed.request = Some(more));
        assert_eq!(status, expected, "{fixture:?}");
    }
}

#[test]
fn zooms_challenge_is_answered_as_its_package_answers() {
    let challenge = fixtures_of("zoom").pop().unwrap();
    let event = serde_json::from_str(&challenge.body).unwrap();
    for pasted in ["$", "\"$\"\n", " '$'\r\n"] {
        let answer = recipes::zoom_answer(&pasted.replace('$', &challenge.secret), &event);
        assert_eq!(answer.unwrap(), challenge.expected["answer"]);
    }
}

#[test]
fn a_recipe_that_uses_a_secret_itself_refuses_a_blank_one() {
    let event = serde_json::json!({ "payload": { "plainToken": "t" } });
    for blank in ["", " \n", "''", "\" \"\n"] {
        assert!(recipes::mailgun(blank).is_err(), "{blank:?}");
        assert!(recipes::adyen_platforms(blank).is_err(), "{blank:?}");
        assert_eq!(recipes::zoom_answer(blank, &event), None);
        assert_eq!(
            recipes::meta_challenge(blank).err(),
            Some(SecretError::Empty)
        );
    }
}

#[test]
fn another_path_is_refused() {
    for fixture in fixtures_of("square twilio hubspot") {
        let line = fixture.request.as_ref().unwrap();
        let path = fixture.parts().uri.path().to_owned();
        let other = line.replacen(&path, "/other", 1);
        let status = fixture.status_with(|changed| changed.request = Some(other));
        assert_eq!(status, 401, "{fixture:?}");
    }
}

#[tokio::test]
async fn metas_challenge_is_answered_beside_the_layer() {
    let event = fixtures_of("meta").pop().unwrap();
    let once = IdempotencyLayer::webhook(&Locks::in_memory(), "meta", event.sender());
    let events = post(async || "handled").route_layer(once.body_limit(4 << 20));
    let route = events.merge(recipes::meta_challenge("'ours'\n").unwrap());
    let challenge = |token| {
        let uri = format!("/?hub.mode=subscribe&hub.challenge=42&hub.verify_token={token}");
        Request::get(uri).body(Body::empty()).unwrap()
    };
    let post = |body: &str| Request::from_parts(event.parts(), Body::from(body.to_owned()));
    for (request, status, text) in [
        (challenge("ours"), 200, "42"),
        (challenge("other"), 403, ""),
        (challenge(""), 403, ""),
        (post(&event.body), 200, "handled"),
        (post("{}"), 401, "does not match"),
    ] {
        let response = route.clone().oneshot(request).await.unwrap();
        assert_eq!(response.status(), status);
        let body = to_bytes(response.into_body(), 1000).await.unwrap();
        assert!(String::from_utf8_lossy(&body).contains(text));
    }
}

#[test]
fn the_manual_has_the_very_code_that_is_tested() {
    let manual = include_str!("../../../../../docs/webhooks.md");
    let functions = Vec::from_iter(include_str!("recipes.rs").split("pub(super) ").skip(1));
    assert_eq!(functions.len(), 13);
    for function in functions.into_iter().map(str::trim) {
        assert!(manual.contains(function), "the manual lacks:\n{function}");
        assert!(function.lines().count() <= 15, "too long:\n{function}");
    }
}
