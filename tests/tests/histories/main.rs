//! Random packet histories, played through weir and through the kernel's NAT.
//!
//! `WEIR_HISTORIES=N` plays more of them, and `WEIR_FIRST_HISTORY=SEED` others. Both labs draw
//! backends and ports at random, so `WEIR_REPEATS=N` plays each so many times.

mod history;
mod judge;
mod packet;
mod play;
mod stage;
mod tcp;
mod wire;

use std::collections::BTreeMap;
use std::env;
use std::fmt::Write;

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::history::History;
use crate::judge::{Fault, Tally};
use crate::play::Play;
use crate::stage::{Setup, Stage};

/// So many histories share each wait for the agent.
const BATCH: usize = 16;
/// So many share a pair of labs.
const PER_STAGE: usize = 960;

#[test]
fn flows_that_skip_the_stack_match_the_kernel() {
    compare(0, &Setup { flags: &["--xdp=eth*"], ..Setup::default() });
}

#[test]
fn flows_through_the_stack_match_the_kernel() {
    compare(1, &Setup { flags: &["--forward=stack"], ..Setup::default() });
}

#[test]
fn flows_that_compete_for_two_ports_match_the_kernel() {
    compare(2, &Setup { no_firewall: true, ports: Some(61_000..=61_001), ..Setup::default() });
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

fn compare(number: u64, setup: &Setup) {
    let first = setting("WEIR_FIRST_HISTORY").unwrap_or(number * 1_000_000);
    let seeds = first..first + setting("WEIR_HISTORIES").unwrap_or(160);
    let repeats = 0..setting("WEIR_REPEATS").unwrap_or(1);
    let seeds: Vec<_> = repeats.flat_map(|_| seeds.clone()).collect();
    let mut tally = Tally::default();
    for seeds in seeds.chunks(PER_STAGE) {
        let mut stage = Stage::new(setup);
        let mut failed = BTreeMap::<_, Vec<Play>>::new();
        for play in play_all(&mut stage, seeds.iter().map(|&seed| History::new(seed)).collect()) {
            tally.add(&play.tally);
            if let Some(fault) = play.fault {
                failed.entry((fault, play.site.history.protocol)).or_default().push(play);
            }
        }
        let mut report = String::new();
        for ((fault, _), plays) in failed {
            let seeds: Vec<_> = plays.iter().map(|play| play.site.history.seed).collect();
            let first = plays.into_iter().min_by_key(|play| play.taken).expect("one failed");
            let shortest = describe(&shrink(&mut stage, first, fault));
            writeln!(report, "\n{fault:?}, with the seeds {seeds:?}. Shortened, {shortest}")
                .unwrap();
        }
        assert!(report.is_empty(), "weir differs from the kernel under {setup:?}:\n{report}");
    }
    println!("{} histories: {tally:?}", seeds.len());
    assert!(tally.agreed >= 2 * seeds.len(), "too little got through to compare: {tally:?}");
}

fn play_all(stage: &mut Stage, histories: Vec<History>) -> Vec<Play> {
    let mut plays = Vec::new();
    for history in histories {
        let site = stage.site(history);
        plays.push(Play::new(stage, site));
    }
    for batch in plays.chunks_mut(BATCH) {
        while !batch.iter().all(Play::is_over) {
            stage.deploy(&batch.iter().map(|play| &play.site).collect::<Vec<_>>());
            on_one_cpu(|| batch.iter_mut().for_each(|play| play.advance(stage)));
        }
    }
    plays
}

/// Each CPU has its own queue of received packets, so only those sent from one stay in order.
fn on_one_cpu(work: impl FnOnce()) {
    let thread = Pid::from_raw(0);
    let (all, mut one) = (nix::sched::sched_getaffinity(thread).unwrap(), CpuSet::new());
    one.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(thread, &one).unwrap();
    work();
    sched_setaffinity(thread, &all).unwrap();
}

/// Leaves steps out for as long as the same fault remains.
fn shrink(stage: &mut Stage, mut best: Play, fault: Fault) -> Play {
    let mut length = best.taken.div_ceil(4);
    for _ in 0..40 {
        best.site.history.steps.truncate(best.taken);
        let plays = play_all(stage, best.site.history.shortened(length));
        match plays.into_iter().filter(|play| play.fault == Some(fault)).min_by_key(|it| it.taken) {
            Some(shorter) => best = shorter,
            None if length == 1 => break,
            None => length /= 2,
        }
    }
    best
}

fn describe(play: &Play) -> String {
    let History { seed, local, options, endpoints, sockets, .. } = &play.site.history;
    let mut text =
        format!("seed {seed}: endpoints {endpoints:?}, Local {local}, TCP options {options}\n");
    for (index, (socket, seat)) in sockets.iter().zip(&play.clients).enumerate() {
        if play.transcript.contains(&format!("socket {index}")) {
            writeln!(text, "socket {index} is {seat}, by {:?}", socket.via).unwrap();
        }
    }
    text + &play.transcript
}
