//! A TCP proxy that delays, throttles, goes silent, cuts, swallows replies and holds requests back.
//!
//! It runs on threads, since their sleeps are far finer than tokio's timer.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::process::free_port;

/// In the request for a lone plain acquire.
pub const ACQUIRE: &str = "$3\r\nap0\r\n";
/// In the request for a lone plain release, whether or not it passes the lock on.
pub const RELEASE: &str = "$4\r\nHDEL\r\n|$3\r\npp3\r\n|$3\r\nPp3\r\n";
/// In the request that stores one record.
pub const RECORD: &str = "$3\r\nrp0\r\n";
/// A call that claims one idempotent request.
pub const CLAIM: &str = "$3\r\ncp0\r\n";
/// In the crate's own health checks, which no trap catches and no count includes.
const PROBE: &str = "probe\r\n";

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
    target: u16,
    delay: Duration,
    silent: bool,
    /// Connections from these addresses are silent.
    blocked: Vec<IpAddr>,
    /// Connections to these ports are silent.
    unreachable: Vec<u16>,
    throttle: Option<Throttle>,
    refusing: bool,
    closed: bool,
    trap: Option<(&'static str, Trap)>,
    held: Option<(TcpStream, Vec<u8>)>,
    rewrites: Vec<(String, String)>,
    /// How many chunks or connections a fault has held back, delayed, closed or trapped.
    hits: usize,
    request_bytes: usize,
    counting: bool,
    scripts: usize,
    links: Vec<Arc<Link>>,
}

/// One wire that all the proxy's connections share.
struct Throttle {
    bytes_per_second: u32,
    /// When the wire is next free, for requests and for replies.
    free_at: [Instant; 2],
}

type Pump = Box<dyn FnOnce(&Shared, &Link) + Send>;

struct Link {
    client: TcpStream,
    source: IpAddr,
    server: TcpStream,
    target: u16,
    reply_trap: Mutex<Option<Trap>>,
}

