//! The clients, and the history that they record.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use axum::body::Bytes;
use integration::deployment::Topology;
use integration::history::Hold;
use integration::replica::Client;
use integration::{ms, unix_micros};
use tokio::task::JoinSet;

use crate::world::{LEASE_MS, World};

const CLIENTS: u64 = 24;
pub const HOT_NAMES: u32 = 6;
pub const PERMIT_LIMITS: [u32; 2] = [2, 3];
/// Far above any wait, pause or hold in the campaign.
const PATIENCE_MS: u64 = 30_000;

#[derive(Default)]
pub struct History {
    pub finished: AtomicUsize,
    pub succeeded: AtomicUsize,
    pub stop: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Lock(u32),
    Delivery(usize),
    Payment(usize),
    Once(usize),
    /// The permits of one name, with their limit.
    Permits(u32),
    /// A lock that the nemesis has placed, with what it is meant to show.
    Planted(&'static str, u32),
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub subject: Subject,
    pub process: usize,
    pub sent: u64,
    pub answered: u64,
    /// 0 if the connection failed, and 1 if the request never ended.
    pub status: u16,
    pub replayed: bool,
    pub hold: Option<Hold>,
}

/// The request line that holds a permit. Each limit has a name of its own.
pub fn permit_request(limit: u32, millis: u64) -> String {
    format!("POST /permits/{limit}/{limit}?ms={millis}")
}

pub fn start(world: &World, history: &Arc<History>, seed: u64) -> JoinSet<Vec<Operation>> {
    let processes: Vec<_> = world
        .processes
        .iter()
        .map(|process| process.client.clone())
        .collect();
    let plain_only = world.deployment.topology == Topology::Quorum;
    (0..CLIENTS)
        .map(|index| {
            run(
                processes.clone(),
                history.clone(),
                fastrand::Rng::with_seed(seed * CLIENTS + index),
                plain_only,
                world.has_jobs,
            )
        })
        .collect()
}

async fn run(
    processes: Vec<Client>,
    history: Arc<History>,
    mut rng: fastrand::Rng,
    plain_only: bool,
    has_jobs: bool,
) -> Vec<Operation> {
    let mut operations = Vec::new();
    while !history.stop.load(SeqCst) {
        let process = rng.usize(..processes.len());
        let (client, next) = (
            &processes[process],
            processes[(process + 1) % processes.len()].port,
        );
        // A few holds outlast a lease. They have names of their own, or little else would happen.
        let (id, work) = match rng.u32(..4000) {
            0 => (HOT_NAMES + rng.u32(..2), LEASE_MS + 300),
            1..4 => (HOT_NAMES + rng.u32(..2), rng.u64(..200)),
            _ => (rng.u32(..HOT_NAMES), u64::from(rng.u8(..8) == 0)),
        };
        // Recent keys, so that first runs, concurrent duplicates and replays all occur.
        let key = (history.finished.load(SeqCst) / 20).saturating_sub(if rng.bool() {
            rng.usize(..3)
        } else {
            rng.usize(..100)
        });
        let lock = |line: String| {
            (
                Subject::Lock(id),
                client.send(&format!("{line}ms={work}"), &[], Bytes::new()),
            )
        };
        let choice = match rng.u8(..6) {
            0 if has_jobs => rng.u8(16..if plain_only { 17 } else { 19 }),
            _ => rng.u8(..if plain_only { 10 } else { 16 }),
        };
        let sent = unix_micros();
        let (subject, reply) = match choice {
            0 | 1 => (
                Subject::Delivery(key),
                Box::pin(client.deliver(&key.to_string(), &format!("ms={work}"))) as Sending,
            ),
            _ => {
                let (subject, reply) = match choice {
                    2 => (
                        Subject::Payment(key),
                        client.send(
                            "POST /pay?ms=1",
                            &[("idempotency-key", &key.to_string()), ("x-tenant", "t")],
                            Bytes::new(),
                        ),
                    ),
                    3 | 4 => lock(format!("POST /layer/{id}?")),
                    5 => lock(format!("POST /nowait/{id}?")),
                    6 => lock(format!("POST /extract/{id}?")),
                    7 => lock(format!("POST /nested/{id}?")),
                    8 => lock(format!("POST /pair/{id}/{}?", rng.u32(..HOT_NAMES))),
                    9 => lock(format!("GET /stream/{id}?")),
                    10 | 11 => lock(format!("POST /fair/{id}?")),
                    12 | 13 => lock(format!("POST /read/{id}?")),
                    14 => lock(format!("POST /write/{id}?")),
                    16 => (
                        Subject::Once(key),
                        client.send(&format!("POST /once/{key}?ms=1"), &[], Bytes::new()),
                    ),
                    17 | 18 => {
                        let limit = PERMIT_LIMITS[usize::from(choice - 17)];
                        let line = permit_request(limit, work.max(rng.u64(..30)));
                        (
                            Subject::Permits(limit),
                            client.send(&line, &[], Bytes::new()),
                        )
                    }
                    _ => lock(format!(
                        "POST /relay/{id}?via={}&",
                        if rng.u8(..4) == 0 { next } else { 0 }
                    )),
                };
                (subject, Box::pin(reply) as Sending)
            }
        };
        let reply = tokio::time::timeout(ms(PATIENCE_MS), reply).await.ok();
        let status = reply.as_ref().map_or(1, |reply| reply.status);
        let hold = reply.as_ref().filter(|_| status == 200).map(|reply| Hold {
            shared: matches!(choice, 12 | 13),
            ..reply.hold()
        });
        // Nothing marks a stored result, but it ended before it was asked for.
        let replayed = reply.is_some_and(|reply| reply.is_replay())
            || hold.is_some_and(|hold| hold.end < sent);
        operations.push(Operation {
            subject,
            process,
            sent,
            answered: unix_micros(),
            status,
            replayed,
            hold,
        });
        history.finished.fetch_add(1, SeqCst);
        if status == 200 {
            history.succeeded.fetch_add(1, SeqCst);
        } else if status != 409 {
            tokio::time::sleep(ms(20)).await;
        }
    }
    operations
}

type Sending = futures_util::future::BoxFuture<'static, integration::replica::Reply>;
