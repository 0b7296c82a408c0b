//! Prints what making aya's loader costs this process, before it has loaded anything.

use std::time::Instant;

use anyhow::{Context, Result};

/// The most memory that has been resident, in KiB.
fn peak() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

fn main() -> Result<()> {
    let (before, started) = (peak()?, Instant::now());
    aya::EbpfLoader::new().btf(None);
    println!("{:.0?}, and {} KiB more at the peak", started.elapsed(), peak()? - before);
    Ok(())
}
