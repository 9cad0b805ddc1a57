//! Fills each limit on permits after the faults, to show that none of the permits has been lost.
//!
//! The clients' holds are short, so on a busy machine they may never all overlap.

use std::time::Instant;

use axum::body::Bytes;
use futures_util::future::join_all;
use integration::history::most_at_once;
use integration::{ms, unix_micros};

use crate::clients::{Operation, PERMIT_LIMITS, Subject, permit_request};
use crate::world::{PROCESSES, World};

const HOLD_MS: u64 = 300;
/// Far above the lease, which is how long a killed process's permit stays taken.
const PATIENCE_MS: u64 = 15_000;

/// Asks for one permit more than each limit, again and again, until the limit has been reached.
pub async fn fill(world: &World) -> Vec<Operation> {
    let mut operations = Vec::new();
    for limit in PERMIT_LIMITS {
        let start = Instant::now();
        while start.elapsed() < ms(PATIENCE_MS) {
            let requests = (0..=limit as usize).map(|index| hold(world, index % PROCESSES, limit));
            let round = join_all(requests).await;
            let holds = Vec::from_iter(round.iter().filter_map(|operation| operation.hold));
            operations.extend(round);
            if most_at_once(&holds) >= limit as usize {
                break;
            }
        }
    }
    operations
}

async fn hold(world: &World, process: usize, limit: u32) -> Operation {
    let sent = unix_micros();
    let reply = world.processes[process]
        .client
        .send(&permit_request(limit, HOLD_MS), &[], Bytes::new())
        .await;
    Operation {
        subject: Subject::Permits(limit),
        process,
        sent,
        answered: unix_micros(),
        status: reply.status,
        replayed: false,
        hold: (reply.status == 200).then(|| reply.hold()),
    }
}
