//! Measures weir beside kube-proxy, and beside the limit. `docs/performance.md` has the method.

mod bare;
mod contender;
mod cores;
mod fleet;
mod maps;
mod measure;
mod parts;
mod plot;
mod report;
mod results;
mod targets;
mod wire;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{ValueEnum, value_parser};
use indicatif::ProgressBar;
use serde_json::json;
use weir_lab::progress;

use self::parts::Part;
use self::results::Results;

/// A part's share of the progress bar.
const STEPS: usize = 100;

#[derive(clap::Args)]
pub struct Options {
    /// Take fewer samples, with fewer Services
    #[arg(long)]
    quick: bool,
    /// Run only these parts
    #[arg(long, value_name = "PART,...", value_delimiter = ',')]
    only: Vec<Part>,
    /// How many samples to take of each figure that is quick to measure
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=30))]
    rounds: Option<u8>,
    /// How many cold starts to measure at each size
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    starts: Option<u8>,
    /// The numbers of Services for the parts `cluster` and `growth`
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = value_parser!(u32).range(2..=200_000))]
    services: Vec<u32>,
    /// Leave kube-proxy out above so many Services, where it takes minutes to start
    #[arg(long, value_name = "N", default_value_t = 2000)]
    kube_proxy_limit: u32,
    /// Print the tables as Markdown
    #[arg(long)]
    markdown: bool,
    /// Write every sample to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write plots of cost against the number of Services to this folder
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
}

/// How much is measured.
#[derive(Clone)]
struct Effort {
    rounds: usize,
    starts: usize,
    /// Of each kind, after each start.
    changes: usize,
    idle: Duration,
    /// These four are for one sample. All rounds' new flows must fit one backend's source ports.
    packets: usize,
    new_flows: usize,
    exchanges: usize,
    bulk_bytes: usize,
    collected_flows: u32,
    cluster_sizes: Vec<u32>,
    largest_for_kube_proxy: u32,
    manifest_sizes: Vec<u32>,
}

impl Options {
    fn effort(&self) -> Effort {
        let either = |quick, full| if self.quick { quick } else { full };
        let sizes = |quick: &[u32], full: &[u32]| {
            let usual = if self.quick { quick } else { full };
            let mut sizes = if self.services.is_empty() { usual } else { &self.services }.to_vec();
            sizes.sort_unstable();
            sizes.dedup();
            sizes
        };
        let rounds = self.rounds.map_or(either(5, 15), usize::from);
        Effort {
            rounds,
            starts: self.starts.map_or(either(1, 3), usize::from),
            changes: either(4, 12),
            idle: Duration::from_secs(if self.quick { 1 } else { 3 }),
            packets: either(16_000, 32_000),
            new_flows: (12_000 / rounds).min(2000),
            exchanges: either(4000, 8000),
            bulk_bytes: either(16, 32) << 20,
            collected_flows: if self.quick { 100_000 } else { 1_000_000 },
            cluster_sizes: sizes(&[100, 500], &[100, 500, 2000, 10_000]),
            largest_for_kube_proxy: self.kube_proxy_limit,
            manifest_sizes: sizes(&[10, 1000, 10_000], &[10, 1000, 10_000, 100_000]),
        }
    }
}

/// One part, while it is measured.
struct Run {
    effort: Effort,
    results: Results,
    part: Part,
    bar: ProgressBar,
    first_step: usize,
}

impl Run {
    fn show(&self, done: usize, of: usize, activity: &str) {
        self.bar.set_position((self.first_step + STEPS * done / of) as u64);
        self.bar.set_message(format!("{:?}: {activity}", self.part));
    }

    /// Samples each entrant once a round, in an order that shifts, so that all meet the same noise.
    fn interleave<T>(&mut self, entrants: &[T], mut sample: impl FnMut(&mut Results, &T)) {
        for round in 0..self.effort.rounds {
            self.show(round, self.effort.rounds, &format!("round {}", round + 1));
            for entrant in entrants.iter().cycle().skip(round).take(entrants.len()) {
                sample(&mut self.results, entrant);
            }
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let parts = if options.only.is_empty() { Part::value_variants() } else { &options.only };
    let (machine, mut all) = (report::machine(), BTreeMap::new());
    let save = |all: &BTreeMap<Part, Results>| {
        let Some(path) = &options.json else { return Ok(()) };
        fs::write(path, format!("{:#}\n", json!({"machine": machine, "parts": all})))
            .with_context(|| format!("cannot write {}", path.display()))
    };
    // A bad path must not come to light only after minutes of measuring.
    save(&all)?;
    if let Some(folder) = &options.plots {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    println!("{machine}. Each figure is a median, with its quartiles.");
    let bar = progress::bar((STEPS * parts.len()) as u64);
    for (index, &part) in parts.iter().enumerate() {
        let (effort, results) = (options.effort(), Results::default());
        let mut run = Run { effort, results, part, bar: bar.clone(), first_step: STEPS * index };
        run.show(0, 1, "setting up");
        part.measure(&mut run);
        let tables = report::tables(&run.results, options.markdown);
        bar.suspend(|| println!("\n## {part:?}\n\n{tables}"));
        if let Some(folder) = &options.plots {
            plot::write_all(&run.results, folder)?;
        }
        all.insert(part, run.results);
        save(&all)?;
    }
    bar.finish_and_clear();
    Ok(())
}
