//! How a request names its locks, wherever the layer is mounted.

use axum::extract::{Path, Query, Request};
use axum::http::Method;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Form, Json, Router};
use axum_lock::{Guard, Kind, LockLayer, Locked, Locks};
use tower::Layer;

use crate::support::{App, Gate, Id, names, request};

fn under(path: &str, layer: LockLayer) -> Router {
    Router::new().route(path, post(names).route_layer(layer))
}

#[tokio::test]
async fn spellings_of_one_id_are_one_lock() {
    let locks = Locks::in_memory();
    let app = under("/{id}", LockLayer::new(&locks, "res:{id}"))
        .merge(under("/", LockLayer::new(&locks, "res:{header.X-Id}")));
    for id in ["7", "007", "+7", "%37", "%207"] {
        assert_eq!(app.ask(&format!("POST /{id}")).await.text(), "res:7");
    }
    assert_eq!(
        app.send(request("POST /", &[("x-id", " \"07\""), ("X-ID", "7")], ()))
            .await
            .text(),
        "res:7"
    );
    assert_eq!(app.ask("POST /A:%7Bb%7D").await.text(), "res:A%3A%7Bb%7D");
}

#[tokio::test]
async fn a_bad_name_is_400_and_says_which() {
    let (locks, gate) = (Locks::in_memory(), Gate::opened());
    let app = Router::new().route(
        "/{id}",
        gate.handler()
            .layer(LockLayer::new(&locks, "{id}:{header.x-id}")),
    );
    let long = "x".repeat(5120);
    let cases: [(&str, &[_], _); 7] = [
        ("1", &[], "`x-id` is missing"),
        ("1", &[("x-id", " ")], "`x-id` is empty"),
        ("1", &[("x-id", "1"), ("x-id", "2")], "`x-id` is repeated"),
        (
            "1",
            &[("x-id", &long)],
            "`x-id` makes the lock name longer than 512",
        ),
        (
            &long,
            &[("x-id", "1")],
            "`id` makes the lock name longer than 512",
        ),
        ("%20", &[("x-id", "1")], "`id` is empty"),
        ("%FF", &[("x-id", "1")], "`id`"),
    ];
    for (id, headers, detail) in cases {
        app.send(request(&format!("POST /{id}"), headers, ()))
            .await
            .assert_problem(400, detail);
    }
    assert_eq!(gate.runs(), (0, 0));
}

#[tokio::test]
async fn routes_closures_and_pairs_name_locks() {
    let locks = Locks::in_memory();
    let app = under("/reports/{id}/{*rest}", LockLayer::per_route(&locks))
        .merge(under(
            "/pair/{a}/{b}",
            LockLayer::new(&locks, "res:{a}").and("res:{b}"),
        ))
        .merge(under(
            "/query",
            LockLayer::from_fn(&locks, |parts| {
                Some(("q", parts.uri.query()?.to_lowercase()))
            }),
        ));
    assert_eq!(
        app.ask("POST /reports/07/a/b").await.text(),
        "route:/reports/*/*:7:a/b"
    );
    assert_eq!(app.ask("POST /pair/2/1").await.text(), "res:2 res:1");
    assert_eq!(app.ask("POST /pair/1/01").await.text(), "res:1");
    assert_eq!(app.ask("POST /query?ANN").await.text(), "q:ann");
    app.ask("POST /query")
        .await
        .assert_problem(400, "lacks a value");
}

#[tokio::test]
async fn every_mounting_locks_or_is_a_loud_500() {
    let locks = Locks::in_memory();
    let (layer, routes) = (
        LockLayer::new(&locks, "res:{id}"),
        Router::new().route("/a/{id}", post(names)),
    );
    let nested = |inner: Router| Router::new().nest("/a", inner);
    let inner = Router::new().route("/{id}", post(names));
    for app in [
        routes.clone().layer(layer.clone()),
        routes.clone().route_layer(layer.clone()),
        nested(inner.clone()).layer(layer.clone()),
        nested(inner.clone().layer(layer.clone())),
        Router::new().nest_service("/a", inner.clone().layer(layer.clone())),
    ] {
        assert_eq!(app.ask("POST /a/7").await.text(), "res:7");
        assert_eq!(
            [
                app.ask("POST /missing").await.status,
                app.ask("GET /a/7").await.status
            ],
            [404, 405]
        );
    }
    Router::new()
        .nest_service("/a", inner)
        .layer(layer.clone())
        .ask("POST /a/7")
        .await
        .assert_problem(500, "route_layer");
    layer
        .layer(routes.clone())
        .ask("POST /a/7")
        .await
        .assert_problem(500, "before routing");
    routes
        .layer(LockLayer::new(&locks, "res:{idd}"))
        .ask("POST /a/7")
        .await
        .assert_problem(500, "{idd}");
}

