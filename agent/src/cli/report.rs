//! `weir report`: one archive for a bug report.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::output::remark;
use crate::config::{NodeFlags, duration};
use crate::dataplane::agent_state;
use crate::inspect::report::{Part, Report};

#[derive(clap::Args)]
#[command(after_help = "\
The archive holds an index, the output of status, preflight, services, flows, verify and explain,
a moment of dropped packets, the metrics, and the node's devices and routes. It has no credentials,
but it does name Services and the addresses of clients and pods.

Examples:
  weir report shop/web
  kubectl exec -n kube-system POD -- weir report --file - > report.tar.gz")]
pub struct Args {
    /// The Services or addresses to explain
    #[arg(value_name = "NAMESPACE/NAME|IP:PORT")]
    subjects: Vec<String>,
    /// The archive to make, or - for standard output [default: weir-report-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// How long each of the commands may take
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    node: NodeFlags,
    #[command(
        flatten,
        next_help_heading = "The agent's options, for verify, explain and preflight"
    )]
    agent: AgentFlags,
}

/// Their variables reach the commands through the environment.
#[derive(clap::Args)]
struct AgentFlags {
    /// How to reach the API server
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<OsString>,
    /// The Services' file or folder, in the place of an API server
    #[arg(long, value_name = "PATH")]
    manifests: Option<OsString>,
    /// This node's name
    #[arg(long, value_name = "NAME", alias = "node")]
    hostname_override: Option<OsString>,
    /// The cgroup whose sockets weir serves
    #[arg(long, value_name = "DIR")]
    cgroup_root: Option<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let now = Timestamp::now();
    let folder = format!("weir-report-{}", now.strftime("%Y%m%dT%H%M%SZ"));
    let path = args.file.clone().unwrap_or_else(|| format!("{folder}.tar.gz").into());
    let mut report = Report::new(create(&path)?, folder, now);
    if let Ok(state) = agent_state::read(&args.node.pins.pin_dir) {
        report.name_agent(&state)?;
    }
    // The commands report a broken configuration file themselves.
    let metrics = args.node.metrics_address().ok().flatten();
    for part in parts(args, metrics) {
        report.add_part(&part, args.timeout)?;
    }
    if let Some(address) = metrics {
        report.add_metrics(address)?;
    }
    report.add_network()?;
    report.finish()?.lines().for_each(remark);
    if path != Path::new("-") {
        remark(&format!("Wrote {}.", path.display()));
    }
    Ok(ExitCode::SUCCESS)
}

fn create(path: &Path) -> Result<Box<dyn Write>> {
    if path == Path::new("-") {
        ensure!(
            !io::stdout().is_terminal(),
            "the archive is not for a terminal: redirect it, and run `kubectl exec` without -t"
        );
        return Ok(Box::new(io::stdout()));
    }
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    let advice = || format!("cannot make {} (--file names another place, or -)", path.display());
    Ok(Box::new(file.with_context(advice)?))
}

fn parts(args: &Args, metrics: Option<SocketAddr>) -> Vec<Part> {
    let given = |flags: &[(&str, &Option<OsString>)]| -> Vec<OsString> {
        let pairs = flags.iter().filter_map(|(flag, value)| Some([flag.into(), (*value).clone()?]));
        pairs.flatten().collect()
    };
    // A flag would keep the commands from going by the agent's own.
    let config = args.node.config.clone().map(OsString::from);
    let (agent, config) =
        (&args.agent, config.filter(|it| env::var_os("WEIR_CONFIG").as_ref() != Some(it)));
    let cluster = given(&[
        ("--config", &config),
        ("--kubeconfig", &agent.kubeconfig),
        ("--manifests", &agent.manifests),
        ("--hostname-override", &agent.hostname_override),
    ]);
    let node = given(&[("--config", &config), ("--cgroup-root", &agent.cgroup_root)]);
    let metrics = given(&[("--metrics-bind-address", &metrics.map(|it| it.to_string().into()))]);
    let part = |file: &str, command: &str, more: &[OsString]| {
        let pins = ["--pin-dir".into(), args.node.pins.pin_dir.clone().into()];
        let arguments = command.split(' ').map(OsString::from).chain(pins);
        Part { file: file.into(), arguments: arguments.chain(more.iter().cloned()).collect() }
    };
    let mut parts = vec![
        part("status.txt", "status -o wide --all", &metrics),
        part("status.json", "status -o json", &metrics),
        part("preflight.txt", "preflight -o wide", &node),
        part("services.txt", "services -o wide", &[]),
        part("services.json", "services -o json", &[]),
        part("flows.txt", "flows --foreign -o wide", &[]),
        part("drops.txt", "trace --drops --count=1000 --duration=1s -o wide", &[]),
        part("verify.txt", "verify", &cluster),
    ];
    for (number, subject) in (1..).zip(&args.subjects) {
        let more = [&cluster[..], &["--".into(), subject.into()]].concat();
        parts.push(part(&format!("explain-{number}.txt"), "explain", &more));
    }
    parts
}
