//! Relays an outbox from one copy of this program at a time, with at most three deliveries at once.
//!
//! Start several copies with one `REDIS_URL`. Stop the leader with Ctrl-C and another takes over at once.
//! Kill it and another takes over within two seconds.

use std::env;
use std::time::Duration;

use axum_lock::{Error, Guard, Locks};
use futures_util::future::try_join_all;
use tokio::time::sleep;

async fn relay(locks: &Locks, term: Guard) -> Result<(), Error> {
    loop {
        // Any other code that calls the partner takes a permit of the same name.
        let deliver = |_| {
            locks
                .lock("partner-api")
                .permits(3)
                .run(|_| sleep(Duration::from_millis(300)))
        };
        let delivered = try_join_all((0..10).map(deliver)).await?;
        println!(
            "relayed {} messages under token {}",
            delivered.len(),
            term.fence()
        );
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let builder = Locks::builder().lease(Duration::from_secs(5));
    let locks = match env::var("REDIS_URL") {
        Ok(url) => builder.connect(url).await?,
        Err(_) => builder.in_memory(),
    };
    let leader = locks.leader("outbox").renewed_lease(Duration::from_secs(2));
    let stop = async {
        _ = tokio::signal::ctrl_c().await;
        locks.shutdown().await;
    };
    let (ended, ()) = tokio::join!(leader.run(async |term| relay(&locks, term).await), stop);
    Ok(ended?)
}
