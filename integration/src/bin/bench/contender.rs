//! One run of one Rust library, in a process of its own.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use axum_lock::{Kind, Locks};
use futures_util::future::{join_all, try_join_all};
use integration::process::resident_bytes;
use integration::{ms, unix_micros};

use crate::endpoints::Endpoint;
use crate::floor::Floor;
use crate::sample::{Histogram, Sample};
use crate::workload::{Action, Job, Names, PERMITS, Peer, Workload};

const LEASE: Duration = ms(30_000);
/// The peers poll. Their defaults are 100 ms and more, and this is the least that tokio's timer gives.
/// rslock pauses for a whole number of milliseconds below it, and so retries at once.
const RETRY: Duration = ms(1);
const POOL: usize = 10_000;

#[derive(Clone)]
enum Client {
    Ours(Locks, Kind),
    Endpoint(Locks, Endpoint),
    Floor(Floor),
    Rslock(rslock::LockManager),
    Rlock(rlock::async_lock::RLock, bool),
}

struct Run {
    workload: Workload,
    end: Instant,
    /// How many hold each of the pool's names.
    inside: Vec<AtomicU32>,
    waits: Histogram,
    faults: AtomicU64,
}

impl Client {
    async fn connect(job: &Job) -> Self {
        let locks = match job.peer {
            Peer::Ours => Locks::connect(&job.url).await.expect("Redis is up"),
            Peer::Unacknowledged => Locks::builder()
                .without_replica_ack()
                .connect(&job.url)
                .await
                .expect("Redis is up"),
            Peer::Embedded => Locks::in_memory(),
            Peer::Floor => return Self::Floor(Floor::connect(&job.url).await),
            Peer::Rslock => {
                let mut manager = match job.url.strip_prefix("redis+cluster://") {
                    Some(hosts) => {
                        let seeds = hosts.split(',').map(|host| format!("redis://{host}"));
                        rslock::LockManager::new_cluster(seeds.collect()).expect("URLs")
                    }
                    None => rslock::LockManager::new(vec![job.url.as_str()]),
                };
                manager.set_retry(u32::MAX, RETRY);
                return Self::Rslock(manager);
            }
            peer => {
                let client = rlock::async_lock::RLock::new(job.url.as_str())
                    .await
                    .expect("Redis is up");
                return Self::Rlock(client, peer == Peer::RlockOnDrop);
            }
        };
        if let Action::Request(route, payload, size) = job.workload.action {
            let endpoint = Endpoint::new(&locks, route, payload, size);
            return Self::Endpoint(locks, endpoint);
        }
        let kinds = [
            Kind::Plain,
            Kind::Fair,
            Kind::Read,
            Kind::Write,
            Kind::Permits(PERMITS),
        ];
        Self::Ours(
            locks,
            kinds
                .into_iter()
                .find(|kind| kind.to_string() == job.workload.kind)
                .expect("a kind"),
        )
    }

    /// Runs `section` under the lock, and returns `None` if anything failed.
    async fn cycle(
        &self,
        name: &str,
        action: Action,
        section: impl Future<Output = ()>,
    ) -> Option<()> {
        match self {
            Self::Ours(locks, kind) => {
                if let Action::Once { size, .. } = action {
                    let result = locks.once(name).run(async || Ok::<_, ()>("x".repeat(size)));
                    result.await.ok().filter(|result| result.len() == size)?;
                    section.await;
                    return Some(());
                }
                if action == Action::Run {
                    return locks.lock(name).kind(*kind).run(|_| section).await.ok();
                }
                let guard = match action {
                    Action::Set(size) => {
                        locks
                            .lock_all((0..size).map(|index| format!("{name}:{index}")))
                            .await
                    }
                    _ => locks.lock(name).kind(*kind).await,
                }
                .ok()?;
                for _ in 0..if action == Action::Reenter { 10 } else { 0 } {
                    drop(guard.owner().lock(name).await.ok()?);
                }
                section.await;
            }
            Self::Endpoint(_, endpoint) => {
                endpoint.call(name).await?;
                section.await;
            }
            Self::Floor(floor) => floor.run(name, LEASE, RETRY, section).await?,
            Self::Rslock(manager) => {
                let lock = manager.acquire_no_guard(name, LEASE).await.ok()?;
                section.await;
                manager.unlock(&lock).await;
            }
            Self::Rlock(client, on_drop) => {
                let options = rlock::AcquireOptions::builder()
                    .ttl(LEASE)
                    .retry_interval(RETRY);
                let options = options
                    .renewal_mode(rlock::RenewalMode::Disabled)
                    .build()
                    .ok()?;
                let mut guard = client
                    .acquire_mutex_with_options(name, options)
                    .await
                    .ok()?;
                section.await;
                if !on_drop {
                    guard.release().await.ok()?;
                }
            }
        }
        Some(())
    }

