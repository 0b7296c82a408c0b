//! The differential test: kube-proxy and weir serve the same generated Services, and must be
//! indistinguishable to every client.

mod arena;
mod case;
mod known;
mod objects;
mod prober;
mod question;
mod setup;
mod shrink;
mod trial;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use weir_lab::{Part, progress};

use self::arena::{Arena, Difference};
use self::case::Case;
use self::setup::Setup;
use self::shrink::Witness;

/// So many seeds in a row share a setup, and are played side by side.
const BATCH: u64 = 8;
/// How many of a seed's differences are printed without `--verbose`.
const SHOWN: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// How many cases to generate
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..))]
    seeds: u32,
    /// The seed of the first case
    #[arg(long, value_name = "SEED", default_value_t = 0)]
    first: u32,
    /// Run every case beside these, and not beside those that its seed picks
    #[arg(long, value_name = "PART", value_delimiter = ',')]
    beside: Vec<Part>,
    /// A flag for weir alone, such as one that makes it differ; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    weir_flag: Vec<String>,
    /// Do not shrink the first difference to a small case
    #[arg(long)]
    no_shrink: bool,
    /// Print every difference, with its case
    #[arg(long, short)]
    verbose: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let seeds: Vec<_> = (u64::from(options.first)..).take(options.seeds as usize).collect();
    let bar = progress::bar(options.seeds.into());
    let arena = Arena::new(&options.weir_flag);
    let (mut questions, mut differing, mut known) = (0, 0, BTreeMap::<_, usize>::new());
    let mut first = None;
    for batch in seeds.chunk_by(|one, next| one / BATCH == next / BATCH) {
        let setup = Setup::generate(batch[0] / BATCH, &options.beside);
        bar.set_message(setup.to_string());
        let cases: Vec<_> = batch.iter().map(|&seed| Case::generate(seed)).collect();
        let findings = arena.play(&setup, &cases, None);
        questions += findings.questions;
        for (name, count) in findings.known {
            *known.entry(name).or_default() += count;
        }
        for (index, case) in cases.into_iter().enumerate() {
            let own: Vec<_> = findings.differences.iter().filter(|it| it.case == index).collect();
            let Some(&Difference { question, ref verdict, .. }) = own.first().copied() else {
                continue;
            };
            differing += 1;
            bar.suspend(|| print(batch[index], &setup, &case, &own, options.verbose));
            let witness =
                Witness { setup: setup.clone(), case, question, verdict: verdict.clone() };
            first.get_or_insert((batch[index], witness));
        }
        bar.inc(batch.len() as u64);
    }
    bar.finish_and_clear();
    println!("{} seeds, {questions} questions, {differing} seeds differ", seeds.len());
    for (name, count) in known {
        println!("known difference, seen {count} times: {name}");
    }
    let Some((seed, mut witness)) = first else { return Ok(()) };
    if !options.no_shrink {
        let before = witness.case.changes.len();
        eprintln!("shrinking seed {seed}...");
        witness.shrink(&arena);
        println!("seed {seed}, shrunk from {before} edits to {}:", witness.case.changes.len());
        println!("{witness}");
    }
    bail!("weir differs from kube-proxy; `--first {seed} --seeds 1` repeats the first case")
}

fn print(seed: u64, setup: &Setup, case: &Case, differences: &[&Difference], verbose: bool) {
    println!("seed {seed} has {} differences ({setup})", differences.len());
    if verbose {
        print!("{case}");
    }
    let shown = if verbose { differences.len() } else { SHOWN };
    for Difference { question, verdict, .. } in differences.iter().take(shown) {
        println!("  {question}: {verdict}");
    }
}
