//! `weir verify`: do the maps match the cluster?

use std::collections::HashSet;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use weir_abi::balancing::Balancing;

use super::cluster::{self, ClusterFlags};
use super::output::{OutputFlags, Render, Screen, TextTable, Tone, plural};
use crate::config::Settings;
use crate::dataplane::{Access, Maps};
use crate::inspect::verify::{Contents, Difference, differences};

const EXAMPLES: &str = "\
Exits with 0 if they match, and with 1 if not.

Examples:
  weir verify
  weir verify --kubeconfig /etc/kubernetes/proxy.conf -o json
  weir verify --manifests services.yaml";

/// Far longer than the agent takes over a change.
const SECOND_LOOK: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

#[derive(Serialize)]
struct Verification {
    node: String,
    /// How many the cluster has for this node to serve.
    services: usize,
    differences: Vec<Difference>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let settings = args.cluster.settings()?;
    let mut answer = look(&settings)?;
    // A change that was on its way is no fault, so only an entry that differs twice counts.
    if !answer.differences.is_empty() {
        let earlier = answer.differences.into_iter().map(|one| (one.service, one.entry));
        let earlier: HashSet<_> = earlier.collect();
        thread::sleep(SECOND_LOOK);
        answer = look(&settings)?;
        answer
            .differences
            .retain(|one| earlier.contains(&(one.service.clone(), one.entry.clone())));
    }
    args.output.print(&answer)?;
    Ok(if answer.differences.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn look(settings: &Settings) -> Result<Verification> {
    let maps = Maps::open(&settings.pin_dir, Access::ReadOnly)?;
    let model = cluster::read(settings, Balancing::default(), Some(&maps))?;
    let contents = Contents::read(&maps).context("cannot read the maps")?;
    let views = model.keys().filter_map(|key| model.service(key));
    Ok(Verification {
        node: settings.node_name.clone(),
        services: views.filter(crate::model::ServiceView::is_served).count(),
        differences: differences(&model, &contents),
    })
}

impl Render for Verification {
    const KIND: &'static str = "Verification";

    fn render(&self, screen: &mut Screen) {
        let cluster =
            format!("the cluster ({}, node {})", plural(self.services, "Service"), self.node);
        if self.differences.is_empty() {
            return screen.line(Tone::Good.of(format!("The maps match {cluster}.")));
        }
        let mut table = TextTable::new(["SERVICE", "ENTRY", "STATE", "DETAIL"]);
        for Difference { service, entry, state, detail } in &self.differences {
            let service = service.as_deref().unwrap_or("<none>");
            table.row([service.into(), entry.into(), Tone::Bad.of(state), detail.into()]);
        }
        table.print(screen);
        screen.blank();
        let count = plural(self.differences.len(), "difference");
        screen.line(format!(
            "{count} from {cluster}. `weir status` says whether the agent is behind."
        ));
    }
}
