//! `weir init`: the privileged init container's work.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use tracing::{info, warn};

use crate::config::{Flags, Settings};
use crate::migrate::{Tuning, mount_bpffs};

#[derive(clap::Args)]
#[command(
    after_help = "It takes the flags of `weir run`, and reads --config, --pin-dir and --conntrack-*.

Example:
  weir init --config=/var/lib/kube-proxy/config.conf"
)]
pub struct Args {
    /// Where the BPF file system belongs [default: the parent of --pin-dir]
    #[arg(long, value_name = "DIR")]
    bpffs: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    prepare(&args.flags.load()?.settings, args.bpffs.as_deref())
}

pub fn prepare(settings: &Settings, bpffs: Option<&Path>) -> Result<ExitCode> {
    let bpffs = bpffs.or(settings.pin_dir.parent()).context("--pin-dir has no parent")?;
    if mount_bpffs(bpffs)? {
        info!("mounted the BPF file system on {}", bpffs.display());
    }
    let Some(tunings) = Tuning::for_conntrack(&settings.conntrack) else {
        warn!("cannot load nf_conntrack, so its settings stay; list it in /etc/modules-load.d");
        return Ok(ExitCode::SUCCESS);
    };
    for tuning in tunings {
        // weir works without them, and a node that is itself a container may not set them all.
        match tuning.apply() {
            Ok(()) => info!("set {} to {}", tuning.path.display(), tuning.value),
            Err(error) => warn!("{error:#}"),
        }
    }
    Ok(ExitCode::SUCCESS)
}
