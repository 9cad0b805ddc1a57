//! The admin page in headless Chromium, against three processes.

use integration::browser::Browser;
use integration::replica::Replica;
use integration::server::Server;
use serde_json::json;

use crate::support::*;

/// `replica` allows a forced release here, and not under `/admin`.
const FORCING: &str = "/ops/forcing";

fn pid(replica: &Replica) -> String {
    format!("pid {}", replica.process.0.id())
}

async fn a_holder_and_its_waiters_appear_and_a_forced_release_ends_them(
    browser: &Browser,
    replicas: &[Replica],
) {
    let request_id = [("x-request-id", "req-1138")];
    let holder = tokio::spawn(replicas[1].client.send(
        "POST /layer/7?ms=600000",
        &request_id,
        Default::default(),
    ));
    browser
        .until_shown(
            "#locks",
            &["res:7", "POST /layer/{id}", &pid(&replicas[1]), "req-1138"],
        )
        .await;
    let waiters = [0, 2].map(|index| tokio::spawn(replicas[index].client.post("/fair/7")));
    browser.until_shown("#hot", &["res:7"]).await;

    browser.activate("res:7").await;
    browser
        .until_shown(
            "#lock-plain",
            &[
                "1 holder",
                "2 waiters",
                "POST /fair/{id}",
                &pid(&replicas[2]),
            ],
        )
        .await;
    assert!(!browser.text("#content").await.contains("Release"));
    let refused =
        replicas[0]
            .client
            .send("DELETE /admin/locks?name=res:7", &[], Default::default());
    assert_eq!(refused.await.status, 405);

    browser
        .open(replicas[0].client.port, &format!("{FORCING}#name=res%3A7"))
        .await;
    browser.until_shown("#lock-plain", &["Release"]).await;
    for choice in ["Cancel", "Release"] {
        assert!(!holder.is_finished());
        browser.activate("Release by force…").await;
        browser
            .until_shown("dialog[open]", &["res:7", "req-1138"])
            .await;
        browser.activate(choice).await;
    }
    browser.until_shown("#notice", &["was released"]).await;
    assert_eq!(holder.await.unwrap().status, 503);
    for waiter in waiters {
        assert_eq!(waiter.await.unwrap().status, 200);
    }
    browser.activate("← All locks").await;
    browser.until_shown("#locks", &["Nothing is held"]).await;
}

async fn a_deadlock_is_named(browser: &Browser, replicas: &[Replica]) {
    tokio::spawn(replicas[1].client.post("/stacked/a/b?ms=1000"));
    tokio::spawn(replicas[2].client.post("/stacked/b/a?ms=1000"));
    let members = [
        pid(&replicas[1]) + " holds res:a",
        pid(&replicas[2]) + " holds res:b",
    ];
    browser
        .until_shown(
            "#deadlocks",
            &[
                "1 deadlock",
                &members[0],
                &members[1],
                "for res:a",
                "for res:b",
            ],
        )
        .await;
}

async fn names_stay_text_and_can_be_searched(
    browser: &Browser,
    server: &Server,
    replicas: &[Replica],
) {
    let markup = "<img src=x onerror=alert(1)>\"'&amp;";
    let headers = [("x-resource", markup), ("x-request-id", markup)];
    tokio::spawn(
        replicas[2]
            .client
            .send("POST /header?ms=600000", &headers, Default::default()),
    );
    server.exec("HSET lock:java 6f1c0b0e-5d53-4c1b-9a55-0d1f3a9e7c42:1 1");
    server.exec("PEXPIRE lock:java 600000");
    let (name, request) = (format!("res:{markup}"), format!("request {markup}"));
    browser
        .until_shown("#locks", &[&name, &request, "java", "no answer"])
        .await;
    assert_eq!(browser.eval("document.images.length").await, 0);

    browser.press("/nothing like it").await;
    browser
        .until_shown("#locks", &["No name in use matches"])
        .await;
    browser.press(&"\u{e003}".repeat(15)).await;
    browser.press("IMG").await;
    browser.until_shown("#locks", &[&name]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_page_shows_who_blocks_whom() {
    let mut server = Server::start("").await;
    let variables = [
        ("WAIT_MS", 120_000),
        ("LEASE_MS", 300_000),
        ("LEADER", 1),
        ("TICK_MS", 1000),
    ];
    let (replicas, browser) = (
        replicas(3, &server.url(), &variables).await,
        Browser::start().await,
    );
    browser.open(replicas[0].client.port, "/admin/").await;
    browser
        .until_shown(
            "#processes",
            &[&pid(&replicas[0]), &pid(&replicas[1]), &pid(&replicas[2])],
        )
        .await;
    browser.until_shown("#jobs", &["led by", "last tick"]).await;

    a_holder_and_its_waiters_appear_and_a_forced_release_ends_them(&browser, &replicas).await;
    a_deadlock_is_named(&browser, &replicas).await;
    names_stay_text_and_can_be_searched(&browser, &server, &replicas).await;

    let mut colours = Vec::new();
    for scheme in ["light", "dark"] {
        browser.emulate(360, scheme).await;
        assert!(
            browser
                .eval("document.documentElement.scrollWidth")
                .await
                .as_u64()
                <= Some(360)
        );
        colours.push(
            browser
                .eval("getComputedStyle(document.body).backgroundColor")
                .await,
        );
    }
    assert_ne!(colours[0], colours[1]);
    // A request to anywhere else would be refused by the page's policy, and logged.
    assert_eq!(browser.errors().await, json!([]));

    server.process.kill();
    browser
        .until_shown(
            "#problems",
            &["The lock store is unavailable", &server.port.to_string()],
        )
        .await;
    drop(replicas);
    browser
        .until_shown("#problems", &["could not be refreshed"])
        .await;
    browser.close().await;
}
