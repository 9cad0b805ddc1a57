//! Names from a tenant, the query and the body, and `Locked` around other extractors.

use axum::extract::Path;
use axum::http::request::Parts;
use axum::routing::post;
use axum::{Extension, Json, Router};
use axum_lock::{Guard, LockLayer, LockName, Lockable, Locked, Locks, PathParams};

use crate::support::{App, names, request};

const JSON: &[(&str, &str)] = &[("content-type", "application/json")];

#[derive(Clone)]
struct Tenant(&'static str);

fn under(template: &str) -> Router {
    let mut layer = LockLayer::new(&Locks::in_memory(), template);
    if template.contains("tenant") {
        layer = layer.value("tenant", |parts| Some(parts.extensions.get::<Tenant>()?.0));
    }
    let echo = async |guard: Guard, body: String| names(guard).await + " " + &body;
    Router::new().route("/{id}", post(echo).route_layer(layer))
}

#[tokio::test]
async fn a_template_takes_all_its_sources_together_and_leaves_the_body() {
    let app =
        under("{tenant}:{id}:{query.q}:{json.a.1.b}:{header.h}").layer(Extension(Tenant("a:b")));
    let body = r#"{"a": [0, {"b": "+007"}], "x": 1e400}"#;
    let reply = app
        .send(request("POST /1?x=1&q=a+%7B", &[("h", "H")], body))
        .await;
    assert_eq!(reply.text(), format!("a%3Ab:1:a %7B:7:H {body}"));
}

#[tokio::test]
async fn a_value_that_is_absent_or_ambiguous_is_400() {
    for (template, line, body, detail) in [
        ("{tenant}", "POST /1", "", "`tenant` is missing"),
        ("{query.q}", "POST /1?r=1", "", "`q` is missing"),
        ("{query.q}", "POST /1?q=1&q=2", "", "different values"),
        ("{json.a}", "POST /1", "", "not JSON"),
        ("{json.a}", "POST /1", "[1]", "`a` is missing"),
        (
            "{json.a}",
            "POST /1",
            r#"{"a": 1, "\u0061": 2}"#,
            "different values",
        ),
        (
            "{json.a}",
            "POST /1",
            r#"{"a": 7.0}"#,
            "neither a string nor an integer",
        ),
        (
            "{json.a}",
            "POST /1",
            r#"{"a": null}"#,
            "neither a string nor an integer",
        ),
    ] {
        under(template)
            .send(request(line, &[], body))
            .await
            .assert_problem(400, detail);
    }
    let huge = format!(r#"{{"a": 1, "b": "{}"}}"#, "x".repeat(2 << 20));
    under("{json.a}")
        .send(request("POST /1", &[], huge))
        .await
        .assert_problem(413, "limit");
}

#[derive(serde::Deserialize, validator::Validate)]
struct Order {
    #[validate(range(min = 1))]
    item: u64,
}

impl Lockable for Order {
    fn lock_names_in(&self, request: &Parts) -> impl IntoIterator<Item: Into<LockName>> {
        let tenant = request.extensions.get::<Tenant>();
        tenant
            .zip(request.path_param("shop"))
            .map(|(tenant, shop)| (tenant.0, shop, self.item))
    }
}

fn shop(handler: axum::routing::MethodRouter) -> Router {
    Router::new()
        .route("/{shop}", handler)
        .layer(LockLayer::scope(&Locks::in_memory()))
}

fn order(item: u64) -> axum::extract::Request {
    request("POST /a%20b", JSON, format!(r#"{{"item": {item}}}"#))
}

#[tokio::test]
async fn lockable_reads_the_path_and_the_extensions() {
    let app = shop(post(
        async |_: Path<String>, Locked(Json(order), guard): Locked<Json<Order>>| {
            format!("{} {}", order.item, names(guard).await)
        },
    ));
    app.send(order(3))
        .await
        .assert_problem(400, "no lock is named");
    assert_eq!(
        app.layer(Extension(Tenant("t")))
            .send(order(3))
            .await
            .text(),
        "3 t:a b:3"
    );
}

#[cfg(all(feature = "axum-extra", feature = "validator"))]
#[tokio::test]
async fn locked_works_around_other_crates_wrappers() {
    type Wrapped = axum_extra::extract::WithRejection<axum_valid::Valid<Json<Order>>, Teapot>;

    struct Teapot;

    impl<E> From<axum_valid::ValidRejection<E>> for Teapot {
        fn from(_: axum_valid::ValidRejection<E>) -> Self {
            Self
        }
    }

    impl axum::response::IntoResponse for Teapot {
        fn into_response(self) -> axum::response::Response {
            axum::http::StatusCode::IM_A_TEAPOT.into_response()
        }
    }

    let app = shop(post(async |Locked(_, guard): Locked<Wrapped>| {
        names(guard).await
    }));
    let app = app.layer(Extension(Tenant("t")));
    assert_eq!(app.send(order(3)).await.text(), "t:a b:3");
    assert_eq!(app.send(order(0)).await.status, 418);
}

#[test]
#[should_panic(expected = "none of its templates uses")]
fn a_value_that_no_template_uses_is_found_at_start_up() {
    _ = under("{header.tenant}");
}

#[tokio::test]
async fn a_lockable_that_implements_no_method_is_a_mistake_of_the_applications() {
    #[derive(serde::Deserialize)]
    struct Empty {}
    impl Lockable for Empty {}

    let app = shop(post(async |_: Locked<Json<Empty>>| ()));
    app.send(order(1))
        .await
        .assert_problem(500, "implement lock_names");
}
