//! One `redis-server`. The variable `REDIS_SERVER` chooses the program.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::process::{Process, free_port};
use crate::redis::{self, FromRedisValue, InfoDict, RedisResult};
use crate::{eventually, ms};

const BASE_CONFIG: &str =
    "bind 127.0.0.1\nsave \"\"\nrepl-diskless-sync-delay 0\nrepl-diskless-sync no\n";

/// A server with its own folder. The tests talk to it over a Unix socket, whatever its port needs.
pub struct Server {
    /// Its TCP port.
    pub port: u16,
    /// The running process.
    pub process: Process,
    folder: TempDir,
    sentinel: bool,
    password: Option<String>,
}

impl Server {
    /// Starts a server with these lines added to its configuration. `$PORT` stands for its port.
    pub async fn start(config: &str) -> Self {
        let (port, folder) =
            (free_port(), TempDir::with_prefix("redis-").expect("a temporary folder"));
        let sentinel = config.contains("sentinel monitor");
        let base = if sentinel { "bind 127.0.0.1\n" } else { BASE_CONFIG };
        let path = folder.path().display();
        let text = format!(
            "{base}port {port}\ndir {path}\nunixsocket {path}/socket\nlogfile log\n{config}\n"
        );
        std::fs::write(folder.path().join("conf"), text.replace("$PORT", &port.to_string()))
            .expect("a writable folder");
        let password =
            config.lines().find_map(|line| line.strip_prefix("requirepass ")).map(str::to_owned);
        let mut server =
            Self { port, process: launch(&folder, sentinel), folder, sentinel, password };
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
            assert!(self.process.exit_status().is_none(), "Redis exited:\n{}", log());
            self.try_run::<String>(&["PING"]).is_ok()
        })
        .await;
    }

    /// Its address for `Locks::connect`.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// The path of its Unix socket.
    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    /// A blocking connection, whose replies time out after `limit`.
    pub fn connection(&self, limit: Duration) -> RedisResult<redis::Connection> {
        let login =
            self.password.as_ref().map(|password| format!("?pass={password}")).unwrap_or_default();
        let connection = redis::Client::open(format!("unix://{}{login}", self.socket().display()))?
            .get_connection_with_timeout(limit)?;
        connection.set_read_timeout(Some(limit))?;
        Ok(connection)
    }

    /// Runs a command.
    pub fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(words).query(&mut self.connection(ms(5000))?)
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

    /// Whether it has `count` replicas that are in step.
    pub fn has_replicas(&self, count: usize) -> bool {
        (0..count).all(|index| {
            self.info::<String>(&format!("slave{index}"))
                .is_some_and(|line| line.contains("state=online"))
        })
    }

    /// Its keys, apart from fencing counters and idempotency records.
    pub fn lock_keys(&self) -> Vec<String> {
        let mut connection = self.connection(ms(5000)).expect("the server is up");
        let mut keys: Vec<String> =
            redis::cmd("KEYS").arg("*").query(&mut connection).expect("KEYS works");
        keys.retain(|key| !(key.contains("%%") && key.ends_with("fence")));
        let (once, mut others): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|key| key.contains("%%once:"));
        let mut questions = redis::pipe();
        questions.cmd("PING").ignore();
        for key in &once {
            questions.cmd("HEXISTS").arg(key).arg("record");
        }
        let recorded: Vec<bool> = questions.query(&mut connection).expect("HEXISTS works");
        others.extend(
            once.into_iter().zip(recorded).filter_map(|(key, recorded)| (!recorded).then_some(key)),
        );
        others
    }

    /// How many connections listen for the release of the plain lock at `key`.
    pub fn listeners(&self, key: &str) -> usize {
        self.run::<(String, usize)>(&format!("PUBSUB NUMSUB redisson_lock__channel:{{{key}}}")).1
    }
}

fn launch(folder: &TempDir, sentinel: bool) -> Process {
    let mut command =
        Command::new(std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
    command.arg(folder.path().join("conf")).args(sentinel.then_some("--sentinel"));
    Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()))
}
