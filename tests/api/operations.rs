//! What an operator sees.

use axum::Router;
use axum_lock::{Admin, Kind, Locks};
use serde_json::{Value, json};

use crate::support::App;

#[tokio::test(start_paused = true)]
async fn the_admin_routes_list_and_release_only_if_asked() {
    let locks = Locks::in_memory();
    let (reading, forcing): (Router, Router) = (
        Admin::new(&locks).router(),
        Admin::new(&locks).allow_force_release().router(),
    );
    let get = async |path: &str| {
        serde_json::from_slice::<Value>(&reading.ask(&format!("GET {path}")).await.body).unwrap()
    };
    let (acquire, line) = (locks.lock("a:\"<b>"), line!());
    let guard = acquire.kind(Kind::Write).await.unwrap();
    let holder = format!("{}:1", locks.status().client);
    let party = json!({
        "host": get("/overview").await["fleet"]["processes"][0]["host"].as_str().unwrap(), "pid": std::process::id(),
        "label": format!("{}:{line}", file!()), "request_id": null, "held_ms": 0, "waited_ms": null,
    });
    let lock = json!({
        "name": "a:\"<b>", "kind": "write", "holders": [holder], "ttl_ms": 30_000,
        "held_by": [party], "holding": 1, "waiters": [], "waiting": 0, "limit": null,
    });
    let page = json!({"locks": [lock], "next": null});
    assert_eq!(
        [get("/locks").await, get("/locks?name=a:%22%3Cb%3E").await],
        [page.clone(), page]
    );
    assert_eq!(
        [
            &get("/status").await["ready"],
            &get("/status").await["held"]
        ],
        [&json!(true), &json!(1)]
    );

    let account = locks.lock(("account", 7)).await.unwrap();
    assert_eq!(
        get("/locks?name=%20%22account:007%22").await["locks"][0]["name"],
        "account:7"
    );
    forcing
        .ask("DELETE /locks?name=account:007")
        .await
        .assert_problem(400, "?name=account%3A7");
    assert!(!account.is_lost());
    let _escaped = locks.lock(("slot", "a+b:01")).await.unwrap();
    assert_eq!(
        get("/locks?name=slot:a+b%3A01").await["locks"][0]["name"],
        "slot:a+b%3A01"
    );
    reading
        .ask("GET /locks?Name=a")
        .await
        .assert_problem(400, "`name`");

    let permit = locks.lock("export").permits(2).await.unwrap();
    let last = get("/locks").await["locks"]
        .as_array_mut()
        .unwrap()
        .pop()
        .unwrap();
    assert_eq!(
        [&last["name"], &last["kind"], &last["limit"]],
        [&json!("export"), &json!("permits"), &json!(2)]
    );
    forcing
        .ask("DELETE /locks?name=export")
        .await
        .assert_problem(400, "names permits");
    let other_holder = forcing
        .ask("DELETE /locks?name=account:7&holder=someone:1")
        .await;
    assert_eq!(other_holder.text(), r#"{"released":false}"#);
    drop(permit);

    assert_eq!(
        reading.ask("DELETE /locks?name=a:%22%3Cb%3E").await.status,
        405
    );
    forcing
        .ask("DELETE /locks")
        .await
        .assert_problem(400, "`name`");
    assert_eq!(
        forcing.ask("DELETE /locks?name=a:%22%3Cb%3E").await.text(),
        r#"{"released":true}"#
    );
    assert!(guard.is_lost());
    locks.shutdown().await;
    assert_eq!(reading.ask("GET /status").await.status, 503);
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn metrics_are_labelled_by_template_and_never_by_id() {
    use crate::support::{Gate, request, secs, until_status};

    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let has = |line: &str| {
        assert!(
            recorder.handle().render().contains(line),
            "{line}\n{}",
            recorder.handle().render()
        )
    };
    let (locks, gate) = (Locks::in_memory(), Gate::new());
    let app = Router::new()
        .route(
            "/{id}",
            gate.handler()
                .layer(axum_lock::LockLayer::new(&locks, "res:{id}").fixed_lease(secs(20))),
        )
        .route(
            "/pay",
            Gate::opened()
                .handler()
                .layer(axum_lock::IdempotencyLayer::api(&locks, |_| Some(1))),
        );
    let requests = [(); 2].map(|()| tokio::spawn(app.ask("POST /secret-id")));
    until_status(&locks, 1, 1).await;
    has("axum_lock_held{lock=\"res:{id}\"} 1\n");
    has("axum_lock_waiting{lock=\"res:{id}\"} 1\n");
    futures_util::future::join_all(requests).await;
    for _ in 0..2 {
        app.send(request(
            "POST /pay",
            &[("idempotency-key", "secret-id")],
            (),
        ))
        .await;
    }
    for outcome in ["granted", "busy", "lost"] {
        has(&format!(
            "axum_lock_outcomes_total{{lock=\"res:{{id}}\",outcome=\"{outcome}\"}} 1\n"
        ));
    }
    has("outcome=\"replayed\"} 1\n");
    has("axum_lock_wait_seconds_count{lock=\"res:{id}\"} 2\n");
    has("axum_lock_hold_seconds_count{lock=\"res:{id}\"} 1\n");
    has("axum_lock_held{lock=\"res:{id}\"} 0\n");
    assert!(!recorder.handle().render().contains("secret-id"));
}
