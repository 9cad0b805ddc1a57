//! A TCP proxy that delays, goes silent, cuts, swallows replies and holds requests back.
//!
//! It runs on threads, since their sleeps are far finer than tokio's timer.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::process::free_port;

/// In the request for a lone plain acquire.
pub const ACQUIRE: &str = "$2\r\nap\r\n";
/// In the request for a plain release.
pub const RELEASE: &str = "$4\r\nHDEL\r\n";
/// In the request that stores one record.
pub const RECORD: &str = "$2\r\nrp\r\n";

/// What to do to the next request that has some text in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trap {
    /// Pass it on, and close the connection instead of replying.
    CutReply,
    /// Pass it on, drop the reply, and leave the connection open.
    SwallowReply,
    /// Keep it until [`Proxy::deliver`], and close the client's side.
    HoldRequest,
}

/// Forwards a port to another on loopback.
pub struct Proxy {
    /// The port that it listens on.
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    delay: Duration,
    silent: bool,
    refusing: bool,
    closed: bool,
    trap: Option<(&'static str, Trap)>,
    held: Option<(TcpStream, Vec<u8>)>,
    rewrite: Option<(&'static str, &'static str)>,
    counting: bool,
    scripts: usize,
    links: Vec<Arc<Link>>,
}

type Pump = Box<dyn FnOnce(&Shared, &Link) + Send>;

struct Link {
    client: TcpStream,
    server: TcpStream,
    reply_trap: Mutex<Option<Trap>>,
    ran_scripts: AtomicBool,
    spared: AtomicBool,
}

impl Proxy {
    /// Starts forwarding to `target`.
    pub fn start(target: u16) -> Self {
        let (port, shared) = (free_port(), Arc::<Shared>::default());
        let listener = TcpListener::bind(("127.0.0.1", port)).expect("the port is free");
        let accepting = shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !accepting.state().closed) {
                _ = accepting.link(client, target);
            }
        });
        Self { port, shared }
    }

    /// Its address for `Locks::connect`.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state());
        self.shared.changed.notify_all();
    }

    /// Delays every reply, which adds this much to a round trip.
    pub fn delay(&self, delay: Duration) {
        self.change(|state| state.delay = delay);
    }

    /// Holds all bytes in both directions until [`Self::heal`], as a partition does.
    pub fn silence(&self) {
        self.change(|state| state.silent = true);
    }

    /// As [`Self::silence`], but the connections that have run scripts so far keep working.
    pub fn silence_others(&self) {
        self.change(|state| {
            state
                .links
                .iter()
                .for_each(|link| link.spared.store(link.ran_scripts.load(SeqCst), SeqCst));
            state.silent = true;
        });
    }

    /// Closes each new connection until [`Self::heal`].
    pub fn refuse(&self) {
        self.change(|state| state.refusing = true);
    }

    /// Closes every connection, and each new one until [`Self::heal`].
    pub fn cut(&self) {
        self.change(|state| {
            state.refusing = true;
            state.links.drain(..).for_each(|link| link.close());
        });
    }

    /// Ends a delay, a silence, a cut, and a trap that has not sprung.
    pub fn heal(&self) {
        self.change(|state| {
            (state.delay, state.silent, state.refusing, state.trap) =
                (Duration::ZERO, false, false, None)
        });
    }

    /// Sets a trap for the next request that has `text` in it.
    pub fn trap(&self, text: &'static str, trap: Trap) {
        self.change(|state| state.trap = Some((text, trap)));
    }

    /// Whether the last trap has caught its request.
    pub fn has_sprung(&self) -> bool {
        self.shared.state().trap.is_none()
    }

    /// Whether a request is being held back.
    pub fn is_holding(&self) -> bool {
        self.shared.state().held.is_some()
    }

    /// Sends the request that was held back, and waits for the server's reply.
    pub fn deliver(&self) {
        let (mut server, request) = self.shared.state().held.take().expect("a request is held");
        server.write_all(&request).expect("the server's side is open");
        // A request that was cut in the middle gets no reply, so the end of the stream stands for one.
        server.shutdown(Shutdown::Write).expect("the server's side is open");
        _ = server.read(&mut [0; 64]);
    }

    /// Replaces text in replies with text of the same length.
    pub fn rewrite(&self, from: &'static str, to: &'static str) {
        self.change(|state| state.rewrite = Some((from, to)));
    }

    /// How many script calls have passed since this was last called.
    pub fn take_script_count(&self) -> usize {
        let mut state = self.shared.state();
        state.counting = true;
        std::mem::take(&mut state.scripts)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.change(|state| (state.closed, state.silent) = (true, false));
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text.as_bytes())
}

