//! `weir completion`: a shell's completions.

use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;

use super::output::print_verbatim;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(weir completion bash)
  weir completion zsh > \"${fpath[1]}/_weir\"
  weir completion fish > ~/.config/fish/completions/weir.fish")]
pub struct Args {
    #[arg(value_enum)]
    shell: Shell,
}

pub fn run(args: &Args, mut weir: clap::Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut weir, "weir", &mut script);
    print_verbatim(&script)?;
    Ok(ExitCode::SUCCESS)
}
