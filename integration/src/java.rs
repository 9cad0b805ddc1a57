//! The Redisson peer in `java/axumlock/Peer.java`, which takes one command a line.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::Once;

use tokio::sync::mpsc;

use crate::process::Process;
use crate::{ms, within};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/java");
const CLASS_PATH: &str = "target/classes:target/dependency/*";

/// A running JVM with Redisson.
pub struct Java {
    /// The running process.
    pub process: Process,
    input: ChildStdin,
    lines: mpsc::UnboundedReceiver<String>,
}

fn build() {
    let run = |program: &str, arguments: &str| {
        let mut process = Process::spawn(
            Command::new(program)
                .args(arguments.split(' '))
                .current_dir(FOLDER),
        );
        assert!(
            process.0.wait().is_ok_and(|status| status.success()),
            "{program} {arguments} failed"
        );
    };
    if !std::path::Path::new(FOLDER)
        .join("target/dependency/redisson-4.9.0.jar")
        .exists()
    {
        // Another version's jars would be on the class path too.
        _ = std::fs::remove_dir_all(format!("{FOLDER}/target"));
        run(
            "mvn",
            "-B -q validate dependency:copy-dependencies -DincludeScope=runtime",
        );
    }
    run(
        "javac",
        &format!(
            "--release 25 -Xlint:all,-classfile,-path -Werror -cp {CLASS_PATH} -d target/classes axumlock/Peer.java axumlock/Load.java"
        ),
    );
}

impl Java {
    /// Starts a peer on one of this crate's addresses. `sharded` is Redisson's sharded pub/sub mode.
    pub async fn start(url: String, sharded: &str) -> Self {
        static BUILD: Once = Once::new();
        BUILD.call_once(build);
        let mut command = Command::new("java");
        command
            .args([
                "-XX:+UseParallelGC",
                "-cp",
                CLASS_PATH,
                "axumlock.Peer",
                &url,
                sharded,
            ])
            .current_dir(FOLDER);
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let (input, output) = process
            .0
            .stdin
            .take()
            .zip(process.0.stdout.take())
            .expect("both are piped");
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            BufReader::new(output)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let mut java = Self {
            process,
            input,
            lines,
        };
        assert_eq!(java.answer().await, "ready");
        java
    }

    /// Sends a command without waiting for its answer.
    pub fn send(&mut self, command: &str) {
        writeln!(self.input, "{command}").expect("Java is running");
    }

    /// The answer to the oldest unanswered command.
    pub async fn answer(&mut self) -> String {
        within(ms(90_000), "Java's answer", self.lines.recv())
            .await
            .expect("Java is running")
    }

    /// Sends a command, and waits for its answer.
    pub async fn ask(&mut self, command: &str) -> String {
        self.send(command);
        self.answer().await
    }
}
