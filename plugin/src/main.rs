//! `kubectl weir`: runs weir's commands on every node through `kubectl exec`, and merges the answers.
//!
//! It drives the user's own kubectl, so that flags, kubeconfigs and credential plugins behave as
//! they do there. Nodes may run any version of weir, so unknown and missing fields are no error.

mod ask;
mod cluster;
mod duration;
mod exit;
mod explain;
mod findings;
mod kubectl;
mod output;
mod report;
mod signals;
mod status;
mod trace;
mod unanswered;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::cluster::Cluster;
use crate::exit::Exit;
use crate::output::Format;
use crate::signals::{Interrupted, Signals};

/// Ask weir on every node, and merge the answers.
#[derive(Parser)]
#[command(bin_name = "kubectl weir", version, max_term_width = 100, after_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The namespace of the Service [default: any]
    #[arg(short, long, global = true, display_order = 100)]
    namespace: Option<String>,
    /// Accepted out of habit: without -n, every namespace is searched
    #[arg(short = 'A', long, global = true, hide = true)]
    all_namespaces: bool,
    /// The form of the output
    #[arg(short, long, global = true, display_order = 100, value_name = "FORMAT")]
    #[arg(value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Subcommand)]
enum Command {
    /// Say which nodes are well, and what is wrong on the others
    Status(status::Args),
    /// Say what happens to a Service's traffic, and where nodes differ
    Explain(explain::Args),
    /// Show the decisions of all nodes as they make them
    Trace(trace::Args),
    /// Gather the nodes' reports into one archive
    Report(report::Args),
}

impl Cli {
    async fn run(&self) -> Result<Exit> {
        let Self { cluster, output, .. } = self;
        let namespace = self.namespace.as_deref().filter(|_| !self.all_namespaces);
        let mut signals = Signals::new()?;
        match &self.command {
            Command::Status(args) => signals.cancel(status::run(args, cluster, *output)).await?,
            Command::Explain(args) => {
                signals.cancel(explain::run(args, namespace, cluster, *output)).await?
            }
            Command::Report(args) => {
                signals.cancel(report::run(args, namespace, cluster, *output)).await?
            }
            Command::Trace(args) => trace::run(args, namespace, cluster, *output, signals).await,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    let exit = cli.run().await.unwrap_or_else(|error| {
        if error.is::<Interrupted>() {
            return Exit::Interrupted;
        }
        cli.output.print_error(&error);
        Exit::Failed
    });
    ExitCode::from(exit as u8)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_commands_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
