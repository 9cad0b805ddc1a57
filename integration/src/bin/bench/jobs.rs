//! How promptly periodic jobs and leaders start, on three clients that are 1 ms from Redis.

use std::time::Instant;

use axum_lock::{Locks, Tick};
use futures_util::future::join_all;
use integration::ms;
use integration::proxy::Proxy;
use integration::server::Server;
use tokio::sync::mpsc;

use crate::runner::{heading, setting};
use crate::sample::{millis, spread};

async fn connect(link: &Proxy) -> Vec<Locks> {
    let connect = |()| async { Locks::connect(link.url()).await.expect("Redis is up") };
    join_all([(); 3].map(connect)).await
}

/// How many nanoseconds after its time each tick began, for jobs that are all due each second.
async fn lateness(link: &Proxy, jobs: usize) -> Vec<f64> {
    let clients = connect(link).await;
    let (sender, mut receiver) = mpsc::unbounded_channel();
    for locks in &clients {
        for job in 0..jobs {
            let sender = sender.clone();
            let work = async move |tick: Tick| {
                _ = sender.send(tick.scheduled().elapsed().unwrap_or_default());
            };
            tokio::spawn(locks.every(("tick", jobs, job), ms(1000)).run(work));
        }
    }
    drop(sender);
    let mut delays = Vec::new();
    while delays.len() < jobs * setting("BENCH_ROUNDS", 5) as usize {
        delays.push(receiver.recv().await.expect("the jobs run").as_nanos() as f64);
    }
    join_all(clients.iter().map(Locks::shutdown)).await;
    delays
}

/// Nanoseconds from a leader's shutdown to the start of its successor.
async fn succession(link: &Proxy) -> f64 {
    let clients = connect(link).await;
    let (sender, mut receiver) = mpsc::unbounded_channel();
    for (index, locks) in clients.iter().enumerate() {
        let sender = sender.clone();
        tokio::spawn(locks.leader("leader").run(async move |_| {
            _ = sender.send((index, Instant::now()));
            std::future::pending::<()>().await;
        }));
    }
    drop(sender);
    let (leader, _) = receiver.recv().await.expect("one leads");
    // The others take their places in the line.
    tokio::time::sleep(ms(100)).await;
    let stopped = Instant::now();
    clients[leader].shutdown().await;
    let (_, started) = receiver.recv().await.expect("another leads");
    join_all(clients.iter().map(Locks::shutdown)).await;
    (started - stopped).as_nanos() as f64
}

pub async fn run() {
    let server = Server::start("").await;
    let link = Proxy::start(server.port);
    link.delay(ms(1));
    heading("Periodic jobs and leaders", "Delay | ms (range)");
    for jobs in [1, 100, 1000] {
        let delays = spread(lateness(&link, jobs).await, millis);
        println!("| from a tick's time to its start, with {jobs} due at once | {delays} |");
    }
    let mut gaps = Vec::new();
    for _ in 0..setting("BENCH_ROUNDS", 5) {
        gaps.push(succession(&link).await);
    }
    let gaps = spread(gaps, millis);
    println!("| from a leader's shutdown to its successor's start | {gaps} |");
}
