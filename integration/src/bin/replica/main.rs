//! The server that the multi-process tests and the HTTP benchmarks drive. See `integration/README.md`.

mod jobs;

use std::convert::Infallible;
use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use axum_lock::webhook::Sender;
use axum_lock::{
    Admin, Guard, Idempotency, IdempotencyLayer, Kind, LockLayer, LockName, Lockable, Locked,
    Locks, OnceError, Pass, PathParams, Rejection,
};
use futures_util::{StreamExt, stream};
use integration::history::Hold;
use integration::replica::Client;
use integration::{ms, unix_micros};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tower::layer::util::Identity;

type Answer = (StatusCode, Json<Report>);

#[derive(Deserialize, Serialize)]
struct Report {
    #[serde(flatten)]
    hold: Hold,
    #[serde(skip_serializing_if = "Option::is_none")]
    pad: Option<String>,
}

#[derive(Deserialize)]
struct Params {
    ms: Option<u64>,
    status: Option<u16>,
    /// The length of the answer's `pad`.
    bytes: Option<usize>,
    /// For `/relay`: the ports of the replicas to call in turn, apart by commas.
    via: Option<String>,
}

impl Params {
    fn report(&self, hold: Hold) -> Json<Report> {
        Json(Report {
            hold,
            pad: self.bytes.map(|bytes| "x".repeat(bytes)),
        })
    }
}

#[derive(Deserialize)]
struct Id(u64);

impl Lockable for Id {
    fn lock_names(&self) -> impl IntoIterator<Item: Into<LockName>> {
        [("res", self.0)]
    }
}

async fn work(params: &Params, fence: Option<i64>) -> Answer {
    let start = unix_micros();
    if let Some(millis @ 1..) = params.ms {
        tokio::time::sleep(ms(millis)).await;
    }
    let hold = Hold {
        start,
        end: unix_micros(),
        fence,
        ..Hold::default()
    };
    (
        StatusCode::from_u16(params.status.unwrap_or(200)).unwrap_or(StatusCode::BAD_REQUEST),
        params.report(hold),
    )
}

async fn unlocked(Query(params): Query<Params>) -> Answer {
    work(&params, None).await
}

async fn guarded(Query(params): Query<Params>, guard: Guard) -> Answer {
    work(&params, Some(guard.fence())).await
}

async fn extracted(Query(params): Query<Params>, id: Locked<Path<Id>>) -> Answer {
    work(&params, Some(id.fence())).await
}

async fn once(Query(params): Query<Params>, claim: Option<Idempotency>) -> Answer {
    work(&params, claim.map(|claim| claim.fence())).await
}

async fn stored(
    State(locks): State<Locks>,
    Path(key): Path<String>,
    Query(params): Query<Params>,
) -> Result<Json<Report>, OnceError<Answer>> {
    let report = locks
        .once((key,))
        .run(async || match work(&params, None).await {
            (status, Json(report)) if status.is_success() => Ok(report),
            failure => Err(failure),
        });
    report.await.map(Json)
}

/// Works under the layer's lock, and then takes a second one. Two of these can deadlock.
async fn stacked(
    State(locks): State<Locks>,
    Path((_, second)): Path<(String, String)>,
    Query(params): Query<Params>,
) -> Result<Answer, axum_lock::Error> {
    let answer = work(&params, None).await;
    locks.lock(("res", second)).run(async |_| answer).await
}

async fn streamed(Query(params): Query<Params>, guard: Guard) -> (StatusCode, Body) {
    let status =
        StatusCode::from_u16(params.status.unwrap_or(200)).unwrap_or(StatusCode::BAD_REQUEST);
    let (start, fence) = (unix_micros(), guard.fence());
    let last = async move {
        let (_, Json(mut report)) = work(&params, Some(fence)).await;
        report.hold.start = start;
        serde_json::to_string(&report).unwrap_or_default() + "\n"
    };
    let lines = stream::iter(["streaming\n".to_owned()]).chain(stream::once(last));
    (status, Body::from_stream(lines.map(Ok::<_, Infallible>)))
}

/// Calls the next replica with a pass. The last one in the chain does the work.
async fn relay(
    Path(id): Path<u64>,
    Query(params): Query<Params>,
    guard: Guard,
) -> Result<Answer, Rejection> {
    let via = params.via.as_deref().unwrap_or_default();
    let (next, rest) = via.split_once(',').unwrap_or((via, ""));
    let Ok(port @ 1..) = next.parse() else {
        return Ok(work(&params, Some(guard.fence())).await);
    };
    let (start, pass) = (unix_micros(), guard.pass().await?);
    let line = format!("POST /relay/{id}?ms={}&via={rest}", params.ms.unwrap_or(0));
    let reply = Client::new(port)
        .send(&line, &[(Pass::HEADER, pass.as_str())], Default::default())
        .await;
    let hold = Hold {
        start,
        end: unix_micros(),
        fence: Some(guard.fence()),
        ..Hold::default()
    };
    Ok((
        StatusCode::from_u16(reply.status).unwrap_or(StatusCode::BAD_GATEWAY),
        params.report(hold),
    ))
}

