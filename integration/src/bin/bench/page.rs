//! The admin page's data, with 100,000 locks held by 30 processes.

use std::time::Instant;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use axum_lock::{Admin, Locks};
use futures_util::future::join_all;
use integration::redis::{Value, from_redis_value_ref};
use integration::server::Server;
use integration::{eventually, ms};
use tower::ServiceExt;

use crate::runner::{heading, worker};
use crate::sample::{millis, spread};
use crate::workload::{Action, Job, Peer, Workload};

const PROCESSES: usize = 30;
const LOCKS_EACH: usize = 3334;

pub async fn run() {
    let server = Server::start("slowlog-log-slower-than 0\nslowlog-max-len 100000").await;
    let job = |process: usize| Job {
        process,
        ..Job::new(
            Peer::Ours,
            server.url(),
            Workload {
                action: Action::Hold(LOCKS_EACH),
                ..Workload::distinct(1)
            },
            60_000,
        )
    };
    let jobs = Vec::from_iter((0..PROCESSES).map(job));
    tokio::select! {
        _ = join_all(jobs.iter().map(worker)) => panic!("the holders ended early"),
        () = measure(&server) => {}
    }
}

async fn measure(server: &Server) {
    eventually("all are held", async || {
        server.run::<usize>("DBSIZE") > PROCESSES * LOCKS_EACH
    })
    .await;
    let admin: Router =
        Admin::new(&Locks::connect(server.url()).await.expect("Redis is up")).router();
    tokio::time::sleep(ms(100)).await;
    heading(
        "The admin page, with 100,000 locks in 30 processes",
        "Route | ms (range) | Longest Redis command, ms",
    );
    for path in ["/overview", "/overview?search=7:33", "/locks"] {
        server.exec("SLOWLOG RESET");
        let mut times = Vec::new();
        for _ in 0..5 {
            let start = Instant::now();
            let request = Request::get(path).body(Body::empty()).expect("a request");
            let Ok(response) = admin.clone().oneshot(request).await;
            let body = to_bytes(response.into_body(), usize::MAX)
                .await
                .expect("a body");
            times.push(start.elapsed().as_nanos() as f64);
            let body = String::from_utf8_lossy(&body);
            assert!(
                body.contains("held_ms") && !body.contains("no answer"),
                "{body:.500}"
            );
        }
        let entries: Vec<Vec<Value>> = server.run("SLOWLOG GET 100000");
        let read = |entry: &Vec<Value>| {
            let command = from_redis_value_ref::<String>(entry[3].as_sequence()?.first()?).ok()?;
            Some((from_redis_value_ref::<u64>(&entry[2]).ok()?, command))
        };
        let commands = entries
            .iter()
            .filter_map(read)
            .filter(|(_, command)| command != "SLOWLOG");
        let (micros, command) = commands.max().expect("every command is logged");
        println!(
            "| `{path}` | {} | {:.1} (`{command}`) |",
            spread(times, millis),
            micros as f64 / 1e3
        );
    }
}
