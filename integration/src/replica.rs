//! A running `replica` process, and a client for it.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use axum::body::Body;
use axum::http::{HeaderMap, Request};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http_body_util::BodyExt;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tempfile::NamedTempFile;

use crate::history::Hold;
use crate::jobs::Event;
use crate::process::{Process, free_port};
use crate::{eventually, unix_micros};

/// The `WEBHOOK_SECRET` of every replica.
pub const SECRET: &str = "whsec_dGVzdCBzZWNyZXQ=";

/// The process, with a client for it.
pub struct Replica {
    /// The running process.
    pub process: Process,
    /// Sends it requests.
    pub client: Client,
    command: Command,
    /// Has what it printed, in all of its lives.
    output: NamedTempFile,
}

impl Replica {
    /// Starts `program` on `url` with more variables, and waits until it listens.
    pub async fn start(program: impl AsRef<Path>, url: &str, variables: &[(&str, u64)]) -> Self {
        let mut replica = Self::spawn(program, url, variables);
        replica.wait_until_up().await;
        replica
    }

    /// As [`Self::start`], but returns `None` if it exits because it cannot connect.
    pub async fn try_start(
        program: impl AsRef<Path>,
        url: &str,
        variables: &[(&str, u64)],
    ) -> Option<Self> {
        let mut replica = Self::spawn(program, url, variables);
        eventually("the replica listens or exits", async || {
            replica.is_listening() || replica.process.exit_status().is_some()
        })
        .await;
        replica.is_listening().then_some(replica)
    }

    fn spawn(program: impl AsRef<Path>, url: &str, variables: &[(&str, u64)]) -> Self {
        let (port, mut command) = (free_port(), Command::new(program.as_ref()));
        command
            .env("PORT", port.to_string())
            .env("REDIS_URL", url)
            .env("WEBHOOK_SECRET", SECRET);
        command.envs(
            variables
                .iter()
                .map(|(name, value)| (name, value.to_string())),
        );
        let output = NamedTempFile::new().expect("a temporary file");
        let writer = output.reopen().expect("the file opens");
        command
            .stdin(Stdio::null())
            .stdout(writer)
            .stderr(Stdio::null());
        Self {
            process: Process::spawn(&mut command),
            client: Client::new(port),
            command,
            output,
        }
    }

    fn is_listening(&self) -> bool {
        TcpStream::connect(("127.0.0.1", self.client.port)).is_ok()
    }

    /// Kills it, and starts it again on its port.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.wait_until_up().await;
    }

    /// A number from its `/admin/status`.
    pub async fn status(&self, field: &str) -> u64 {
        let reply = self
            .client
            .send("GET /admin/status", &[], Bytes::new())
            .await;
        let status: serde_json::Value =
            serde_json::from_slice(&reply.body).expect("the replica answers");
        status[field].as_u64().expect("a number")
    }

    /// It exits if Redis is away when it starts, so it is started until it stays.
    async fn wait_until_up(&mut self) {
        eventually("the replica listens", async || {
            if self.process.exit_status().is_some() {
                self.process = Process::spawn(&mut self.command);
            }
            self.is_listening()
        })
        .await;
    }
}

/// What these replicas have printed with `PRINT_JOBS=1`, in the order of time.
pub fn job_events(replicas: &[Replica]) -> Vec<Event> {
    // The files are read one after another, so what is printed meanwhile would have gaps.
    let (mut events, start): (Vec<Event>, _) = (Vec::new(), unix_micros());
    for replica in replicas {
        let printed = std::fs::read_to_string(&replica.output).expect("the file is there");
        // The last line may be half written.
        events.extend(
            printed
                .lines()
                .filter_map(|line| serde_json::from_str::<Event>(line).ok()),
        );
    }
    events.retain(|event| event.time < start);
    events.sort_by_key(|event| event.time);
    events
}

/// The `replica` of the release that wrote format version 1, which is built if it has not been.
pub fn released_program() -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/released");
    let output = Command::new(script)
        .stderr(Stdio::inherit())
        .output()
        .expect("the script runs");
    assert!(output.status.success(), "{script} failed");
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// An HTTP/1 client for one port.
#[derive(Clone)]
pub struct Client {
    /// The server's port.
    pub port: u16,
    pool: hyper_util::client::legacy::Client<HttpConnector, Body>,
}

/// A whole response. The status is 0 if the connection or the body failed.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    /// The status.
    pub status: u16,
    /// The headers.
    pub headers: HeaderMap,
    /// The body.
    pub body: Bytes,
}

impl Client {
    /// Connects when it is first used.
    pub fn new(port: u16) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self {
            port,
            pool: hyper_util::client::legacy::Client::builder(TokioExecutor::new())
                .build(connector),
        }
    }

    /// Sends `line`, such as `POST /layer/1`. The request starts when the future is first polled.
    pub fn send(
        &self,
        line: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> impl Future<Output = Reply> + use<> + Send {
        let (method, path) = line.split_once(' ').expect("a method and a path");
        let request = Request::builder()
            .method(method)
            .uri(format!("http://127.0.0.1:{}{path}", self.port));
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        });
        let response = self
            .pool
            .request(request.body(body.into()).expect("a valid request"));
        async {
            let Ok((parts, body)) = response.await.map(|response| response.into_parts()) else {
                return Reply::default();
            };
            let Ok(body) = body.collect().await else {
                return Reply::default();
            };
            Reply {
                status: parts.status.as_u16(),
                headers: parts.headers,
                body: body.to_bytes(),
            }
        }
    }

    /// A `POST` with no body.
    pub fn post(&self, path: &str) -> impl Future<Output = Reply> + use<> + Send {
        self.send(&format!("POST {path}"), &[], Bytes::new())
    }

    /// A signed Standard Webhooks delivery.
    pub fn deliver(&self, id: &str, query: &str) -> impl Future<Output = Reply> + use<> + Send {
        let time = (unix_micros() / 1_000_000).to_string();
        let signature = format!(
            "v1,{}",
            STANDARD.encode(sign(b"test secret", &format!("{id}.{time}.{{}}")))
        );
        let headers = [
            ("webhook-id", id),
            ("webhook-timestamp", &time),
            ("webhook-signature", &signature),
        ];
        self.send(
            &format!("POST /hooks/standard?{query}"),
            &headers,
            Bytes::from("{}"),
        )
    }
}

/// HMAC-SHA256.
pub fn sign(key: &[u8], text: &str) -> Vec<u8> {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(key).expect("any key will do");
    mac.chain_update(text).finalize().into_bytes().to_vec()
}

impl Reply {
    /// What the handler reported on the body's last line.
    #[track_caller]
    pub fn hold(&self) -> Hold {
        let line = self
            .body
            .trim_ascii_end()
            .rsplit(|byte| *byte == b'\n')
            .next()
            .unwrap_or_default();
        match serde_json::from_slice(line) {
            Ok(hold) => hold,
            Err(_) => panic!("no handler answered: {self:?}"),
        }
    }

    /// Whether this is a recorded response.
    pub fn is_replay(&self) -> bool {
        self.headers.contains_key("idempotent-replayed")
    }
}