#[tokio::test]
async fn a_fallback_never_runs_unlocked() {
    let (locks, gate) = (Locks::in_memory(), Gate::opened());
    let app = Router::new()
        .fallback_service(gate.handler())
        .layer(LockLayer::new(&locks, "res:{header.x-id}"));
    assert_eq!(
        (app.ask("POST /missing").await.status, gate.runs()),
        (404, (0, 0))
    );
}

#[tokio::test]
async fn any_tower_service_can_be_wrapped() {
    let locks = Locks::in_memory();
    let inner = tower::service_fn(|_: Request| async { Ok(().into_response()) });
    let service = LockLayer::new(&locks, "all").no_wait().layer(inner);
    assert_eq!(service.ask("GET /").await.status, 200);
    let _held = locks.lock("all").await.unwrap();
    service.ask("GET /").await.assert_problem(409, "held");
}

#[test]
#[should_panic(expected = "never closed")]
fn a_malformed_template_panics_at_start_up() {
    _ = LockLayer::new(&Locks::in_memory(), "res:{id");
}

#[tokio::test]
async fn methods_choose_whether_and_how_to_lock() {
    let (locks, gate) = (Locks::in_memory(), Gate::opened());
    let layer = LockLayer::new(&locks, "res").no_wait();
    let app = Router::new()
        .route(
            "/some",
            gate.handler()
                .layer(layer.clone().methods([Method::GET, Method::PUT])),
        )
        .route("/rw", gate.handler().layer(layer.read_write()));
    let _reader = locks.lock("res").kind(Kind::Read).await.unwrap();
    for (method, some, read_write) in [
        ("GET", 409, 200),
        ("HEAD", 409, 200),
        ("OPTIONS", 200, 200),
        ("PUT", 409, 409),
        ("POST", 200, 409),
    ] {
        assert_eq!(
            app.ask(&format!("{method} /some")).await.status,
            some,
            "{method}"
        );
        assert_eq!(
            app.ask(&format!("{method} /rw")).await.status,
            read_write,
            "{method}"
        );
    }
}

#[tokio::test]
async fn locked_wraps_each_extractor_and_needs_a_layer() {
    let locks = Locks::in_memory();
    let routes = Router::new()
        .route(
            "/path/{id}",
            post(async |_: Locked<Path<Id>>, guard: Guard| names(guard).await),
        )
        .route(
            "/query",
            post(async |id: Locked<Query<Id>>| names(id.guard().clone()).await),
        )
        .route(
            "/json",
            post(async |id: Locked<Json<Id>>| names(id.guard().clone()).await),
        )
        .route(
            "/form",
            post(async |id: Locked<Form<Id>>| names(id.guard().clone()).await),
        )
        .route("/guard", get(names));
    let app = routes.clone().layer(LockLayer::scope(&locks));
    let json = |body| request("POST /json", &[("content-type", "application/json")], body);
    let form = request(
        "POST /form",
        &[("content-type", "application/x-www-form-urlencoded")],
        "id=07",
    );
    for request in [
        request("POST /path/+7", &[], ()),
        request("POST /query?id=7", &[], ()),
        json(r#"{"id":7}"#),
        form,
    ] {
        assert_eq!(app.send(request).await.text(), "res:7");
    }
    assert_eq!(app.send(json("{}")).await.status, 422);
    app.ask("GET /guard")
        .await
        .assert_problem(500, "LockLayer::new");
    routes
        .ask("POST /path/7")
        .await
        .assert_problem(500, "LockLayer::scope");
}

#[tokio::test]
async fn one_hook_replaces_the_rejections_below_it() {
    let locks = Locks::in_memory();
    let app = under("/layer", LockLayer::new(&locks, "res:7"))
        .merge(under(
            "/own",
            LockLayer::new(&locks, "res:7").on_rejection(|_| "own"),
        ))
        .route("/extractor/{id}", post(async |_: Locked<Path<Id>>| ()))
        .layer(
            LockLayer::scope(&locks)
                .no_wait()
                .on_rejection(|rejection| (rejection.status(), rejection.code())),
        );
    let _held = locks.lock("res:7").await.unwrap();
    for (path, text) in [
        ("/layer", "busy"),
        ("/extractor/7", "busy"),
        ("/own", "own"),
    ] {
        assert_eq!(app.ask(&format!("POST {path}")).await.text(), text);
    }
}
