//! Seeded runs of random operations, compared at each step with a simple model of a lock.

use std::collections::HashMap;

use axum_lock::{Error, Guard, Kind, Locks, Owner, Release};
use integration::server::Server;
use integration::{eventually, ms};

use crate::support::*;

const KINDS: [Kind; 4] = [Kind::Plain, Kind::Fair, Kind::Read, Kind::Write];

struct Held {
    owner: usize,
    name: &'static str,
    /// What this guard asked for, and what its owner first took.
    asked: Kind,
    lease: Kind,
    guard: Guard,
}

#[derive(Debug, PartialEq)]
enum Expected {
    Granted,
    Reentered(i64),
    Busy,
    Upgrade,
}

fn expect(held: &[Held], owner: usize, name: &str, kind: Kind) -> Expected {
    let mut on_name = held.iter().filter(|other| other.name == name);
    match on_name.clone().find(|other| other.owner == owner) {
        Some(own) if own.lease == Kind::Read && kind != Kind::Read => Expected::Upgrade,
        Some(own) => Expected::Reentered(own.guard.fence()),
        None if on_name.any(|other| other.lease != Kind::Read || kind != Kind::Read) => {
            Expected::Busy
        }
        None => Expected::Granted,
    }
}

async fn run(seed: u64, clients: &[Locks]) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let owners: Vec<_> = (0..6)
        .map(|index| Owner::new(&clients[index % clients.len()]))
        .collect();
    let (mut held, mut tokens) = (Vec::<Held>::new(), HashMap::new());
    // A command is answered only after those that its client sent before it.
    let settle = async |owner: usize, name| {
        clients[owner % clients.len()]
            .is_locked(name)
            .await
            .unwrap()
    };
    for step in 0..500 {
        let (owner, name, kind) = (
            rng.usize(..6),
            ["a", "b"][rng.usize(..2)],
            KINDS[rng.usize(..4)],
        );
        let context = format!("seed {seed}, step {step}: owner {owner}, {kind} {name}");
        let expected = expect(&held, owner, name, kind);
        match rng.u8(..20) {
            0..8 => {
                let outcome = match owners[owner].lock(name).kind(kind).no_wait().await {
                    Err(Error::Busy) => Expected::Busy,
                    Err(Error::Upgrade) => Expected::Upgrade,
                    result => {
                        let guard = result.expect(&context);
                        let own: Vec<_> = held
                            .iter()
                            .filter(|other| (other.owner, other.name) == (owner, name))
                            .collect();
                        assert_eq!(guard.hold_count() as usize, own.len() + 1, "{context}");
                        let (fence, lease) =
                            (guard.fence(), own.first().map_or(kind, |own| own.lease));
                        held.push(Held {
                            owner,
                            name,
                            asked: kind,
                            lease,
                            guard,
                        });
                        let top = tokens.entry(name).or_insert(0);
                        if fence > std::mem::replace(top, fence.max(*top)) {
                            Expected::Granted
                        } else {
                            Expected::Reentered(fence)
                        }
                    }
                };
                assert_eq!(outcome, expected, "{context}");
            }
            8..11 if matches!(expected, Expected::Busy | Expected::Granted) => {
                let mut cancelled = owners[owner].lock(name).kind(kind).into_future();
                let mut result = std::task::Poll::Pending;
                for _ in 0..rng.usize(1..4) {
                    if result.is_pending() {
                        result = futures_util::poll!(&mut cancelled);
                        tokio::task::yield_now().await;
                    }
                }
                assert!(
                    result.is_pending() || expected == Expected::Granted,
                    "{context}"
                );
                drop((cancelled, result));
                settle(owner, name).await;
            }
            11 if expected == Expected::Granted && step % 4 == 0 => {
                let expiring = owners[owner]
                    .lock(name)
                    .kind(kind)
                    .fixed_lease(ms(100))
                    .wait(SOON)
                    .await
                    .expect(&context);
                expiring.lost().await;
                let locks = &clients[owner % clients.len()];
                let leases = held
                    .iter()
                    .filter(|other| other.owner % clients.len() == owner % clients.len());
                let leases: std::collections::HashSet<_> =
                    leases.map(|other| (other.owner, other.name)).collect();
                eventually("the watchdog has given it back", async || {
                    locks.status().held == leases.len()
                })
                .await;
                settle(owner, name).await;
            }
            _ if !held.is_empty() => {
                let Held {
                    owner, name, guard, ..
                } = held.swap_remove(rng.usize(..held.len()));
                assert_eq!(guard.release().await, Release::Released, "{context}");
                let own = |other: &Held| (other.owner, other.name) == (owner, name);
                if held
                    .iter()
                    .filter(|other| own(other))
                    .all(|own| own.lease == Kind::Write && own.asked == Kind::Read)
                {
                    held.iter_mut()
                        .filter(|other| own(other))
                        .for_each(|own| own.lease = Kind::Read);
                }
                settle(owner, name).await;
            }
            _ => {}
        }
        assert_eq!(
            settle(rng.usize(..6), name).await,
            held.iter().any(|other| other.name == name),
            "{context}"
        );
    }
}

#[tokio::test]
async fn the_embedded_store_agrees_with_the_model() {
    let locks = [Locks::in_memory()];
    for seed in 0..4 {
        run(seed, &locks).await;
        until_idle(&locks[0]).await;
    }
}

#[tokio::test]
async fn three_clients_on_redis_agree_with_the_model_and_leave_no_keys() {
    let server = Server::start("").await;
    let clients = futures_util::future::join_all([(); 3].map(|()| connect(server.url()))).await;
    for seed in 0..6 {
        run(seed, &clients).await;
        integration::within(ms(2000), "the releases", until_no_keys(&server)).await;
    }
}
