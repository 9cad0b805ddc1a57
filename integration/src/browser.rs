//! Headless Chromium, driven through ChromeDriver.

use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::{Value, json};

use crate::process::{Process, free_port};
use crate::replica::Client;
use crate::{eventually, ms};

/// WebDriver's codes for two keys.
pub const TAB: &str = "\u{e004}";
/// See [`TAB`].
pub const ENTER: &str = "\u{e007}";

/// One browser window.
pub struct Browser {
    driver: Process,
    client: Client,
    session: String,
}

impl Browser {
    /// Starts the driver and the browser.
    pub async fn start() -> Self {
        let port = free_port();
        let mut command = Command::new("chromedriver");
        let driver = Process::spawn(command.arg(format!("--port={port}")).stdout(Stdio::null()));
        eventually("the driver listens", async || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        })
        .await;
        let mut browser = Self {
            driver,
            client: Client::new(port),
            session: String::new(),
        };
        // It reaches nothing but loopback, and it ends when the pipe to its driver closes.
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--remote-debugging-pipe",
        ];
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let session = browser
            .call("", json!({"capabilities": {"alwaysMatch": wanted}}))
            .await;
        browser.session = format!("/{}", session["sessionId"].as_str().expect("a session"));
        browser
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        let line = format!("POST /session{}{path}", self.session);
        let reply = self.client.send(&line, &[], body.to_string().into()).await;
        assert_eq!(reply.status, 200, "{path} {body}: {reply:?}");
        serde_json::from_slice::<Value>(&reply.body).expect("JSON")["value"].take()
    }

    /// Goes to a path on a port of loopback.
    pub async fn open(&self, port: u16, path: &str) {
        self.call(
            "/url",
            json!({"url": format!("http://127.0.0.1:{port}{path}")}),
        )
        .await;
    }

    /// The value of a JavaScript expression.
    pub async fn eval(&self, expression: &str) -> Value {
        self.call(
            "/execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
        .await
    }

    /// The visible text of the first element that a selector matches, or nothing.
    pub async fn text(&self, selector: &str) -> String {
        let text = self
            .eval(&format!(
                "document.querySelector({})?.innerText",
                json!(selector)
            ))
            .await;
        text.as_str().unwrap_or_default().to_owned()
    }

    /// Waits until that element has all of these texts in it.
    pub async fn until_shown(&self, selector: &str, wanted: &[&str]) {
        let start = Instant::now();
        loop {
            let text = self.text(selector).await;
            if wanted.iter().all(|wanted| text.contains(wanted)) {
                return;
            }
            assert!(
                start.elapsed() < ms(30_000),
                "{selector} lacks {wanted:?}:\n{}",
                self.text("body").await
            );
            tokio::time::sleep(ms(50)).await;
        }
    }

    /// Presses and releases each key in turn.
    pub async fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)});
        self.call("/actions", json!({"actions": [keyboard]})).await;
    }

    /// Presses Tab until the focus is on an element with this text, and then Enter.
    pub async fn activate(&self, text: &str) {
        for _ in 0..50 {
            if self.eval("document.activeElement.innerText").await == text {
                return self.press(ENTER).await;
            }
            self.press(TAB).await;
        }
        panic!(
            "the keyboard does not reach {text:?}:\n{}",
            self.text("body").await
        );
    }

    /// Sets the page's width, and the colour scheme that its user prefers.
    pub async fn emulate(&self, width: u32, scheme: &str) {
        let size = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        for (command, params) in [
            ("setDeviceMetricsOverride", size),
            ("setEmulatedMedia", media),
        ] {
            let command = json!({"cmd": format!("Emulation.{command}"), "params": params});
            self.call("/goog/cdp/execute", command).await;
        }
    }

    /// The errors that the console has had since this was last called.
    pub async fn errors(&self) -> Value {
        self.call("/se/log", json!({"type": "browser"})).await
    }

    /// Closes the browser.
    pub async fn close(mut self) {
        let line = format!("DELETE /session{}", self.session);
        self.client.send(&line, &[], Default::default()).await;
        self.driver.kill();
    }
}