impl Proxy {
    /// Starts forwarding to `target`.
    pub fn start(target: u16) -> Self {
        let (port, shared) = (free_port(), Arc::<Shared>::default());
        let listener = TcpListener::bind(("127.0.0.1", port)).expect("the port is free");
        shared.state().target = target;
        let accepting = shared.clone();
        thread::spawn(move || {
            for client in listener
                .incoming()
                .flatten()
                .take_while(|_| !accepting.state().closed)
            {
                _ = accepting.link(client);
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

    /// Sends new connections to another port and leaves the open ones, as a DNS change does.
    pub fn retarget(&self, target: u16) {
        self.change(|state| state.target = target);
    }

    /// Limits the bandwidth of all connections together, in each direction.
    pub fn throttle(&self, bytes_per_second: u32) {
        let free_at = [Instant::now(); 2];
        self.change(|state| {
            state.throttle = Some(Throttle {
                bytes_per_second,
                free_at,
            })
        });
    }

    /// As [`Self::silence`], but only for connections from these addresses.
    pub fn silence_from(&self, sources: &[IpAddr]) {
        self.change(|state| state.blocked = sources.to_vec());
    }

    /// Holds all bytes in both directions until [`Self::heal`], as a partition does.
    pub fn silence(&self) {
        self.change(|state| state.silent = true);
    }

    /// As [`Self::silence`], but only for connections that lead to these ports.
    pub fn silence_to(&self, targets: &[u16]) {
        self.change(|state| state.unreachable = targets.to_vec());
    }

    /// Closes each new connection until [`Self::heal`].
    pub fn refuse(&self) {
        self.change(|state| state.refusing = true);
    }

    /// Closes every connection, and each new one until [`Self::heal`].
    pub fn cut(&self) {
        self.change(|state| {
            state.refusing = true;
            state.links.retain(|link| Arc::strong_count(link) > 1);
            state.hits += state.links.len();
            state.links.drain(..).for_each(|link| link.close());
        });
    }

    /// Ends a delay, a silence, a cut, and a trap that has not sprung.
    pub fn heal(&self) {
        self.change(|state| {
            state.delay = Duration::ZERO;
            state.silent = false;
            state.refusing = false;
            state.trap = None;
            state.blocked.clear();
            state.unreachable.clear();
        });
    }

    /// Sets a trap for the next request that has `text` in it, or one of its parts between `|`.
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
        server
            .write_all(&request)
            .expect("the server's side is open");
        // A request that was cut in the middle gets no reply, so the end of the stream stands for one.
        server
            .shutdown(Shutdown::Write)
            .expect("the server's side is open");
        _ = server.read(&mut [0; 64]);
    }

    /// Replaces text in replies with text of the same length.
    pub fn rewrite(&self, from: &str, to: &str) {
        assert_eq!(from.len(), to.len(), "a rewrite keeps the length");
        self.change(|state| state.rewrites.push((from.to_owned(), to.to_owned())));
    }

    /// How often a fault has met traffic since this was last called.
    pub fn take_hits(&self) -> usize {
        std::mem::take(&mut self.shared.state().hits)
    }

    /// How many bytes clients have sent.
    pub fn request_bytes(&self) -> usize {
        self.shared.state().request_bytes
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
        self.change(|state| {
            state.closed = true;
            state.silent = false;
            state.blocked.clear();
            state.unreachable.clear();
        });
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    memchr::memmem::find(bytes, text.as_bytes())
}

fn count(bytes: &[u8], text: &str) -> usize {
    memchr::memmem::find_iter(bytes, text).count()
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
        let silent = |state: &mut State| {
            let silent = state.silent
                || state.blocked.contains(&link.source)
                || state.unreachable.contains(&link.target);
            state.hits += usize::from(silent);
            silent
        };
        self.changed
            .wait_while(self.state(), silent)
            .expect("no proxy thread panics")
    }

    /// Sleeps until the shared wire has carried this many bytes, after those that came earlier.
    fn carry(&self, direction: usize, bytes: usize) {
        let mut state = self.state();
        let Some(Throttle {
            bytes_per_second,
            free_at,
        }) = &mut state.throttle
        else {
            return;
        };
        let end = free_at[direction].max(Instant::now())
            + Duration::from_secs(bytes as u64) / *bytes_per_second;
        free_at[direction] = end;
        drop(state);
        thread::sleep(end.saturating_duration_since(Instant::now()));
    }

    fn link(self: &Arc<Self>, client: TcpStream) -> std::io::Result<()> {
        let target = self.state().target;
        let server = TcpStream::connect(("127.0.0.1", target))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Link {
            source: client.peer_addr()?.ip(),
            client,
            server,
            target,
            reply_trap: Mutex::default(),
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
        start(Box::new(move |shared, link| shared.pump_requests(link)));
        start(Box::new(move |shared, link| {
            shared.read_replies(link, &sender)
        }));
        start(Box::new(move |shared, link| {
            shared.write_replies(link, &receiver)
        }));
        Ok(())
    }

    fn pump_requests(&self, link: &Link) {
        each_chunk(&link.client, |chunk| {
            self.carry(0, chunk.len());
            let mut state = self.audible(link);
            state.request_bytes += chunk.len();
            if state.counting {
                state.scripts += count(chunk, "\r\nEVAL").saturating_sub(count(chunk, PROBE) / 2);
            }
            let trap = state.trap.take_if(|(text, _)| {
                text.split('|').any(|text| find(chunk, text).is_some())
                    && find(chunk, PROBE).is_none()
            });
            state.hits += usize::from(trap.is_some());
            match trap {
                Some((_, Trap::HoldRequest)) => {
                    state.held = TcpStream::connect(("127.0.0.1", link.target))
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
            if let Some(trap) = link
                .reply_trap
                .lock()
                .expect("no proxy thread panics")
                .take()
            {
                return trap == Trap::SwallowReply;
            }
            self.carry(1, chunk.len());
            let mut state = self.state();
            for (from, to) in &state.rewrites {
                while let Some(at) = find(chunk, from) {
                    chunk[at..at + to.len()].copy_from_slice(to.as_bytes());
                }
            }
            state.hits += usize::from(!state.delay.is_zero());
            replies
                .send((Instant::now() + state.delay, chunk.to_vec()))
                .is_ok()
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
