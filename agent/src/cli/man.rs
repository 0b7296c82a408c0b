//! `weir man`: the man pages.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_mangen::Man;

use super::output::print_verbatim;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weir man flows | man -l -
  weir man --dir /usr/local/share/man/man1")]
pub struct Args {
    /// The command whose page to print; by default weir's own
    command: Option<String>,
    /// Write every page into this directory instead
    #[arg(long, value_name = "DIR", conflicts_with = "command")]
    dir: Option<PathBuf>,
}

pub fn run(args: &Args, weir: clap::Command) -> Result<ExitCode> {
    let mut weir = weir.disable_help_subcommand(true);
    if let Some(dir) = &args.dir {
        let written = fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(weir, dir));
        written.with_context(|| format!("cannot write the pages into {}", dir.display()))?;
        return Ok(ExitCode::SUCCESS);
    }
    weir.build();
    let command = match &args.command {
        Some(name) => {
            weir.find_subcommand(name).with_context(|| format!("weir has no command {name}"))?
        }
        None => &weir,
    };
    let mut page = Vec::new();
    Man::new(command.clone()).render(&mut page)?;
    print_verbatim(&page)?;
    Ok(ExitCode::SUCCESS)
}
