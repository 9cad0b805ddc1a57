//! One `redis-server`. The variable `REDIS_SERVER` chooses the program.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use tempfile::TempDir;

use crate::process::{Process, free_port};
use crate::proxy::Proxy;
use crate::redis::{self, FromRedisValue, InfoDict, RedisResult};
use crate::{eventually, ms};

const BASE_CONFIG: &str =
    "bind 127.0.0.1\nlogfile log\nsave \"\"\nrepl-diskless-sync-delay 0\nrepl-diskless-sync no\n";

const KVROCKS_CONFIG: &str = "bind 127.0.0.1\nlua-strict-key-accessing yes\nworkers 2\n";

/// A server with its own folder. The tests talk to it over a Unix socket, whatever its port needs.
pub struct Server {
    /// Its TCP port.
    pub port: u16,
    /// The running process.
    pub process: Process,
    /// The proxies through which other servers reach its port, and then its cluster bus.
    pub fronts: Vec<Proxy>,
    /// The address that its connections to other servers come from.
    pub source: IpAddr,
    folder: TempDir,
    sentinel: bool,
    password: Option<String>,
}

impl Server {
    /// Starts a server with these lines added to its configuration. `$PORT` stands for its port.
    pub async fn start(config: &str) -> Self {
        Self::start_on(free_port(), config).await
    }

