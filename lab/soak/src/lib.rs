//! Heavy loads, and then every kind of fault, in a seeded order, under traffic that must not notice.

mod faults;
mod leaks;
mod loads;
mod traffic;
mod world;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use weir_abi::Reason;
use weir_lab::progress;
use weir_lab::{Builder, Cni, Family, Node, eventually};

use self::faults::Fault;
use self::leaks::Holdings;
use self::traffic::Traffic;
use self::world::World;

/// A run that has gone this wrong has nothing more to show.
const MOST_FAILURES: usize = 100;

#[derive(clap::Args)]
pub struct Options {
    /// How long to go on; each kind of fault happens at least once
    #[arg(long, value_name = "N", default_value_t = 20)]
    minutes: u16,
    /// Decides the faults and their order
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Put the pods on a bridge, with VXLAN between the nodes
    #[arg(long)]
    overlay: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let cni = if options.overlay { Cni::Overlay } else { Cni::Routed };
    carry_loads(cni, &mut Rng::with_seed(options.seed))?;
    let mut world = World::new(cni);
    let before = world.lab.nodes().map(|node| eventually(|| Holdings::of(node)));
    let traffic = Traffic::start(world.probes());
    let record = inject_faults(&mut world, &traffic, options);
    let totals = traffic.stop();
    totals.failures.iter().for_each(|failure| println!("at the end, {failure}"));
    let failures = record.failures + totals.failures.len();
    println!("faults: {:?}", record.faults);
    println!(
        "{} new flows, {} requests on {} held flows, {failures} failed",
        totals.new_flows, totals.held_requests, totals.held_flows
    );
    ensure!(failures == 0, "{failures} requests failed");
    for node in world.lab.nodes() {
        eventually(|| leaks::check_flows(node).with_context(|| format!("{} leaks", node.name)));
    }

    let (early, late) = leaks::check_memory(&record.heap)?;
    println!(
        "heap of the agent that ran throughout: {early} KiB in the first half, then {late} KiB"
    );
    world.calm();
    let (clean, _relay) = World::builder(cni).build_beside(&world.lab);
    clean.nodes().into_iter().for_each(|node| node.launch(&[]));
    for ((node, clean), before) in world.lab.nodes().into_iter().zip(clean.nodes()).zip(before) {
        let after = eventually(|| {
            let after = Holdings::of(node)?;
            (after.check_against(&before))
                .and_then(|()| leaks::check_service_maps(node, clean))
                .with_context(|| format!("{} leaks", node.name))?;
            Ok(after)
        });
        println!(
            "{}: no leaked entry; {} descriptors before, {} after",
            node.name, before.descriptors, after.descriptors
        );
    }
    Ok(())
}

fn carry_loads(cni: Cni, rng: &mut Rng) -> Result<()> {
    for (name, load) in loads::ALL {
        let family = if rng.bool() { Family::V4 } else { Family::V6 };
        let lab = Builder::default().cni(cni).xdp().start_n1();
        load(&lab, family, rng).with_context(|| format!("{name} over {family:?}"))?;
        println!("carried {name} over {family:?}");
    }
    Ok(())
}

#[derive(Default)]
struct Record {
    faults: BTreeMap<Fault, usize>,
    failures: usize,
    /// The second node's, after each fault.
    heap: Vec<u64>,
}

fn counters(node: &Node) -> BTreeMap<&'static str, u64> {
    Reason::ALL.iter().map(|&reason| (reason.name(), node.total(reason))).collect()
}

fn inject_faults(world: &mut World, traffic: &Traffic, options: &Options) -> Record {
    let length = Duration::from_mins(options.minutes.into());
    let (start, bar) = (Instant::now(), progress::bar(length.as_secs()));
    let (rng, mut record) = (&mut Rng::with_seed(options.seed), Record::default());
    let mut round = Fault::ROUND;
    for count in 0.. {
        let is_over = count >= round.len() && start.elapsed() >= length;
        if is_over || record.failures >= MOST_FAILURES {
            break;
        }
        if count % round.len() == 0 {
            rng.shuffle(&mut round);
        }
        let fault = round[count % round.len()];
        bar.set_message(format!("{fault:?}"));
        let (before, failures) = (world.lab.nodes().map(counters), record.failures);
        fault.inject(world, traffic, rng);
        world.roll(rng);
        world.lab.settle();
        traffic.advance();
        for failure in traffic.take_failures() {
            let second = start.elapsed().as_secs();
            bar.suspend(|| println!("second {second}, during {fault:?}: {failure}"));
            record.failures += 1;
        }
        if record.failures > failures {
            for (node, before) in world.lab.nodes().into_iter().zip(before) {
                let mut grown = counters(node);
                grown.retain(|name, count| {
                    *count -= before[name];
                    *count > 0
                });
                bar.suspend(|| println!("{} counted meanwhile: {grown:?}", node.name));
            }
        }
        *record.faults.entry(fault).or_default() += 1;
        record.heap.push(leaks::usage(&world.lab.n2).heap());
        bar.set_position(start.elapsed().as_secs());
    }
    bar.finish_and_clear();
    record
}
