//! Pays interest once for each tick, however many copies of this program run. A real job would tick
//! once a day.
//!
//! Start several copies with one `REDIS_URL`, and kill the one that is paying: another takes its tick over.

use std::env;
use std::time::{Duration, SystemTime};

use axum_lock::{Error, Locks, OnceError, Tick};

async fn pay_interest(locks: &Locks, tick: Tick) -> Result<(), Error> {
    let since_epoch = tick.scheduled().duration_since(SystemTime::UNIX_EPOCH);
    let day = since_epoch.unwrap_or_default().as_secs();
    for account in 1..=3 {
        // A tick that is taken over starts again from the top, so each account's payment is its own `once`.
        // The account's lock keeps requests out meanwhile.
        let pay = locks.once(("interest", day, account)).run(|| {
            locks.lock(("account", account)).run(async |_guard| {
                tokio::time::sleep(Duration::from_millis(500)).await;
                println!("tick {day}: paid account {account}");
            })
        });
        pay.await.map_err(OnceError::merge)?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let builder = Locks::builder().lease(Duration::from_secs(3));
    let locks = match env::var("REDIS_URL") {
        Ok(url) => builder.connect(url).await?,
        Err(_) => builder.in_memory(),
    };
    let job = locks.every("interest", Duration::from_secs(5));
    let stop = async {
        _ = tokio::signal::ctrl_c().await;
        locks.shutdown().await;
    };
    let (ended, ()) = tokio::join!(job.run(async |tick| pay_interest(&locks, tick).await), stop);
    Ok(ended?)
}
