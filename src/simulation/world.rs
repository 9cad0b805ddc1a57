//! One seed's run: the processes, the servers, the faults, and the check that nothing is left.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::checker::{Checker, Report};
use super::link::{Link, Network};
use super::server::Server;
use super::work::Caller;
use crate::Locks;
use crate::config::Settings;
use crate::platform::Process;
use crate::store::quorum::Quorum;
use crate::store::{Backend, ReconnectEpoch};

pub(super) struct Member {
    pub(super) locks: Locks,
    process: Arc<Process>,
    epoch: Arc<ReconnectEpoch>,
}

impl Member {
    pub(super) fn start(
        id: usize,
        servers: &[Arc<Server>],
        network: Network,
        settings: Settings,
    ) -> Self {
        let (process, epoch) = (
            Arc::new(Process::default()),
            Arc::<ReconnectEpoch>::default(),
        );
        let link = |server: &Arc<Server>| -> Arc<dyn Backend> {
            Arc::new(Link::new(server.clone(), process.clone(), id, network))
        };
        let backend = match servers {
            [server] => link(server),
            servers => Arc::new(Quorum::new(servers.iter().map(link).collect())),
        };
        let locks = process.enter(|| Locks::new(backend, epoch.clone(), settings));
        Self {
            locks,
            process,
            epoch,
        }
    }
}

pub(super) fn on_paused_clock<T>(seed: u64, future: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(future)
}

pub(super) fn simulate(seed: u64) -> Report {
    on_paused_clock(seed, run())
}

fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

async fn run() -> Report {
    let servers: Vec<_> = (0..pick(&[1, 1, 1, 1, 3])).map(|_| Server::new()).collect();
    let has_faults = fastrand::u8(..3) > 0;
    let has_restarts = has_faults && fastrand::u8(..3) == 0;
    let checker = Checker::new(!has_faults && servers.len() == 1);
    let lease = Duration::from_millis(if has_faults {
        pick(&[300, 1500, 6000])
    } else {
        pick(&[1500, 6000])
    });
    // A caller is one task, so a long wait must not be taken for a wait for itself.
    let settings = Settings {
        lease,
        wait: Duration::from_mins(1),
        ..Settings::default()
    };
    let fault_rate = if has_faults {
        pick(&[0.0, 0.005, 0.03])
    } else {
        0.0
    };
    let start = |id| {
        Member::start(
            id,
            &servers,
            Network {
                latency: (0, pick(&[1, 5])),
                fault_rate,
            },
            settings,
        )
    };
    let members: Vec<_> = (0..fastrand::usize(2..=3)).map(start).collect();

    let favourite = fastrand::usize(..3);
    let has_jobs = fastrand::u8(..8) == 0;
    let (mut callers, mut jobs) = (Vec::new(), Vec::new());
    for (id, member) in members.iter().enumerate() {
        // One member of a quorum can show a record that the majority has yet to take.
        let may_lose_records = has_restarts || servers.len() > 1;
        let caller = Caller {
            process: id,
            locks: member.locks.clone(),
            checker: checker.clone(),
            favourite,
            may_lose_records,
            has_restarts,
        };
        if has_jobs {
            let (ticking, leading) = (caller.clone().tick(), caller.clone().lead());
            jobs.push(tokio::spawn(member.process.clone().run(ticking)));
            jobs.push(tokio::spawn(member.process.clone().run(leading)));
        }
        for _ in 0..fastrand::usize(1..=3) {
            callers.push((
                id,
                tokio::spawn(member.process.clone().run(caller.clone().work(4))),
            ));
        }
    }

    let mut crashed = Vec::new();
    let faults = if has_faults { fastrand::u8(..4) } else { 0 };
    for fault in 1..=u64::from(faults) {
        sleep(Duration::from_millis(fastrand::u64(..150))).await;
        let id = fastrand::usize(..members.len());
        match fastrand::u8(..4) {
            _ if crashed.contains(&id) => {}
            0 if has_restarts => {
                checker.note("a server restarts empty");
                servers[fastrand::usize(..servers.len())].restart_empty(lease, fault << 32);
                members.iter().for_each(|member| member.epoch.advance());
            }
            1 if id > 0 => {
                checker.note(format_args!("process {id} crashes"));
                members[id].process.stop();
                crashed.push(id);
            }
            _ => {
                checker.note(format_args!("process {id} pauses"));
                members[id].process.stop();
                sleep(lease.mul_f64(fastrand::f64() * 2.0)).await;
                checker.note(format_args!("process {id} resumes"));
                members[id].process.resume();
            }
        }
    }

    for (id, caller) in callers.into_iter().filter(|(id, _)| !crashed.contains(id)) {
        let ended = timeout(Duration::from_mins(10), caller).await;
        checker.require(
            matches!(ended, Ok(Ok(()))),
            format_args!("a caller of process {id} did not end"),
        );
    }
    if has_jobs {
        let (before, patience) = (
            checker.ticks_run(),
            Instant::now() + Duration::from_secs(120),
        );
        while checker.ticks_run() < before + 8 && Instant::now() < patience {
            sleep(Duration::from_millis(100)).await;
        }
        checker.require(Instant::now() < patience, "the ticks have stopped");
        jobs.iter().for_each(JoinHandle::abort);
    }
    // With no faults this is less than a lease or a place lasts, so nothing may be left to expire.
    let settling = if has_faults {
        Duration::from_secs(30)
    } else {
        Duration::from_millis(800)
    };
    sleep(settling).await;
    for (id, member) in members
        .iter()
        .enumerate()
        .filter(|(id, _)| !crashed.contains(id))
    {
        let status = member.locks.status();
        let left = (status.held, status.waiting, status.names);
        checker.require(
            left == (0, 0, 0),
            format_args!("process {id} has {left:?} left"),
        );
    }
    for left in servers
        .iter()
        .filter_map(|server| server.leftovers(&crashed))
    {
        checker.require(false, format_args!("{left} is left in the store"));
    }
    checker.take_report()
}
