//! `weir cleanup`: takes weir off a node.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::config::{NodeFlags, Settings, duration};
use crate::dataplane;
use crate::k8s::Rollout;
use crate::migrate::{Drain, cancel_drain};

#[derive(clap::Args)]
#[command(after_help = "\
Without --drain, connections that weir translates break at once, and the agent must be stopped first.

Examples:
  weir cleanup --drain --timeout=10m
  weir cleanup
  weir cleanup --pin-dir /run/bpf/weir")]
pub struct Args {
    /// First hand the node to kube-proxy, and wait for weir's flows to end
    #[arg(long)]
    drain: bool,
    /// How long the drain may take; flows that are still open then are cut
    #[arg(long, value_name = "DURATION", default_value = "1h", requires = "drain")]
    #[arg(value_parser = duration::parse)]
    timeout: Duration,
    /// Remove weir at the timeout even if kube-proxy has not synced
    #[arg(long, requires = "drain")]
    force: bool,
    /// Undo an unfinished drain, and remove nothing
    #[arg(long, conflicts_with = "drain")]
    cancel_drain: bool,
    /// Refuse unless the API server of --config says that this DaemonSet does not exist
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "cancel_drain")]
    unless_daemonset: Option<String>,
    #[command(flatten)]
    node: NodeFlags,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (pin_dir, timeout, force) = (&args.node.pins.pin_dir, args.timeout, args.force);
    if args.cancel_drain {
        return cancel_drain(pin_dir).map(|()| ExitCode::SUCCESS);
    }
    if let Some(daemonset) = &args.unless_daemonset {
        ensure_absent(daemonset, args.node.config.as_deref().unwrap_or_default())?;
    }
    if args.drain {
        Drain { pin_dir, metrics_address: args.node.metrics_address()?, timeout, force }.run()?;
    }
    remove(pin_dir)
}

fn ensure_absent(daemonset: &str, config: &str) -> anyhow::Result<()> {
    let (namespace, name) = (daemonset.split_once('/'))
        .filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty())
        .context("--unless-daemonset takes NAMESPACE/NAME")?;
    let rollout = Rollout::new(&Settings::from_flags(["--config", config])?.api, namespace, name)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let exists = (runtime.block_on(rollout.exists())).with_context(|| {
        format!("nothing was removed: cannot tell whether the DaemonSet {daemonset} exists")
    })?;
    ensure!(!exists, "nothing was removed: the DaemonSet {daemonset} exists; delete it first");
    Ok(())
}

pub fn remove(pin_dir: &Path) -> anyhow::Result<ExitCode> {
    let removed = dataplane::cleanup(pin_dir)?;
    for path in &removed.left {
        tracing::warn!(?path, "left what is not weir's");
    }
    let (hooks, maps, pin_dir) = (removed.hooks, removed.maps, pin_dir.display());
    // The work is done, whether or not anybody reads of it.
    let _ = writeln!(std::io::stdout(), "Removed {hooks} hooks and {maps} maps from {pin_dir}.");
    Ok(ExitCode::SUCCESS)
}
