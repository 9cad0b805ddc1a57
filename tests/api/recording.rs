//! What is recorded, and the application's control of it.

use axum::Router;
use axum::error_handling::HandleErrorLayer;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use axum_extra::extract::WithRejection;
use axum_lock::{
    Error, Idempotency, IdempotencyLayer, LockLayer, Locked, LockedRejection, Locks, RecordState,
};

use crate::support::{App, Gate, Id, Reply, request, secs};

fn api(locks: &Locks) -> IdempotencyLayer {
    IdempotencyLayer::api(locks, |_| Some("me"))
}

fn route(handler: MethodRouter, layer: IdempotencyLayer) -> Router {
    Router::new().route("/{id}", handler.layer(layer))
}

async fn call(app: &Router) -> (u16, bool) {
    let reply = send(app).await;
    (reply.status, reply.is_replay())
}

async fn send(app: &Router) -> Reply {
    app.send(request("POST /1", &[("idempotency-key", "k")], ()))
        .await
}

struct AppError;

impl From<LockedRejection<PathRejection>> for AppError {
    fn from(_: LockedRejection<PathRejection>) -> Self {
        Self
    }
}

impl IntoResponse for AppError {
    fn into_response(self) -> Response {
        StatusCode::LOCKED.into_response()
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_not_recorded_however_it_is_wrapped() {
    let locks = Locks::in_memory();
    let extract = || post(async |_: Locked<Path<Id>>| ());
    let rebuild = axum::middleware::map_response(async |response: Response| {
        tokio::task::yield_now().await;
        response.status()
    });
    let time_out = tower::ServiceBuilder::new()
        .layer(HandleErrorLayer::new(async |_| StatusCode::GATEWAY_TIMEOUT))
        .timeout(secs(1));
    for (handler, refusal) in [
        (
            post(async |_: WithRejection<Locked<Path<Id>>, AppError>| ()),
            423,
        ),
        (extract().layer(rebuild.clone()), 409),
        (
            post(async || ())
                .layer::<_, std::convert::Infallible>(LockLayer::new(&locks, "res:1"))
                .layer(rebuild),
            409,
        ),
        (extract().layer(time_out), 504),
    ] {
        let layer = api(&locks);
        let app = route(handler, layer.clone());
        let held = locks.lock("res:1").await.unwrap();
        assert_eq!(call(&app).await, (refusal, false));
        drop(held);
        assert_eq!(
            [call(&app).await, call(&app).await],
            [(200, false), (200, true)]
        );
        layer
            .forget(&layer.record_id("me", Method::POST, "/1", "k"))
            .await
            .unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_goes_on_without_its_lock_is_recorded() {
    for (handler, status) in [
        (
            post(async |_: Result<Locked<Path<Id>>, _>| StatusCode::SEE_OTHER),
            303,
        ),
        (
            post(async |_: Option<Locked<Path<Id>>>| StatusCode::CONFLICT),
            409,
        ),
    ] {
        let locks = Locks::in_memory();
        let app = route(handler, api(&locks));
        let _held = locks.lock("res:1").await.unwrap();
        assert_eq!(
            [call(&app).await, call(&app).await],
            [(status, false), (status, true)]
        );
    }
}

#[tokio::test]
async fn a_hook_keeps_the_handlers_do_not_record_and_the_retry_after() {
    let layer = api(&Locks::in_memory()).on_rejection(|rejection| rejection.status());
    let app = route(post(async || (axum_lock::DoNotRecord, Error::Busy)), layer);
    assert_eq!(send(&app).await.headers["retry-after"], "1");
    assert_eq!(call(&app).await, (409, false));
}

#[tokio::test]
async fn a_lock_error_from_the_handler_is_recorded_and_invites_no_retry() {
    for has_hook in [false, true] {
        let (locks, gate) = (Locks::in_memory(), Gate::opened());
        let charge = gate.clone();
        let handler = post(async move || {
            charge.pass().await;
            Err::<(), _>(Error::Busy)
        });
        let mut app = route(handler, api(&locks));
        if has_hook {
            let hook = |_| (StatusCode::CONFLICT, [("retry-after", "1")], "mine");
            app = app.layer(LockLayer::scope(&locks).on_rejection(hook));
        }
        let (first, replay) = (send(&app).await, send(&app).await);
        assert_eq!(
            (replay.status, replay.is_replay(), gate.runs()),
            (409, true, (1, 1))
        );
        assert_eq!(
            (&first.body, first.text() == "mine"),
            (&replay.body, has_hook)
        );
        assert!(
            !first.headers.contains_key("retry-after")
                && !replay.headers.contains_key("retry-after")
        );
    }
}

#[tokio::test]
async fn the_applications_rule_replaces_the_rule_by_status() {
    for (status, is_recorded) in [(403, true), (500, false)] {
        let layer =
            api(&Locks::in_memory()).record_if(|response| !response.status.is_server_error());
        let app = route(
            post(async move || StatusCode::from_u16(status).unwrap()),
            layer,
        );
        assert_eq!(
            [call(&app).await, call(&app).await],
            [(status, false), (status, is_recorded)]
        );
    }
}

#[tokio::test]
async fn a_record_can_be_looked_up_and_forgotten_by_its_whole_identity() {
    let (layer, gate) = (api(&Locks::in_memory()), Gate::new());
    let work = gate.clone();
    let handler = post(async move |request: Idempotency| {
        work.pass().await;
        request.id().to_owned()
    });
    let (app, id) = (
        route(handler, layer.clone()),
        layer.record_id("me", Method::POST, "/1", "k"),
    );
    assert_ne!(id, layer.record_id("me", Method::POST, "/2", "k"));
    assert!(matches!(layer.look_up(&id).await, Ok(RecordState::Absent)));

    let first = tokio::spawn(app.send(request("POST /1", &[("idempotency-key", "\"k\";v=1")], ())));
    gate.until_runs((1, 0)).await;
    assert!(matches!(layer.look_up(&id).await, Ok(RecordState::Running)));
    assert!(!layer.forget(&id).await.unwrap());
    gate.open();
    assert_eq!(first.await.unwrap().text(), id);

    let Ok(RecordState::Done(response)) = layer.look_up(&id.to_uppercase()).await else {
        panic!("it is not done");
    };
    assert_eq!(Reply::of(response).await.text(), id);
    assert!(
        layer
            .forget("k")
            .await
            .unwrap_err()
            .to_string()
            .contains("record_id")
    );
    assert!(layer.forget(&id).await.unwrap());
    assert_eq!((call(&app).await, gate.runs()), ((200, false), (2, 2)));
}