impl Link {
    fn close(&self) {
        _ = self.client.shutdown(Shutdown::Both);
        _ = self.server.shutdown(Shutdown::Both);
    }
}

/// Calls `handle` with each chunk that is read, until it returns false or the stream ends.
fn each_chunk(mut stream: &TcpStream, mut handle: impl FnMut(&mut [u8]) -> bool) {
    let mut buffer = vec![0; 256 * 1024];
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        if !handle(&mut buffer[..length]) {
            break;
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no proxy thread panics")
    }

    fn audible(&self, link: &Link) -> MutexGuard<'_, State> {
        let silent = |state: &mut State| state.silent && !link.spared.load(SeqCst);
        self.changed.wait_while(self.state(), silent).expect("no proxy thread panics")
    }

    fn link(self: &Arc<Self>, client: TcpStream, target: u16) -> std::io::Result<()> {
        let server = TcpStream::connect(("127.0.0.1", target))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Link {
            client,
            server,
            reply_trap: Mutex::default(),
            ran_scripts: false.into(),
            spared: false.into(),
        });
        let mut state = self.state();
        if state.refusing {
            return Ok(());
        }
        state.links.retain(|link| Arc::strong_count(link) > 1);
        state.links.push(link.clone());
        let (sender, receiver) = mpsc::channel();
        let start = |pump: Pump| {
            let (shared, link) = (self.clone(), link.clone());
            thread::spawn(move || pump(&shared, &link));
        };
        start(Box::new(move |shared, link| shared.pump_requests(link, target)));
        start(Box::new(move |shared, link| shared.read_replies(link, &sender)));
        start(Box::new(move |shared, link| shared.write_replies(link, &receiver)));
        Ok(())
    }

    fn pump_requests(&self, link: &Link, target: u16) {
        each_chunk(&link.client, |chunk| {
            let mut state = self.audible(link);
            if !link.ran_scripts.load(SeqCst) && find(chunk, "\r\nEVAL").is_some() {
                link.ran_scripts.store(true, SeqCst);
            }
            if state.counting {
                state.scripts += chunk.windows(6).filter(|window| window == b"\r\nEVAL").count();
            }
            match state.trap.take_if(|(text, _)| find(chunk, text).is_some()) {
                Some((_, Trap::HoldRequest)) => {
                    state.held = TcpStream::connect(("127.0.0.1", target))
                        .ok()
                        .map(|server| (server, chunk.to_vec()));
                    return false;
                }
                Some((_, trap)) => {
                    *link.reply_trap.lock().expect("no proxy thread panics") = Some(trap)
                }
                None => {}
            }
            drop(state);
            (&link.server).write_all(chunk).is_ok()
        });
        drop(self.audible(link));
        link.close();
    }

    fn read_replies(&self, link: &Link, replies: &mpsc::Sender<(Instant, Vec<u8>)>) {
        each_chunk(&link.server, |chunk| {
            if let Some(trap) = link.reply_trap.lock().expect("no proxy thread panics").take() {
                return trap == Trap::SwallowReply;
            }
            let state = self.state();
            if let Some((at, to)) =
                state.rewrite.and_then(|(from, to)| Some((find(chunk, from)?, to)))
            {
                chunk[at..at + to.len()].copy_from_slice(to.as_bytes());
            }
            replies.send((Instant::now() + state.delay, chunk.to_vec())).is_ok()
        });
    }

    fn write_replies(&self, link: &Link, replies: &mpsc::Receiver<(Instant, Vec<u8>)>) {
        for (due, chunk) in replies {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            drop(self.audible(link));
            if (&link.client).write_all(&chunk).is_err() {
                break;
            }
        }
        drop(self.audible(link));
        link.close();
    }
}
