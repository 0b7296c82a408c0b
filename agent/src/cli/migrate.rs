//! `weir migrate`: takes kube-proxy's leftovers off a node that weir serves.

use std::process::ExitCode;
use std::time::Duration;

use crate::config::{NodeFlags, duration};
use crate::migrate::Migration;

#[derive(clap::Args)]
#[command(after_help = "\
It waits for kube-proxy to stop, empties the rules that take new flows, and removes the rest once
the flows that they translated have ended. It is safe to run again.

Examples:
  weir migrate --dry-run
  weir migrate --timeout=10m")]
pub struct Args {
    /// List the steps, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for kube-proxy to stop and for its flows to end
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse)]
    timeout: Duration,
    /// At the timeout, remove the chains even though flows still need them
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    node: NodeFlags,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let &Args { dry_run, timeout, force, ref node } = args;
    let (pin_dir, metrics_address) = (&node.pins.pin_dir, node.metrics_address()?);
    Migration { pin_dir, metrics_address, dry_run, timeout, force }.run()?;
    Ok(ExitCode::SUCCESS)
}
