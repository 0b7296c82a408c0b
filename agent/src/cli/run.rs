//! `weir run`: the agent.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, process, thread};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracing::{debug, info, warn};

use crate::config::{Additions, FileWatch, Flags, parse_bool};
use crate::logging;

const EXAMPLES: &str = "\
kube-proxy's other flags are accepted and ignored.

Examples:
  weir run --config=/var/lib/kube-proxy/config.conf --hostname-override=node-1
  weir run --kubeconfig=/etc/kubernetes/proxy.conf --cluster-cidr=10.244.0.0/16 --xdp='eth*'
  weir run --manifests=services.yaml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten, next_help_heading = "Instead of running")]
    instead: Instead,
}

#[derive(clap::Args)]
struct Instead {
    /// Write kube-proxy's options, as they stand, to a configuration file
    #[arg(long, value_name = "FILE")]
    write_config_to: Option<PathBuf>,
    /// Do what `weir cleanup` does
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse_bool)]
    cleanup: Option<bool>,
    /// Do what `weir init` does
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse_bool)]
    init_only: Option<bool>,
    /// Print the version
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = version_wanted)]
    version: Option<bool>,
}

fn version_wanted(text: &str) -> Result<bool, &'static str> {
    if text == "raw" { Ok(true) } else { parse_bool(text) }
}

pub fn run(Args { flags, instead }: &Args, command_line: Vec<OsString>) -> Result<ExitCode> {
    if instead.version == Some(true) {
        println!("weir {}", env!("CARGO_PKG_VERSION"));
        return Ok(ExitCode::SUCCESS);
    }
    // Watching begins before reading, so that no write falls between the two.
    let watch = flags.config_file().map(|path| (path, FileWatch::new(path)));
    let loaded = flags.load()?;
    logging::init(loaded.settings.log);
    for warning in &loaded.warnings {
        warn!("{warning}");
    }
    if let Some(path) = &instead.write_config_to {
        fs::write(path, loaded.to_yaml()?)
            .with_context(|| format!("cannot write {}", path.display()))?;
        return Ok(ExitCode::SUCCESS);
    }

    let settings = loaded.settings;
    if instead.cleanup == Some(true) {
        return super::cleanup::remove(&settings.pin_dir);
    }
    if instead.init_only == Some(true) {
        return super::init::prepare(&settings, None);
    }
    let [shared, extra] = [settings.http.metrics, loaded.additions.extra_metrics_bind_address];
    ensure!(
        shared.zip(extra).is_none_or(|(shared, extra)| shared.port() != extra.port()),
        "--extra-metrics-bind-address needs another port than --metrics-bind-address"
    );
    let (node, mode) = (&settings.node_name, settings.mode.name());
    info!(version = env!("CARGO_PKG_VERSION"), node, mode, "weir is starting");
    if !loaded.ignored.is_empty() {
        info!("ignored, as the agent has no use for them: {}", loaded.ignored.join(", "));
    }
    match watch {
        Some((path, Ok(watch))) => exit_on_change(path, watch)?,
        Some((path, Err(error))) => warn!("cannot watch {} for changes: {error}", path.display()),
        None => {}
    }
    prepare_process(settings.oom_score_adj);
    crate::run::run_with(settings, Additions { command_line, ..loaded.additions })?;
    Ok(ExitCode::SUCCESS)
}

/// The agent may end at any moment without harm to traffic, so it just exits.
fn exit_on_change(path: &Path, watch: FileWatch) -> Result<()> {
    let reason = format!("{} has changed; exiting, to be restarted with it", path.display());
    thread::Builder::new().name("weir-config".into()).spawn(move || {
        if watch.changed() == Ok(true) {
            logging::fatal(&anyhow!(reason));
            process::exit(1);
        }
    })?;
    Ok(())
}

fn prepare_process(oom_score_adj: i32) {
    // Lowering it takes CAP_SYS_RESOURCE. The kubelet does the same for a node-critical pod.
    if let Err(error) = fs::write("/proc/self/oom_score_adj", oom_score_adj.to_string()) {
        debug!("cannot set oom_score_adj: {error}");
    }
    // Each health-check port and each hook holds a descriptor.
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        warn!("cannot raise the limit on open files: {error}");
    }
}