    /// Starts a server that announces the ports of its [`fronts`](Self::fronts) as its own. It
    /// connects from a loopback address of its own, by which the other servers' proxies know it.
    pub async fn start_behind_proxies(config: &str) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(0);
        let source = Ipv4Addr::new(127, 0, 1, 1 + NEXT.fetch_add(1, Ordering::Relaxed) % 250);
        let port = free_port();
        let mut fronts = vec![Proxy::start(port)];
        let front = fronts[0].port;
        let mut lines = if config.contains("sentinel monitor") {
            format!("sentinel announce-ip 127.0.0.1\nsentinel announce-port {front}\n")
        } else {
            format!("replica-announce-ip 127.0.0.1\nreplica-announce-port {front}\n")
        };
        if config.contains("cluster-enabled") {
            fronts.push(Proxy::start(port + 10_000));
            lines += &format!(
                "cluster-announce-ip 127.0.0.1\ncluster-announce-port {front}\ncluster-announce-bus-port {}\n",
                fronts[1].port
            );
        }
        // Redis 6 connects from the first address that it binds, and later ones have a setting.
        lines += &format!("bind {source} 127.0.0.1\n");
        if !VERSION.contains("v=6.") {
            lines += &format!("bind-source-addr {source}\n");
        }
        let server = Self::start_on(port, &format!("{config}\n{lines}")).await;
        Self {
            fronts,
            source: source.into(),
            ..server
        }
    }

    async fn start_on(port: u16, config: &str) -> Self {
        let folder = TempDir::with_prefix("redis-").expect("a temporary folder");
        let sentinel = config.contains("sentinel monitor");
        let base = if is_kvrocks() {
            KVROCKS_CONFIG
        } else if sentinel {
            "bind 127.0.0.1\nlogfile log\n"
        } else {
            BASE_CONFIG
        };
        let path = folder.path().display();
        let text = format!("{base}port {port}\ndir {path}\nunixsocket {path}/socket\n{config}\n");
        std::fs::write(
            folder.path().join("conf"),
            text.replace("$PORT", &port.to_string()),
        )
        .expect("a writable folder");
        let password = config
            .lines()
            .find_map(|line| line.strip_prefix("requirepass "))
            .map(str::to_owned);
        let mut server = Self {
            port,
            process: launch(&folder, sentinel),
            fronts: Vec::new(),
            source: Ipv4Addr::LOCALHOST.into(),
            folder,
            sentinel,
            password,
        };
        server.wait_until_up().await;
        server
    }

    /// Kills it, and starts it again with no data.
    pub async fn restart_empty(&mut self) {
        self.process.kill();
        _ = std::fs::remove_file(self.folder.path().join("dump.rdb"));
        self.process = launch(&self.folder, self.sentinel);
        self.wait_until_up().await;
    }

    /// Adds a line to the configuration for the next start.
    pub fn configure(&self, line: &str) {
        let path = self.folder.path().join("conf");
        let text = std::fs::read_to_string(&path).expect("the configuration");
        std::fs::write(path, format!("{text}\n{line}\n")).expect("a writable folder");
    }

    async fn wait_until_up(&mut self) {
        eventually("Redis answers", async || {
            let log =
                || std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            assert!(
                self.process.exit_status().is_none(),
                "Redis exited:\n{}",
                log()
            );
            self.try_run::<String>(&["INFO", "server"]).is_ok()
        })
        .await;
    }

    /// Its address for `Locks::connect`.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// The port that other servers know it by.
    pub fn announced_port(&self) -> u16 {
        self.fronts.first().map_or(self.port, |front| front.port)
    }

    /// Makes it a replica of `master`.
    pub fn follow(&self, master: &Self) {
        self.exec(&format!("REPLICAOF 127.0.0.1 {}", master.announced_port()));
    }

    /// The path of its Unix socket.
    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    /// A blocking connection, whose replies time out after `limit`.
    pub fn connection(&self, limit: Duration) -> RedisResult<redis::Connection> {
        let login = self
            .password
            .as_ref()
            .map(|password| format!("?pass={password}"))
            .unwrap_or_default();
        let connection = redis::Client::open(format!("unix://{}{login}", self.socket().display()))?
            .get_connection_with_timeout(limit)?;
        connection.set_read_timeout(Some(limit))?;
        Ok(connection)
    }

    /// Runs a command.
    pub fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::Cmd::new()
            .arg(words)
            .query(&mut self.connection(ms(5000))?)
    }

    /// Runs a command that must work, with its words apart by spaces.
    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        match self.try_run(&command.split(' ').collect::<Vec<_>>()) {
            Ok(reply) => reply,
            Err(error) => panic!("{command}: {error}"),
        }
    }

    /// As [`Self::run`], for a command whose reply does not matter.
    #[track_caller]
    pub fn exec(&self, command: &str) {
        self.run::<()>(command);
    }

    /// A field of `INFO`, or `None` if the server is down.
    pub fn info<T: FromRedisValue>(&self, field: &str) -> Option<T> {
        self.try_run::<InfoDict>(&["INFO"]).ok()?.get(field)
    }

    /// Whether it is up, and a master.
    pub fn is_master(&self) -> bool {
        self.info::<String>("role").as_deref() == Some("master")
    }

    /// How many replicas it lists as online.
    pub fn online_replicas(&self) -> usize {
        let info = self
            .try_run::<String>(&["INFO", "replication"])
            .unwrap_or_default();
        info.matches("state=online").count()
    }

    /// Its keys, apart from fencing counters, notes of a promotion, jobs' marks and records.
    pub fn lock_keys(&self) -> Vec<String> {
        let mut connection = self.connection(ms(5000)).expect("the server is up");
        let mut keys: Vec<String> = redis::cmd("KEYS")
            .arg("*")
            .query(&mut connection)
            .expect("KEYS works");
        keys.retain(|key| {
            !(key.contains("%%")
                && (key.ends_with("fence") || key.ends_with("promotion") || key.contains("tick:")))
        });
        let (once, mut others): (Vec<_>, Vec<_>) = keys
            .into_iter()
            .partition(|key| key.contains("%%once:") || key.contains("%%result:"));
        let mut questions = redis::pipe();
        questions.cmd("PING").ignore();
        for key in &once {
            questions.cmd("HEXISTS").arg(key).arg("record");
        }
        let recorded: Vec<bool> = questions.query(&mut connection).expect("HEXISTS works");
        others.extend(
            once.into_iter()
                .zip(recorded)
                .filter_map(|(key, recorded)| (!recorded).then_some(key)),
        );
        others
    }

    /// The channels of locks that anyone listens to. Each process also has two of its own.
    pub fn lock_channels(&self) -> Vec<String> {
        let mut channels: Vec<String> = self.run("PUBSUB CHANNELS redisson*");
        channels.retain(|channel| !channel.contains("%%{fleet}"));
        channels
    }

    /// How many connections listen for the release of the plain lock at `key`.
    pub fn listeners(&self, key: &str) -> usize {
        self.run::<(String, usize)>(&format!("PUBSUB NUMSUB redisson_lock__channel:{{{key}}}"))
            .1
    }
}

fn program() -> OsString {
    std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into())
}

static VERSION: LazyLock<String> = LazyLock::new(|| {
    let output = Command::new(program())
        .arg("--version")
        .output()
        .expect("the server runs");
    String::from_utf8_lossy(&output.stdout).into_owned()
});

fn is_kvrocks() -> bool {
    VERSION.contains("kvrocks")
}

fn launch(folder: &TempDir, sentinel: bool) -> Process {
    let mut command = Command::new(program());
    command
        .args(is_kvrocks().then_some("-c"))
        .arg(folder.path().join("conf"))
        .args(sentinel.then_some("--sentinel"));
    Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()))
}
