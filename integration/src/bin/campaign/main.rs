//! The fault campaign.
//!
//! For each shape of deployment, clients call three processes while a nemesis does faults, and a
//! checker then reads the history. The operations and faults are shared out among the shapes. The
//! seed fixes every choice, though not the timing.

mod availability;
mod checker;
mod clients;
mod fault;
mod nemesis;
mod partition;
mod permits;
mod watch;
mod world;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use integration::deployment::Topology;
use integration::replica::job_events;
use integration::{ms, unix_micros};
use tokio::time::sleep;

use self::clients::{History, Operation};
use self::fault::Fault;
use self::nemesis::Nemesis;
use self::watch::Watch;
use self::world::{PROCESSES, Shape, World};

const USAGE: &str = "usage: campaign [--operations N] [--faults N] [--seed N] [--only FAULT] [--replica PATH] [shape…]";

struct Plan {
    operations: usize,
    faults: usize,
    seed: u64,
    /// The name of the one kind of fault to do.
    only: Option<String>,
    replica: PathBuf,
    shapes: Vec<Shape>,
}

fn plan() -> Option<Plan> {
    let replica = std::env::current_exe().ok()?.with_file_name("replica");
    let mut plan = Plan {
        operations: 30_000,
        faults: 45,
        seed: 1,
        only: None,
        replica,
        shapes: Vec::new(),
    };
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--operations" => {
                plan.operations = arguments.next()?.replace(['_', ','], "").parse().ok()?
            }
            "--faults" => plan.faults = arguments.next()?.parse().ok()?,
            "--seed" => plan.seed = arguments.next()?.parse().ok()?,
            "--only" => plan.only = Some(arguments.next()?.replace(['-', '_'], "")),
            "--replica" => plan.replica = arguments.next()?.into(),
            name => plan.shapes.push(
                Shape::ALL
                    .into_iter()
                    .find(|known| known.to_string().eq_ignore_ascii_case(name))?,
            ),
        }
    }
    if plan.shapes.is_empty() {
        plan.shapes = Shape::ALL.into();
    }
    plan.shapes
        .iter()
        .all(|shape| !plan.faults_for(*shape).is_empty())
        .then_some(plan)
}

impl Plan {
    fn share(&self, total: usize) -> usize {
        total.div_ceil(self.shapes.len())
    }

    fn faults_for(&self, shape: Shape) -> Vec<Fault> {
        let mut faults = Fault::all_for(shape);
        if let Some(only) = &self.only {
            faults.retain(|fault| format!("{fault:?}").eq_ignore_ascii_case(only));
        }
        faults
    }
}

/// Does this shape's share of faults, and returns false if the system stopped working for good.
async fn do_faults(
    plan: &Plan,
    nemesis: &mut Nemesis,
    world: &mut World,
    watch: &Watch,
    history: &History,
) -> bool {
    let wanted = plan.share(plan.faults);
    while nemesis.fired() < wanted {
        if nemesis.strikes.len() > 3 * wanted + 10 {
            return false;
        }
        let fault = nemesis.strike(world).await;
        // Each fault meets a system that is at work again.
        let (since, start, before) = (
            unix_micros(),
            Instant::now(),
            history.succeeded.load(SeqCst),
        );
        while !watch.all_granted_since(since) || history.succeeded.load(SeqCst) < before + 100 {
            if start.elapsed() > ms(30_000) {
                return false;
            }
            sleep(ms(10)).await;
        }
        nemesis.expect_grants(0..PROCESSES, since, fault);
    }
    true
}

/// Prints a row for the shape, and returns its violations.
async fn run(plan: &Plan, shape: Shape, fired: &mut BTreeMap<Fault, usize>) -> Vec<String> {
    let mut world = World::start(shape, &plan.replica).await;
    // Each shape has its own order of faults, so that a short campaign does not repeat a few.
    let position = Shape::ALL
        .iter()
        .position(|known| *known == shape)
        .unwrap_or(0);
    let mut nemesis = Nemesis::new(plan.faults_for(shape), plan.seed * 100 + position as u64);
    let history = Arc::new(History::default());
    let (clients, watch) = (
        clients::start(&world, &history, plan.seed),
        Watch::start(&world),
    );
    let mut violations = Vec::new();
    if do_faults(plan, &mut nemesis, &mut world, &watch, &history).await {
        while history.finished.load(SeqCst) < plan.share(plan.operations) {
            sleep(ms(10)).await;
        }
    } else {
        violations.push(format!("no progress after {:?}", nemesis.strikes.last()));
    }
    history.stop.store(true, SeqCst);
    let signs = watch.stop().await;
    let mut operations = clients.join_all().await.concat();
    operations.append(&mut nemesis.planted);
    if world.has_jobs && shape.0 != Topology::Quorum {
        operations.extend(permits::fill(&world).await);
    }

    violations.extend(checker::check(&operations, &nemesis.strikes, shape.0));
    let events = job_events(&world.processes);
    violations.extend(checker::check_jobs(&events, &nemesis.strikes, shape.0));
    let ticks = events.iter().filter(|event| event.tick.is_some()).count();
    if world.has_jobs && (ticks == 0 || ticks == events.len()) {
        violations.push("no tick ran, or nobody led".to_owned());
    }
    violations.extend(
        nemesis
            .usable
            .iter()
            .filter_map(|usable| availability::outage(usable, &signs[usable.process])),
    );
    violations.extend(
        signs
            .iter()
            .filter_map(|signs| availability::false_status(signs)),
    );
    violations.extend(checker::leftovers(&world).await);
    for strike in nemesis.strikes.iter().filter(|strike| strike.fired) {
        *fired.entry(strike.fault).or_default() += 1;
    }
    if !violations.is_empty() {
        nemesis
            .strikes
            .iter()
            .for_each(|strike| eprintln!("{shape}: {strike:?}"));
    }
    print_row(shape, &operations, ticks, nemesis.fired(), violations.len());
    violations
}

fn print_row(
    shape: Shape,
    operations: &[Operation],
    ticks: usize,
    faults: usize,
    violations: usize,
) {
    let count = |status: u16| {
        operations
            .iter()
            .filter(|operation| operation.status == status)
            .count()
    };
    let counts = [200, 409, 503, 0]
        .map(|status| count(status).to_string())
        .join(" | ");
    println!(
        "| {shape} | {} | {counts} | {ticks} | {faults} | {violations} |",
        operations.len()
    );
}

#[tokio::main]
async fn main() -> ExitCode {
    let Some(plan) = plan() else {
        eprintln!(
            "{USAGE}\nshapes: {}",
            Shape::ALL.map(|shape| shape.to_string()).join(" ")
        );
        return ExitCode::from(2);
    };
    println!(
        "| Shape | Operations | 200 | 409 | 503 | Connection lost | Ticks | Faults | Violations |\n|---|---|---|---|---|---|---|---|---|"
    );
    let (mut passed, mut fired) = (true, BTreeMap::new());
    for &shape in &plan.shapes {
        let violations = run(&plan, shape, &mut fired).await;
        violations
            .iter()
            .take(20)
            .for_each(|violation| eprintln!("violation on {shape}: {violation}"));
        passed &= violations.is_empty();
    }
    println!("\nFired: {fired:?}");
    if passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
