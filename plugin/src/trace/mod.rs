//! `kubectl weir trace`: the decisions of all nodes, in the order in which they arrive.

mod printer;
mod session;

use std::num::{NonZeroU16, NonZeroU64, NonZeroUsize};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot, watch};

use self::printer::{Message, Printer};
use self::session::Session;
use crate::ask::{self, Answers, Question, flag};
use crate::cluster::Cluster;
use crate::duration;
use crate::exit::Exit;
use crate::output::{Format, plural};
use crate::signals::Signals;

/// How many events may wait for a slow reader. Beyond that, the nodes report what they lose.
const BACKLOG: usize = 1024;

#[derive(clap::Args)]
#[command(after_help = "\
Shows new flows and drops until Ctrl-C, --count or --duration. One trace can run on a node at a
time. With -o json each event is one line.

Examples:
  kubectl weir trace shop/web
  kubectl weir trace --drops --duration 30s --node worker-1,worker-2")]
pub struct Args {
    /// Only this Service
    #[arg(value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    /// Only packets from or to this address, before or after translation
    #[arg(long, value_name = "IP|IP:PORT|CIDR")]
    address: Option<String>,
    /// Only packets from or to this port, before or after translation
    #[arg(long)]
    port: Option<NonZeroU16>,
    /// Only tcp, udp or sctp
    #[arg(long)]
    protocol: Option<String>,
    /// Only what is dropped or refused
    #[arg(long)]
    drops: bool,
    /// Every packet of a flow, in both directions
    #[arg(long, conflicts_with = "drops")]
    packets: bool,
    /// Stop after this many packets, of all nodes together
    #[arg(short, long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// Stop after this long. The nodes do so even if the connection is lost
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration::parse)]
    duration: Duration,
    /// How long each node may take to answer, and to stop
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = duration::parse)]
    timeout: Duration,
    /// The most nodes to trace; each takes a kubectl of its own
    #[arg(long, value_name = "N", default_value = "50")]
    max_nodes: NonZeroUsize,
}

impl Args {
    fn for_agents(&self, namespace: Option<&str>) -> Vec<String> {
        let mut arguments = vec!["trace".into(), "--output=json".into()];
        let flags = [
            flag("namespace", namespace),
            flag("address", self.address.as_ref()),
            flag("port", self.port),
            flag("protocol", self.protocol.as_ref()),
            flag("count", self.count),
            flag("duration", Some(duration::format(self.duration))),
            self.drops.then(|| "--drops".into()),
            self.packets.then(|| "--packets".into()),
        ];
        arguments.extend(flags.into_iter().flatten());
        arguments.extend(self.service.iter().flat_map(|name| ["--".into(), name.clone()]));
        arguments
    }
}

pub async fn run(
    args: &Args,
    namespace: Option<&str>,
    cluster: &Cluster,
    format: Format,
    mut signals: Signals,
) -> Result<Exit> {
    let Answers { answered, unanswered, warnings } =
        signals.cancel(roll_call(args, cluster, format)).await??;
    let agents: Vec<_> = answered.into_iter().map(|(agent, ())| agent).collect();
    let printer = Printer::new(format, &agents, args.count);
    printer.unanswered(&unanswered, &warnings)?;
    if agents.is_empty() {
        return Ok(Exit::Failed);
    }
    let (nodes, limit) = (plural(agents.len(), "node"), duration::format(args.duration));
    format.remark(&format!("Tracing {nodes} for {limit}; press Ctrl-C to stop."));

    let (events, inbox) = mpsc::channel(BACKLOG);
    let stop = watch::Sender::new(false);
    let printing = print_aside(printer, inbox, stop.clone())?;
    let session = Session {
        kubectl: &cluster.kubectl,
        arguments: args.for_agents(namespace),
        count: args.count,
        duration: args.duration,
        timeout: args.timeout,
        events,
        stop: stop.subscribe(),
    };
    let trace = async {
        let traced = join_all(agents.iter().map(|agent| session.trace(agent))).await;
        drop(session);
        printing.await.context("the output's thread has failed")??;
        let failed = traced.iter().filter(|succeeded| !**succeeded).count();
        Ok(Exit::of(agents.len() - failed, unanswered.len() + failed, false))
    };
    let second_signal = async {
        signals.next().await;
        stop.send_replace(true);
        signals.next().await;
    };
    tokio::select! {
        exit = trace => exit,
        () = second_signal => Ok(Exit::Interrupted),
    }
}

/// Finds the nodes that answer. A trace cannot tell: it may rightly have nothing to say.
async fn roll_call(args: &Args, cluster: &Cluster, format: Format) -> Result<Answers<()>> {
    let fleet = cluster.find(format).await?;
    let (count, most) = (fleet.agents.len(), args.max_nodes);
    ensure!(
        count <= most.get(),
        "{count} nodes are too many to trace at once; choose {most} with --node or --selector, \
         or raise --max-nodes"
    );
    let question =
        Question { arguments: vec!["--version".into()], parallel: most, timeout: args.timeout };
    Ok(question.ask(&cluster.kubectl, fleet, format, ask::succeeded).await)
}

/// On a thread of its own, so that the nodes can be stopped while a pager keeps it waiting.
fn print_aside(
    printer: Printer,
    inbox: mpsc::Receiver<Message>,
    stop: watch::Sender<bool>,
) -> Result<oneshot::Receiver<Result<()>>> {
    let (done, outcome) = oneshot::channel();
    let print = move || {
        let result = printer.print_all(inbox, || _ = stop.send_replace(true));
        stop.send_replace(true);
        _ = done.send(result);
    };
    thread::Builder::new().spawn(print).context("cannot start a thread")?;
    Ok(outcome)
}
