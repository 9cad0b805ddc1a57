//! Child processes that end with their handle, and ports for them.

use std::fs::File;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::process::{Child, Command, ExitStatus};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::net::TcpSocket;

const PORTS: Range<u16> = 10_000..20_000;
const BLOCK_SIZE: u16 = 1000;

/// The first of the ports that this process has to itself, for as long as it keeps the file locked. A
/// port looks free until its server has started, so two processes must not pick from the same ones.
static BLOCK: LazyLock<(u16, File)> = LazyLock::new(|| {
    let claim = |first: u16| {
        let path = std::env::temp_dir().join(format!("axum-lock-ports-{first}"));
        // Another user's file cannot be written, but it can be locked.
        let file = File::open(&path).or_else(|_| File::create(&path)).ok()?;
        file.try_lock().ok()?;
        Some((first, file))
    };
    PORTS
        .step_by(BLOCK_SIZE.into())
        .find_map(claim)
        .expect("at most ten test programs run at once")
});

/// A port that is free, as is the one 10,000 above it that a cluster node also takes.
///
/// Both lie below the range of outgoing connections, so a server can restart on its port.
pub fn free_port() -> u16 {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let size = usize::from(BLOCK_SIZE);
    let candidate = || BLOCK.0 + (NEXT.fetch_add(1, Ordering::Relaxed) % size) as u16;
    std::iter::repeat_with(candidate)
        .take(size)
        .find(|port| can_bind(*port) && can_bind(port + 10_000))
        .expect("a free port")
}

/// The socket does not listen. A child that another thread is starting has a copy of it for a moment,
/// and a listener's copy would keep the port taken.
fn can_bind(port: u16) -> bool {
    let bind = |socket: TcpSocket| {
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())
    };
    TcpSocket::new_v4().and_then(bind).is_ok()
}

/// A process that this one started.
pub struct Process(pub Child);

impl Process {
    /// Starts the command, or panics with the way to install it.
    pub fn spawn(command: &mut Command) -> Self {
        match command.spawn() {
            Ok(child) => Self(child),
            Err(error) => panic!(
                "cannot run {:?} ({error}); integration/test installs it",
                command.get_program()
            ),
        }
    }

    /// Sends `STOP`, `CONT` or `TERM`, unless the process has ended.
    pub fn signal(&mut self, signal: &str) {
        if self.exit_status().is_none() {
            let sent = Command::new("kill")
                .args(["-s", signal, &self.0.id().to_string()])
                .status();
            assert!(
                sent.is_ok_and(|status| status.success()),
                "cannot send {signal}"
            );
        }
    }

    /// As `kill -9`.
    pub fn kill(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }

    /// How the process ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().expect("the child's status")
    }
}

/// A process's resident memory, in bytes.
pub fn resident_bytes(pid: u32) -> u64 {
    let output = Command::new("ps")
        .args(["-o", "rss=", "-p", &pid.to_string()])
        .output()
        .expect("ps runs");
    String::from_utf8_lossy(&output.stdout)
        .trim()
        .parse::<u64>()
        .expect("a size in KiB")
        * 1024
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