fn routes(locks: &Locks, wait: Option<Duration>) -> Result<Router, Box<dyn Error>> {
    let named = LockLayer::new(locks, "res:{id}");
    let under = |layer: LockLayer| post(guarded).route_layer(layer);
    let tenant = IdempotencyLayer::api(locks, |parts| {
        Some(parts.headers.get("x-tenant")?.to_str().ok()?.to_owned())
    });
    let mut routes = Router::new()
        .route("/plain/{id}", post(unlocked))
        .route(
            "/identity/{id}",
            post(unlocked).route_layer(Identity::new()),
        )
        .route(
            "/scope/{id}",
            post(unlocked).route_layer(LockLayer::scope(locks)),
        )
        .route("/layer/{id}", under(named.clone()))
        .route("/nowait/{id}", under(named.clone().no_wait()))
        .route(
            "/header",
            under(LockLayer::new(locks, "res:{header.x-resource}")),
        )
        .route(
            "/closure/{id}",
            under(LockLayer::from_fn(locks, |parts| {
                Some(("res", parts.uri.path().rsplit('/').next()?.to_owned()))
            })),
        )
        .route(
            "/extract/{id}",
            post(extracted).route_layer(LockLayer::scope(locks)),
        )
        .route("/nested/{id}", post(extracted).route_layer(named.clone()))
        .route(
            "/pair/{a}/{b}",
            under(LockLayer::new(locks, "res:{a}").and("res:{b}")),
        )
        .route("/stream/{id}", get(streamed).route_layer(named.clone()))
        .route("/pay", post(once).route_layer(tenant))
        .route(
            "/once/{key}",
            post(stored)
                .route_layer(LockLayer::scope(locks))
                .with_state(locks.clone()),
        )
        .route(
            "/stacked/{id}/{second}",
            post(stacked)
                .route_layer(named.clone())
                .with_state(locks.clone()),
        )
        .nest(
            "/ops/forcing",
            Admin::new(locks).allow_force_release().router(),
        )
        .nest_service("/admin", Admin::new(locks).router());
    if locks.supports(Kind::Fair) {
        for kind in [Kind::Fair, Kind::Read, Kind::Write] {
            routes = routes.route(&format!("/{kind}/{{id}}"), under(named.clone().kind(kind)));
        }
        let permits = named
            .clone()
            .permits_from(|parts| parts.path_param("n")?.parse().ok());
        routes = routes.route("/permits/{n}/{id}", under(permits));
        routes = routes.route(
            "/relay/{id}",
            post(relay).route_layer(named.accept_passes()),
        );
    }
    if let Ok(secret) = std::env::var("WEBHOOK_SECRET") {
        let secrets = [&secret];
        let url = |name| format!("https://app.example/hooks/{name}");
        let senders = [
            ("github", Sender::github(secrets)?),
            ("stripe", Sender::stripe(secrets)?),
            ("shopify", Sender::shopify(secrets)?),
            ("slack", Sender::slack(secrets)?),
            ("standard", Sender::standard(secrets)?),
            ("paddle", Sender::paddle(secrets)?),
            ("square", Sender::square(&url("square"), secrets)?),
            ("twilio", Sender::twilio(&url("twilio"), secrets)?),
            ("adyen", Sender::adyen([hex::encode(&secret)])?),
        ];
        for (name, sender) in senders {
            let layer = wait.into_iter().fold(
                IdempotencyLayer::webhook(locks, "replica", sender),
                IdempotencyLayer::wait,
            );
            routes = routes.route(&format!("/hooks/{name}"), post(once).route_layer(layer));
        }
    }
    Ok(routes)
}

fn number(variable: &str) -> Result<Option<u64>, String> {
    let text = std::env::var(variable).ok();
    text.map(|text| {
        text.trim()
            .parse()
            .map_err(|_| format!("{variable} is not a whole number"))
    })
    .transpose()
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let port = u16::try_from(number("PORT")?.ok_or("PORT is not set")?)?;
    let (lease, wait) = (number("LEASE_MS")?.map(ms), number("WAIT_MS")?.map(ms));
    let mut builder = Locks::builder();
    if let Some(lease) = lease {
        builder = builder.lease(lease);
    }
    if let Some(wait) = wait {
        builder = builder.wait(wait);
    }
    let locks = builder
        .connect(std::env::var("REDIS_URL").map_err(|_| "REDIS_URL is not set")?)
        .await?;
    let is_set = |variable: &str| number(variable).map(|value| value == Some(1));
    let jobs = jobs::start(
        &locks,
        number("TICK_MS")?.map(ms),
        is_set("LEADER")?,
        is_set("PRINT_JOBS")?,
    );
    let routes = routes(&locks, wait)?.route("/jobs", jobs);
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port))
        .await?
        .tap_io(|stream| drop(stream.set_nodelay(true)));
    axum::serve(listener, routes)
        .with_graceful_shutdown(async move { _ = terminate.recv().await })
        .await?;
    locks.shutdown().await;
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    match serve().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("replica: {error}");
            ExitCode::FAILURE
        }
    }
}
