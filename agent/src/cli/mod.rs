//! The command line: one file for each command.

mod agent_flags;
mod cleanup;
mod cluster;
mod completion;
mod explain;
mod flows;
mod init;
#[cfg(test)]
mod interface;
mod man;
mod migrate;
pub mod output;
mod preflight;
mod probe;
mod report;
mod run;
mod services;
mod status;
pub mod target;
mod trace;
mod verify;
mod wait;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::output::Format;
use crate::config::LogSettings;
use crate::logging;

/// A replacement for kube-proxy in eBPF.
#[derive(Parser)]
#[command(
    name = "weir",
    version,
    max_term_width = 100,
    after_help = "Flags without a command mean `weir run`, as does the name kube-proxy."
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the cluster's Services on this node
    Run(Box<run::Args>),
    /// Say whether this node is well, and what to do if it is not
    Status(status::Args),
    /// List the programmed Services, with their frontends, backends and counters
    #[command(aliases = ["service", "svc"])]
    Services(services::Args),
    /// List the live flows, or delete some
    Flows(flows::Args),
    /// Say what happens to a Service's traffic on this node, and why
    Explain(Box<explain::Args>),
    /// Show the programs' decisions as they make them
    Trace(trace::Args),
    /// Check that the maps match the cluster
    Verify(Box<verify::Args>),
    /// Check whether weir will work on this node
    Preflight(Box<preflight::Args>),
    /// Gather the other commands' output into one archive for a bug report
    Report(report::Args),
    /// Detach weir's programs from this node and remove its pinned state
    Cleanup(cleanup::Args),
    /// Mount the BPF file system, and apply kube-proxy's conntrack settings
    Init(Box<init::Args>),
    /// Remove what a stopped kube-proxy has left, without cutting its flows
    Migrate(migrate::Args),
    /// Ask an agent whether it is ready or alive, for the kubelet's probes
    Probe(probe::Args),
    /// Print a shell's completions
    Completion(completion::Args),
    /// Print or install the man pages
    Man(man::Args),
    /// Keep a container of the chart alive
    #[command(hide = true)]
    Wait(Box<wait::Args>),
}

impl Command {
    fn run(self, flags: Vec<OsString>) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => run::run(&args, flags),
            Self::Status(args) => status::run(&args),
            Self::Services(args) => services::run(&args),
            Self::Flows(args) => flows::run(&args),
            Self::Explain(args) => explain::run(&args),
            Self::Trace(args) => trace::run(&args),
            Self::Verify(args) => verify::run(&args),
            Self::Preflight(args) => preflight::run(&args),
            Self::Report(args) => report::run(&args),
            Self::Cleanup(args) => cleanup::run(&args),
            Self::Init(args) => init::run(&args),
            Self::Migrate(args) => migrate::run(&args),
            Self::Probe(args) => probe::run(&args),
            Self::Completion(args) => completion::run(&args, Cli::command()),
            Self::Man(args) => man::run(&args, Cli::command()),
            Self::Wait(args) => wait::run(&args),
        }
    }
}

pub fn main() -> ExitCode {
    let mut words = as_kube_proxy(std::env::args_os().collect());
    let mut matches = Cli::command().get_matches_from(&words);
    if let Some((name, given)) = matches.subcommand() {
        let format = given.try_get_one::<Format>("output").ok().flatten();
        if matches!(format, Some(Format::Json | Format::Yaml)) {
            output::keep_remarks_back();
        } else if name != "run" {
            // The agent takes its logging from its settings.
            logging::init(LogSettings::default());
        }
        let is_about_this_node = match name {
            "explain" => !given.contains_id("node"),
            other => matches!(other, "preflight" | "verify"),
        };
        if is_about_this_node && let Some(flags) = agent_flags::inherited(given) {
            words.splice(2..2, flags);
            matches = Cli::command().get_matches_from(&words);
        }
    }
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    cli.command.run(words.split_off(2)).unwrap_or_else(|error| {
        logging::fatal(&error);
        ExitCode::FAILURE
    })
}

/// Makes a command line that was written for kube-proxy one of weir's.
fn as_kube_proxy(mut args: Vec<OsString>) -> Vec<OsString> {
    let named_kube_proxy = args.first().is_some_and(|name| Path::new(name).ends_with("kube-proxy"));
    let only_flags = args.get(1).and_then(|arg| arg.to_str()).is_some_and(|first| {
        first.starts_with('-') && !matches!(first, "-h" | "--help" | "-V" | "--version")
    });
    if named_kube_proxy || only_flags {
        args.insert(1, "run".into());
    }
    // Kubernetes reads `_` in a flag's name as `-`.
    for arg in &mut args {
        if let Some(flag) = arg.to_str().filter(|arg| arg.starts_with("--")) {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            *arg = (name.replace('_', "-") + value).into();
        }
    }
    args
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn kube_proxys_command_lines_mean_run() {
        for (given, meant) in [
            ("/usr/local/bin/kube-proxy", "/usr/local/bin/kube-proxy run"),
            ("kube-proxy --version", "kube-proxy run --version"),
            ("weir --v=2 --config=/a_b", "weir run --v=2 --config=/a_b"),
            ("weir -v 2 --cluster_cidr a_b", "weir run -v 2 --cluster-cidr a_b"),
            ("weir run -v 2", "weir run -v 2"),
            ("weir --help", "weir --help"),
            ("weir", "weir"),
        ] {
            let args = as_kube_proxy(given.split(' ').map(OsString::from).collect());
            assert_eq!(args.join(" ".as_ref()), meant);
        }
    }
}
