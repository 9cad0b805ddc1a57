//! Holds the model to the script: seeded commands go to both, and their answers must agree.
//!
//! Leases are long and the run is quick, so nothing expires. Nobody listens, so the script leaves
//! no turns for outsiders. An offer shows in who holds the lock afterwards.

use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::Model;
use crate::store::{Answer, Backend, Command, Holder, LineUse, Op, ReleaseMode, call};
use crate::{Kind, Locks};

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

async fn start() -> (Server, Locks) {
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".to_owned());
    let child = std::process::Command::new(program)
        .args([
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--port",
            &port.to_string(),
        ])
        .stdout(Stdio::null())
        .spawn();
    let (server, start) = (
        Server(child.expect("redis-server is installed")),
        Instant::now(),
    );
    loop {
        match Locks::connect(format!("redis://127.0.0.1:{port}")).await {
            Ok(locks) => return (server, locks),
            Err(error) => assert!(start.elapsed() < Duration::from_secs(30), "{error}"),
        }
    }
}

/// An answer without the numbers that differ from store to store.
fn gist(answer: Answer) -> String {
    match answer {
        Answer::Granted(..) => "granted".to_owned(),
        Answer::Busy(busy) => format!("busy, with a place: {}", busy.place.is_some()),
        Answer::Released { .. } => "released".to_owned(),
        Answer::Held(mut lock) => {
            lock.holders.sort();
            format!("held as {} by {:?}", lock.kind, lock.holders)
        }
        answer => format!("{answer:?}"),
    }
}

/// What the engine may send for a holder. A holder that was refused or has been offered the lock
/// may ask again or leave, and one that has been granted it may also renew.
fn draw(rng: &mut fastrand::Rng, kind: Kind, is_granted: bool, is_claim: bool) -> Op {
    match rng.u8(..8) {
        0..5 if is_claim && !is_granted => Op::Claim,
        0 if is_claim => Op::Record(Bytes::from("record")),
        1 if is_claim => Op::Forget,
        2 if is_claim => Op::RaiseMark(rng.u64(1..100)),
        3 if is_claim => Op::ReadMark,
        _ if is_claim => Op::Release(ReleaseMode::Announce),
        0..2 if is_granted => Op::Renew,
        2 if is_granted && kind == Kind::Write => Op::Downgrade,
        3 if is_granted && kind.permit_limit().is_none() => Op::Release(ReleaseMode::Announce),
        0 if kind == Kind::Plain => Op::Acquire(LineUse::Skip),
        1 => Op::Acquire(LineUse::Respect),
        0..6 if !is_granted => Op::Acquire(LineUse::Join),
        _ => Op::Release(ReleaseMode::PassOn { is_wanted: false }),
    }
}

async fn compare(redis: &dyn Backend, seed: u64) -> Result<(), String> {
    let (mut rng, mut model, now) = (
        fastrand::Rng::with_seed(seed),
        Model::new(0),
        Instant::now(),
    );
    let name = format!("name:{}", uuid::Uuid::new_v4());
    let is_claim = seed.is_multiple_of(8);
    let is_permits = seed % 4 == 1;
    let mut serial = 0;
    let mut newcomer = |rng: &mut fastrand::Rng| {
        serial += 1;
        let kinds = [Kind::Plain, Kind::Fair, Kind::Read, Kind::Read, Kind::Write];
        let kind = if is_claim {
            Kind::Plain
        } else if is_permits {
            Kind::Permits(rng.u32(1..4))
        } else {
            kinds[rng.usize(..kinds.len())]
        };
        (
            Holder {
                client: uuid::Uuid::max(),
                serial,
            },
            kind,
            false,
        )
    };
    let mut callers: Vec<_> = (0..5).map(|_| newcomer(&mut rng)).collect();
    let (mut history, mut in_line) = (Vec::new(), Vec::new());
    for _ in 0..40 {
        let (holder, kind, is_granted) = &mut callers[rng.usize(..5)];
        let mut op = draw(&mut rng, *kind, *is_granted, is_claim);
        match op {
            Op::Downgrade => *kind = Kind::Read,
            Op::Acquire(LineUse::Join) => in_line.push(*holder),
            Op::Acquire(_) if in_line.contains(holder) => op = Op::Acquire(LineUse::Join),
            _ => {}
        }
        let command = Command {
            op,
            name: name.as_str().into(),
            holder: *holder,
            kind: *kind,
            ttl: Duration::from_mins(1),
        };
        let mut commands = vec![command.clone()];
        commands.extend((!is_claim).then(|| command.with(Op::Inspect)));
        for command in commands {
            let (expected, real) = (
                gist(model.run(&command, now).0),
                gist(call(redis, command.clone()).await.unwrap()),
            );
            history.push(format!("{} {kind} {:?}: {real}", holder.serial, command.op));
            if real != expected {
                return Err(format!(
                    "seed {seed}:\n{}\nthe model says: {expected}",
                    history.join("\n")
                ));
            }
            *is_granted |= real == "granted";
        }
        if matches!(command.op, Op::Release(_) | Op::Record(_)) {
            (*holder, *kind, *is_granted) = newcomer(&mut rng);
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_model_answers_as_redis_does() {
    let (_server, locks) = start().await;
    let engine = Arc::clone(&locks.engine);
    for seed in 0..200 {
        loop {
            let start = Instant::now();
            match compare(engine.store.backend(), seed).await {
                Ok(()) => break,
                // On a stalled machine, places have lapsed in Redis and not in the model.
                Err(_) if start.elapsed() > Duration::from_secs(2) => {}
                Err(difference) => panic!("{difference}"),
            }
        }
    }
}
