//! The routes and the request bodies of the workloads that go through a layer.

use std::convert::Infallible;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Request};
use axum::routing::post;
use axum::{Json, Router};
use axum_lock::webhook::Sender;
use axum_lock::{IdempotencyLayer, LockLayer, LockName, Lockable, Locked, Locks};
use hmac::{Hmac, KeyInit, Mac};
use http_body_util::{BodyExt, Full};
use integration::ms;
use serde::Deserialize;
use sha2::Sha256;
use tower::ServiceExt;

use crate::workload::{Payload, Route};

const SECRET: &str = "benchmark";

#[derive(Deserialize)]
struct Order {
    shop: u64,
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    sku: String,
    cents: u64,
}

impl Lockable for Order {
    fn lock_names_in(&self, request: &Parts) -> impl IntoIterator<Item: Into<LockName>> {
        let key = request.headers.get("idempotency-key");
        key.and_then(|key| Some((self.shop, key.to_str().ok()?)))
    }
}

#[derive(Clone)]
pub struct Endpoint {
    app: Router,
    media_type: &'static str,
    body: Bytes,
    /// The body's signature, if the route is a webhook.
    signature: Option<String>,
}

fn body_of(payload: Payload, size: usize) -> (&'static str, Vec<u8>) {
    let item = |index: usize| {
        format!(
            r#"{{"sku": "{:08x}", "cents": {index}}}"#,
            fastrand::u32(..)
        )
    };
    let random = || Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(size));
    match payload {
        Payload::Bytes => ("application/octet-stream", random()),
        Payload::Grpc => (
            "application/grpc",
            [&[0][..], &(size as u32).to_be_bytes(), &random()].concat(),
        ),
        Payload::Json => {
            let items = Vec::from_iter((0..size / 37).map(item)).join(", ");
            (
                "application/json",
                format!(r#"{{"items": [{items}], "shop": 7}}"#).into(),
            )
        }
    }
}

impl Endpoint {
    pub fn new(locks: &Locks, route: Route, payload: Payload, size: usize) -> Self {
        let echo = async move |body: Bytes| {
            if payload != Payload::Grpc {
                return (
                    [("content-type", "application/octet-stream")],
                    Body::from(body),
                );
            }
            let trailers =
                HeaderMap::from_iter([("grpc-status".parse().expect("a name"), 0.into())]);
            let body = Full::new(body)
                .with_trailers(std::future::ready(Some(Ok::<_, Infallible>(trailers))));
            ([("content-type", "application/grpc")], Body::new(body))
        };
        let (media_type, body) = body_of(payload, size);
        let body = Bytes::from(body);
        let handler = match route {
            Route::Extracted => {
                let answer = body.clone();
                post(async move |order: Locked<Json<Order>>| {
                    for item in &order.items {
                        std::hint::black_box((&item.sku, item.cents));
                    }
                    answer
                })
                .route_layer(LockLayer::scope(locks))
            }
            Route::Webhook => {
                let sender = Sender::github([SECRET]).expect("the secret is not blank");
                post(echo).route_layer(IdempotencyLayer::webhook(locks, "bench", sender))
            }
            Route::Locked if payload == Payload::Json => post(echo).route_layer(LockLayer::new(
                locks,
                "{json.shop}:{header.idempotency-key}",
            )),
            Route::Locked => {
                post(echo).route_layer(LockLayer::new(locks, "{metadata.idempotency-key}"))
            }
            Route::First | Route::Replay => post(echo)
                .route_layer(IdempotencyLayer::api(locks, |_| Some("caller")).wait(ms(30_000))),
        };
        let signature = (route == Route::Webhook).then(|| {
            let mac = Hmac::<Sha256>::new_from_slice(SECRET.as_bytes()).expect("any key fits");
            format!(
                "sha256={}",
                hex::encode(mac.chain_update(&body).finalize().into_bytes())
            )
        });
        Self {
            app: Router::new().route("/", handler).with_state(()),
            media_type,
            body,
            signature,
        }
    }

    /// Returns `None` unless the body comes back.
    pub async fn call(&self, name: &str) -> Option<()> {
        let mut request = Request::post("/")
            .header("idempotency-key", name)
            .header("content-type", self.media_type);
        if let Some(signature) = &self.signature {
            request = request
                .header("x-hub-signature-256", signature)
                .header("x-github-delivery", name);
        }
        let request = request.body(Body::from(self.body.clone())).ok()?;
        let Ok(response) = self.app.clone().oneshot(request).await;
        let echo = to_bytes(response.into_body(), usize::MAX).await.ok()?;
        (echo == self.body).then_some(())
    }
}