    async fn close(self) {
        match self {
            Self::Ours(locks, _) | Self::Endpoint(locks, ..) => locks.shutdown().await,
            // What it has not released soon after the run, it has not kept up with.
            Self::Rlock(client, _) => _ = tokio::time::timeout(ms(500), client.shutdown()).await,
            Self::Floor(floor) => floor.close().await,
            Self::Rslock(_) => {}
        }
    }
}

/// Returns the cycles that ended in time, and the nanoseconds under the lock.
async fn task(client: Client, run: Arc<Run>, id: usize) -> (u64, u64) {
    let (workload, mut rng) = (&run.workload, fastrand::Rng::with_seed(id as u64));
    let (mut name, mut cycles, mut held) = (String::new(), 0, 0);
    let capacity = workload.capacity();
    let padding = "x".repeat(workload.name_len);
    for serial in 0_u64.. {
        let start = Instant::now();
        if start >= run.end {
            break;
        }
        let pooled = match workload.names {
            Names::Distinct => None,
            Names::One => Some(0),
            Names::Uniform => Some(rng.usize(..POOL)),
            Names::Skewed => Some((POOL as f64).powf(rng.f64()) as usize - 1),
        };
        name.clear();
        _ = match pooled {
            Some(index) => write!(name, "n:{index}"),
            None if workload.action.repeats() => write!(name, "n:{id}"),
            None => write!(name, "n:{id}:{serial}"),
        };
        name.push_str(padding.get(name.len()..).unwrap_or_default());
        let inside = pooled.map(|index| &run.inside[index]);
        let section = async {
            let granted = Instant::now();
            run.waits.record((granted - start).as_nanos() as u64);
            if inside.is_some_and(|inside| inside.fetch_add(1, SeqCst) >= capacity) {
                run.faults.fetch_add(1, SeqCst);
            }
            let mut ended = granted;
            if workload.work_micros > 0 {
                // tokio's timer rounds up to the next millisecond, which would double the work.
                let work = Duration::from_micros(workload.work_micros);
                _ = tokio::task::spawn_blocking(move || std::thread::sleep(work)).await;
                ended = Instant::now();
            }
            inside.inspect(|inside| _ = inside.fetch_sub(1, SeqCst));
            if ended < run.end {
                cycles += 1;
                held += (ended - granted).as_nanos() as u64;
            }
        };
        if client
            .cycle(&name, workload.action, section)
            .await
            .is_none()
        {
            run.faults.fetch_add(1, SeqCst);
        }
        tokio::task::consume_budget().await;
    }
    (cycles, held)
}

pub async fn work(job: Job) -> Sample {
    let workload = &job.workload;
    let clients = join_all((0..workload.clients).map(|_| Client::connect(&job))).await;
    if let (Action::Hold(count), [Client::Ours(locks, _)]) = (workload.action, &clients[..]) {
        let take = |index: usize| locks.lock(("n", job.process, index)).into_future();
        let _guards = try_join_all((0..count).map(take))
            .await
            .expect("the names are free");
        tokio::time::sleep(ms(job.millis)).await;
        return Sample::default();
    }
    tokio::time::sleep(Duration::from_micros(
        job.start.saturating_sub(unix_micros()),
    ))
    .await;
    let first_id = job.process * workload.tasks;
    let run = Arc::new(Run {
        workload: workload.clone(),
        end: Instant::now() + ms(job.millis),
        inside: (0..POOL).map(|_| AtomicU32::new(0)).collect(),
        waits: Histogram::new(),
        faults: AtomicU64::new(0),
    });
    let start = |id: usize| {
        tokio::spawn(task(
            clients[id % clients.len()].clone(),
            run.clone(),
            first_id + id,
        ))
    };
    let tasks: Vec<_> = (0..workload.clients * workload.tasks).map(start).collect();
    let mut sample = Sample {
        cycles: vec![0; clients.len()],
        ..Sample::default()
    };
    for (id, task) in tasks.into_iter().enumerate() {
        let (cycles, held) = task.await.expect("no task panics");
        sample.cycles[id % clients.len()] += cycles;
        sample.held += held;
    }
    sample.memory = resident_bytes(std::process::id());
    join_all(clients.into_iter().map(Client::close)).await;
    Sample {
        total: run.waits.total(),
        waits: run.waits.summary(),
        faults: run.faults.load(SeqCst),
        ..sample
    }
}
