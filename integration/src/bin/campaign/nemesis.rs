//! Does the faults, one at a time.

use std::time::Duration;

use integration::deployment::Topology;
use integration::proxy::{ACQUIRE, Proxy, RELEASE, Trap};
use integration::{eventually, ms, unix_micros};
use tokio::time::sleep;

use crate::clients::{HOT_NAMES, Operation};
use crate::fault::{Fault, Strike, Usable};
use crate::partition;
use crate::world::{LEASE_MS, PROCESSES, Shape, World, key};

/// Long enough for the checker to see a status or an outage that lasts over five seconds.
pub const LONG: Duration = ms(7000);

pub struct Nemesis {
    pub strikes: Vec<Strike>,
    pub usable: Vec<Usable>,
    /// The requests that were placed so as to meet a fault.
    pub planted: Vec<Operation>,
    faults: Vec<Fault>,
    /// The faults that are still to come in this round, so that each is done as often as the rest.
    deck: Vec<Fault>,
    rng: fastrand::Rng,
}

/// What one fault is done to.
struct Target {
    process: usize,
    /// A hot key, and the index of its master.
    key: String,
    master: usize,
    /// Often longer than a lease, and often not.
    lasts: Duration,
}

impl Nemesis {
    pub fn new(faults: Vec<Fault>, seed: u64) -> Self {
        Self {
            strikes: Vec::new(),
            usable: Vec::new(),
            planted: Vec::new(),
            faults,
            deck: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn fired(&self) -> usize {
        self.strikes.iter().filter(|strike| strike.fired).count()
    }

    /// Says that these processes have had a master that they could use, from `since` until now.
    pub fn expect_grants(
        &mut self,
        processes: impl IntoIterator<Item = usize>,
        since: u64,
        fault: Fault,
    ) {
        let time = since..unix_micros();
        self.usable
            .extend(processes.into_iter().map(|process| Usable {
                process,
                time: time.clone(),
                fault,
            }));
    }

    /// Does the next fault, and returns it when it has ended.
    pub async fn strike(&mut self, world: &mut World) -> Fault {
        if self.deck.is_empty() {
            self.deck.clone_from(&self.faults);
            self.rng.shuffle(&mut self.deck);
        }
        let (fault, start) = (self.deck.remove(0), unix_micros());
        let key = key(self.rng.u32(..HOT_NAMES));
        let master = match world.shape.0 {
            Topology::Quorum => self.rng.usize(..3),
            _ => world
                .deployment
                .master_of(&key)
                .expect("the last fault has been repaired"),
        };
        let target = Target {
            process: self.rng.usize(..PROCESSES),
            key,
            master,
            lasts: ms(self.rng.u64(100..LEASE_MS * 3 / 2)),
        };
        let fired = self.inflict(fault, world, &target).await;
        world.deployment.wait_until_whole().await;
        self.strikes.push(Strike {
            fault,
            process: target.process,
            time: start..unix_micros(),
            fired,
        });
        fault
    }

    /// Returns whether it fired.
    async fn inflict(&mut self, fault: Fault, world: &mut World, target: &Target) -> bool {
        let node = &mut world.deployment.nodes[target.master];
        match fault {
            Fault::KillProcess => world.processes[target.process].restart().await,
            Fault::PauseProcess | Fault::PauseRedis => {
                let process = match fault {
                    Fault::PauseRedis => &mut node.process,
                    _ => &mut world.processes[target.process].process,
                };
                process.signal("STOP");
                // Any longer, and a master would be failed over.
                sleep(if fault == Fault::PauseRedis && world.shape.1 > 0 {
                    target.lasts / 3
                } else {
                    target.lasts
                })
                .await;
                process.signal("CONT");
            }
            Fault::CutLink => return self.on_links(world, target, Proxy::cut).await,
            Fault::DelayLink => {
                return self
                    .on_links(world, target, |link| link.delay(target.lasts / 3))
                    .await;
            }
            Fault::SilenceLink => return self.on_links(world, target, Proxy::silence).await,
            Fault::SwallowReply | Fault::CutReply | Fault::LateAcquire | Fault::LateRelease => {
                let (text, trap) = match fault {
                    Fault::SwallowReply => (
                        ["EVALSHA", RELEASE][self.rng.usize(..2)],
                        Trap::SwallowReply,
                    ),
                    Fault::CutReply => (["EVALSHA", RELEASE][self.rng.usize(..2)], Trap::CutReply),
                    Fault::LateAcquire => (ACQUIRE, Trap::HoldRequest),
                    _ => (RELEASE, Trap::HoldRequest),
                };
                return self
                    .on_links(world, target, |link| link.trap(text, trap))
                    .await;
            }
            Fault::CloseConnections => {
                let kill = |kind: &&str| node.run::<usize>(&format!("CLIENT KILL TYPE {kind}"));
                return ["normal", "pubsub"].iter().map(kill).sum::<usize>() > 0;
            }
            Fault::FlushScripts => {
                let had_scripts = node.info::<u32>("number_of_cached_scripts") > Some(0);
                node.exec("SCRIPT FLUSH");
                return had_scripts;
            }
            Fault::RestartRedis => {
                node.restart_empty().await;
                sleep(ms(LEASE_MS)).await;
            }
            Fault::RefuseWrites => {
                node.exec("CONFIG SET min-replicas-to-write 9");
                sleep(LONG).await;
                node.exec("CONFIG SET min-replicas-to-write 0");
            }
            Fault::HangReplica | Fault::KillReplica | Fault::LoadReplica => {
                self.sicken_replica(fault, world, target).await
            }
            Fault::HandOver => {
                _ = world
                    .deployment
                    .hand_over(target.master, |heir| world.move_addresses(heir))
                    .await
            }
            Fault::Failover => self.fail_over(world, target).await,
            Fault::Partition | Fault::StalePromotion => {
                partition::inflict(self, fault, world, target.master, target.process).await
            }
            Fault::MoveSlot => {
                world
                    .deployment
                    .move_slot(&target.key, async || sleep(ms(10)).await)
                    .await
            }
        }
        true
    }

    /// Does something to all of a process's links, or to the one to the master.
    async fn on_links(&mut self, world: &World, target: &Target, fault: impl Fn(&Proxy)) -> bool {
        let all = &world.links[target.process];
        let links = if self.rng.bool() {
            Vec::from_iter(&all.proxies)
        } else {
            vec![all.to(target.master)]
        };
        for link in &links {
            link.take_hits();
            fault(link);
        }
        sleep(target.lasts).await;
        all.heal();
        links
            .iter()
            .filter(|link| link.is_holding())
            .for_each(|link| link.deliver());
        links.iter().any(|link| link.take_hits() > 0)
    }

    async fn sicken_replica(&mut self, fault: Fault, world: &mut World, target: &Target) {
        let (replica, since) = (
            world.deployment.replicas_of(target.master)[0],
            unix_micros(),
        );
        // One of two listed nodes has no proof without the other.
        let has_proof = world.shape != Shape(Topology::Replicated, 1);
        if fault == Fault::LoadReplica {
            let began_loading = world.deployment.reload_replica(&target.key, replica).await;
            let since = if has_proof { since } else { began_loading };
            return self.expect_grants(0..PROCESSES, since, fault);
        }
        world.deployment.nodes[replica]
            .process
            .signal(if fault == Fault::HangReplica {
                "STOP"
            } else {
                "KILL"
            });
        sleep(target.lasts).await;
        if has_proof {
            world.processes[target.process].restart().await;
        }
        sleep(LONG - target.lasts).await;
        if has_proof {
            self.expect_grants(0..PROCESSES, since, fault);
        }
        match fault {
            Fault::HangReplica => world.deployment.nodes[replica].process.signal("CONT"),
            _ => {
                world
                    .deployment
                    .restart_as_replica(replica, target.master, "")
                    .await
            }
        }
    }

    async fn fail_over(&mut self, world: &mut World, target: &Target) {
        let (deployment, master) = (&mut world.deployment, target.master);
        let replicas = deployment.replicas_of(master);
        let sources = Vec::from_iter(replicas.iter().map(|index| deployment.nodes[*index].source));
        deployment.nodes[master].fronts[0].silence_from(&sources);
        sleep(ms(400)).await;
        deployment.nodes[master].process.kill();
        // What the proxy has held back dies with the master.
        deployment.nodes[master].fronts[0].cut();
        deployment.heal();
        if world.is_promoted_by_hand() {
            world.deployment.nodes[replicas[0]].exec("REPLICAOF NO ONE");
            replicas[1..].iter().for_each(|index| {
                world.deployment.nodes[*index].follow(&world.deployment.nodes[replicas[0]])
            });
        }
        let heir = world.deployment.await_heir(&replicas).await;
        world.move_addresses(heir);
        eventually("the key is served", async || {
            world.deployment.master_of(&target.key) == Some(heir)
        })
        .await;
        let since = unix_micros();
        sleep(LONG - ms(1500)).await;
        self.expect_grants(0..PROCESSES, since, Fault::Failover);
        world.deployment.restart_as_replica(master, heir, "").await;
    }
}
