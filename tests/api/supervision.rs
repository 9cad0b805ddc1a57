//! Owners, waits, limits, and what happens when a request or its lock ends early.

use axum::Router;
use axum::error_handling::HandleErrorLayer;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::post;
use axum_lock::{Error, Guard, LockLayer, Locked, Locks};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceBuilder};

use crate::support::{App, Gate, Id, secs, until_status};

fn gated(layer: LockLayer) -> (Router, Gate) {
    let gate = Gate::new();
    (
        Router::new().route("/{id}", gate.handler().layer(layer)),
        gate,
    )
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_ten_seconds_in_all() {
    let locks = Locks::in_memory();
    let (app, gate) = gated(LockLayer::new(&locks, "inner"));
    let app = app.layer(LockLayer::new(&locks, "outer"));
    let (outer, _inner) = (
        locks.lock("outer").await.unwrap(),
        locks.lock("inner").await.unwrap(),
    );
    let start = Instant::now();
    let (reply, ()) = tokio::join!(app.ask("POST /1"), async {
        sleep(secs(6)).await;
        drop(outer);
    });
    reply.assert_problem(409, "held by someone else");
    assert_eq!((start.elapsed().as_secs(), gate.runs()), (10, (0, 0)));
}

#[tokio::test(start_paused = true)]
async fn the_layer_the_extractor_and_a_helper_are_one_owner() {
    async fn handler(
        State((locks, gate)): State<(Locks, Gate)>,
        id: Locked<Path<Id>>,
    ) -> Result<(), Error> {
        gate.pass().await;
        assert_eq!(locks.lock(("res", id.id)).await?.fence(), id.fence());
        let (stranger, owner) = (locks.lock("res:7").no_wait(), locks.owner());
        assert!(matches!(
            tokio::spawn(stranger.into_future()).await.unwrap(),
            Err(Error::Busy)
        ));
        drop(
            tokio::spawn(owner.lock("res:7").into_future())
                .await
                .unwrap()?,
        );
        drop(id);
        assert!(locks.is_locked("res:7").await?);
        Ok(())
    }
    let (locks, gate) = (Locks::in_memory(), Gate::new());
    let app = Router::new()
        .route(
            "/{id}",
            post(handler).layer(LockLayer::new(&locks, "res:{id}")),
        )
        .with_state((locks.clone(), gate.clone()));
    let both = tokio::spawn(join_all([app.ask("POST /7"), app.ask("POST /7")]));
    until_status(&locks, 1, 1).await;
    gate.open();
    assert!(both.await.unwrap().iter().all(|reply| reply.status == 200));
}

#[tokio::test(start_paused = true)]
async fn the_layer_keeps_an_extractors_lock_whatever_the_handler_does() {
    let (locks, gate) = (Locks::in_memory(), Gate::new());
    let inside = gate.clone();
    let handler = move |_: Locked<Path<Id>>| async move { inside.pass().await };
    let app = Router::new()
        .route("/{id}", post(handler))
        .layer(LockLayer::scope(&locks));
    let request = tokio::spawn(app.ask("POST /7"));
    gate.until_runs((1, 0)).await;
    request.abort();
    assert!(request.await.is_err() && locks.is_locked("res:7").await.unwrap());
    gate.open();
    until_status(&locks, 0, 0).await;
    assert_eq!(gate.runs(), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn requests_that_a_handler_makes_up_are_other_owners() {
    let locks = Locks::in_memory();
    let (inner, gate) = gated(LockLayer::new(&locks, "res:{id}"));
    let batch = async move || drop(join_all([inner.ask("POST /7"), inner.ask("POST /7")]).await);
    tokio::spawn(
        Router::new()
            .route("/", post(batch))
            .layer(LockLayer::scope(&locks))
            .ask("POST /"),
    );
    until_status(&locks, 1, 1).await;
    assert_eq!(gate.runs(), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn the_longest_hold_and_the_waiter_limit_both_act() {
    let locks = Locks::builder().max_waiters(2).wait(secs(400)).in_memory();
    let (app, gate) = gated(LockLayer::new(&locks, "res"));
    let start = Instant::now();
    let [first, ..] = [(); 3].map(|()| tokio::spawn(app.ask("POST /1")));
    until_status(&locks, 1, 2).await;
    app.ask("POST /1").await.assert_problem(429, "too many");
    first.await.unwrap().assert_problem(503, "lost");
    assert_eq!(start.elapsed().as_secs_f64().round(), 300.0);
    gate.until_runs((2, 0)).await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_lock_drops_the_handler_before_a_successor_starts() {
    let locks = Locks::in_memory();
    let (app, gate) = gated(LockLayer::new(&locks, "res").fixed_lease(secs(2)));
    let request = tokio::spawn(app.ask("POST /1"));
    gate.until_runs((1, 0)).await;
    let _successor = locks.lock("res").await.unwrap();
    gate.open();
    request.await.unwrap().assert_problem(503, "lost");
    assert_eq!(gate.runs(), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_handler_may_continue_after_a_loss() {
    let locks = Locks::in_memory();
    let handler = async |guard: Guard| guard.lost().await;
    let layer = LockLayer::new(&locks, "res")
        .fixed_lease(secs(2))
        .continue_if_lost();
    let app = Router::new()
        .route("/", post(handler).layer(layer))
        .layer(LockLayer::scope(&locks));
    assert_eq!(app.ask("POST /").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_panic_releases() {
    let locks = Locks::in_memory();
    let handler = async || -> () { panic!("in the handler") };
    let app = Router::new().route("/", post(handler).layer(LockLayer::new(&locks, "res")));
    assert!(
        tokio::spawn(app.ask("POST /"))
            .await
            .unwrap_err()
            .is_panic()
    );
    assert_eq!(locks.status().names, 0);
}

#[tokio::test(start_paused = true)]
async fn the_lock_outlasts_a_time_out_wherever_it_is() {
    let locks = Locks::in_memory();
    let time_out = || {
        ServiceBuilder::new()
            .layer(HandleErrorLayer::new(async |_| StatusCode::REQUEST_TIMEOUT))
            .timeout(secs(1))
    };
    let (lock, scope) = (LockLayer::new(&locks, "res"), LockLayer::scope(&locks));
    for (inner, outer) in [(&lock, &scope), (&scope, &lock)] {
        let (app, gate) = gated(inner.clone());
        assert_eq!(
            app.layer(time_out())
                .layer(outer.clone())
                .ask("POST /1")
                .await
                .status,
            408
        );
        assert!(locks.is_locked("res").await.unwrap());
        gate.open();
        until_status(&locks, 0, 0).await;
        assert_eq!(gate.runs(), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hang_up_while_waiting_for_a_second_lock_frees_the_first() {
    let locks = Locks::in_memory();
    let (app, gate) = gated(LockLayer::new(&locks, "inner"));
    let _held = locks.lock("inner").await.unwrap();
    let request = tokio::spawn(app.layer(LockLayer::new(&locks, "outer")).ask("POST /1"));
    until_status(&locks, 2, 1).await;
    request.abort();
    _ = request.await;
    assert_eq!(
        (locks.status().held, locks.status().waiting, gate.runs()),
        (1, 0, (0, 0))
    );
}

#[tokio::test(start_paused = true)]
async fn waiters_take_no_permits_of_an_inner_limit() {
    let (locks, gate) = (Locks::in_memory(), Gate::opened());
    let limited = ServiceBuilder::new()
        .layer(HandleErrorLayer::new(async |_| {
            StatusCode::INTERNAL_SERVER_ERROR.into_response()
        }))
        .buffer(1)
        .concurrency_limit(1)
        .service(gate.handler());
    let app =
        Router::new().route_service("/{id}", LockLayer::new(&locks, "res:{id}").layer(limited));
    let hot = locks.lock("res:1").await.unwrap();
    let waiters = tokio::spawn(join_all([(); 10].map(|()| app.ask("POST /1"))));
    until_status(&locks, 1, 10).await;
    assert_eq!(app.ask("POST /2").await.status, 200);
    drop(hot);
    assert!(
        waiters
            .await
            .unwrap()
            .iter()
            .all(|reply| reply.status == 200)
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_holds_at_most_64_names() {
    async fn handler(State(locks): State<Locks>) -> Result<(), Error> {
        let first = locks.lock_all((0..64).map(|index| ("n", index))).await?;
        drop(first.owner().lock(("n", 0)).await.unwrap());
        locks.lock("one more").await.map(drop)
    }
    let locks = Locks::in_memory();
    let app = Router::new()
        .route("/", post(handler))
        .layer(LockLayer::scope(&locks))
        .with_state(locks);
    app.ask("POST /").await.assert_problem(400, "more than 64");
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_a_detached_handler() {
    let locks = Locks::in_memory();
    let (app, gate) = gated(LockLayer::new(&locks, "res:{id}"));
    let request = tokio::spawn(app.ask("POST /1"));
    gate.until_runs((1, 0)).await;
    request.abort();
    tokio::join!(locks.shutdown(), async {
        sleep(secs(60)).await;
        app.ask("POST /2")
            .await
            .assert_problem(503, "shutting down");
        gate.open();
    });
    assert_eq!((gate.runs(), locks.status().held), ((1, 1), 0));
}

#[tokio::test]
async fn taking_a_lost_name_again_does_not_hide_the_loss() {
    async fn handler(State(locks): State<Locks>) {
        std::thread::sleep(std::time::Duration::from_millis(60));
        let _again = locks.lock("res").await;
        tokio::task::yield_now().await;
    }
    let locks = Locks::in_memory();
    let layer = LockLayer::new(&locks, "res").fixed_lease(std::time::Duration::from_millis(50));
    let app = Router::new()
        .route("/", post(handler).layer(layer))
        .with_state(locks);
    app.ask("POST /").await.assert_problem(503, "lost");
}
