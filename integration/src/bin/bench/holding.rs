//! A hundred thousand locks, held through several renewals.

use axum_lock::Locks;
use futures_util::future::try_join_all;
use integration::ms;
use integration::process::resident_bytes;
use integration::redis::Value;
use integration::server::Server;

use crate::runner::heading;

const LOCKS: usize = 100_000;

pub async fn run() {
    let server = Server::start("slowlog-log-slower-than 200\nslowlog-max-len 100000").await;
    let locks = Locks::connect(server.url()).await.expect("Redis is up");
    let before = resident_bytes(std::process::id());
    let mut guards = Vec::with_capacity(LOCKS);
    for first in (0..LOCKS).step_by(250) {
        let some = (first..first + 250).map(|index| locks.lock(("account", index)).into_future());
        guards.extend(try_join_all(some).await.expect("the names are free"));
    }
    server.exec("CONFIG RESETSTAT");
    server.exec("SLOWLOG RESET");
    tokio::time::sleep(ms(35_000)).await;

    let bytes = (resident_bytes(std::process::id()) - before) / LOCKS as u64;
    let stats: String = server.run("INFO commandstats");
    let calls = |command: &str| -> f64 {
        let line = stats
            .lines()
            .find_map(|line| line.strip_prefix(&format!("cmdstat_{command}:calls=")));
        line.and_then(|line| line.split(',').next()?.parse().ok())
            .expect("the command was called")
    };
    let rounds = calls("pexpire") / LOCKS as f64;
    let entries: Vec<Vec<Value>> = server.run("SLOWLOG GET 100000");
    let micros = entries
        .iter()
        .filter(|entry| format!("{:?}", entry[3]).contains("EVAL"))
        .map(|entry| &entry[2]);
    let micros: Vec<_> = micros
        .filter_map(|micros| integration::redis::from_redis_value_ref::<f64>(micros).ok())
        .collect();
    let lost = guards.iter().filter(|guard| guard.is_lost()).count();
    heading(
        "100,000 locks held",
        "Renewals of each | Lost | Script calls a round | Bytes each | Script ms (range)",
    );
    let scripts = crate::sample::spread(micros, |micros| format!("{:.1}", micros / 1e3));
    println!(
        "| {rounds:.1} | {lost} | {:.0} | {bytes} | {scripts} |",
        calls("evalsha") / rounds
    );
    drop(guards);
    locks.shutdown().await;
    assert!(server.lock_keys().is_empty());
}
