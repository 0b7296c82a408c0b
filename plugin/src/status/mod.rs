//! `kubectl weir status`: one row for each node, then the findings.

#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ask::{Answers, Document, ParallelFlag, Question};
use crate::cluster::{Agent, Cluster};
use crate::duration;
use crate::exit::Exit;
use crate::findings::{self, Finding, Shared};
use crate::output::{Format, Page, Render, plural};
use crate::unanswered::{Reason, Unanswered};

const HEAD: [&str; 12] = [
    "NODE",
    "STATUS",
    "AGENT",
    "SYNCED",
    "FLOWS",
    "DROPS",
    "ERRORS",
    "WARNINGS",
    "FORWARD",
    "SOCKET-LB",
    "POD",
    "IMAGE",
];
/// How many columns are shown without `-o wide`.
const NARROW: usize = 8;
const UNKNOWN: &str = "-";

#[derive(clap::Args)]
#[command(after_help = "\
DROPS counts the packets that a node dropped during --sample.

Examples:
  kubectl weir status
  kubectl weir status -l topology.kubernetes.io/zone=a -o wide")]
pub struct Args {
    /// How long to watch the counters, to tell present drops from past ones
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = duration::parse)]
    sample: Duration,
    /// Have the nodes cut no list short
    #[arg(long)]
    all: bool,
    /// How long each node may take, beyond --sample
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    limit: ParallelFlag,
}

pub async fn run(args: &Args, cluster: &Cluster, format: Format) -> Result<Exit> {
    let sample = format!("--sample={}", duration::format(args.sample));
    let mut arguments = vec!["status".into(), "--output=json".into(), sample];
    arguments.extend(args.all.then(|| "--all".into()));
    let question =
        Question { arguments, parallel: args.limit.parallel, timeout: args.timeout + args.sample };
    let answers = question.ask_all(cluster, format).await?;
    format.print(&ClusterStatus::of(&answers))?;
    Ok(exit(&answers))
}

/// What `weir status` says.
#[derive(Deserialize)]
struct Status {
    healthy: bool,
    #[serde(default)]
    findings: Vec<Finding>,
    /// A figure that is missing, or has another form, costs only its cell.
    #[serde(flatten)]
    figures: Value,
}

fn exit(answers: &Answers<Document<Status>>) -> Exit {
    answers.exit(answers.answered.iter().any(|(_, status)| !status.fields.healthy))
}

#[derive(Serialize)]
struct ClusterStatus<'a> {
    /// Every node answered, and is healthy.
    healthy: bool,
    findings: Vec<Shared<'a>>,
    #[serde(flatten)]
    answers: &'a Answers<Document<Status>>,
}

impl<'a> ClusterStatus<'a> {
    fn of(answers: &'a Answers<Document<Status>>) -> Self {
        let nodes = answers.answered.iter();
        let findings =
            findings::merge(nodes.map(|(agent, it)| (&*agent.node, &*it.fields.findings)));
        Self { healthy: exit(answers) == Exit::Well, findings, answers }
    }
}

impl Render for ClusterStatus<'_> {
    const KIND: &'static str = "ClusterStatus";

    fn render(&self, page: &mut Page) {
        let Answers { answered, unanswered, .. } = self.answers;
        let rows = answered.iter().map(|(agent, status)| row(agent, &status.fields));
        let mut rows: Vec<_> = rows.chain(unanswered.iter().map(empty_row)).collect();
        rows.sort();
        page.table(if page.wide { &HEAD } else { &HEAD[..NARROW] }, rows);
        findings::render(&self.findings, answered.len(), page);
        self.answers.render_unanswered(page);

        let healthy = answered.iter().filter(|(_, status)| status.fields.healthy).count();
        page.blank();
        page.line(format!(
            "{}: {healthy} healthy, {} unhealthy, {} without an answer.",
            plural(answered.len() + unanswered.len(), "node"),
            answered.len() - healthy,
            unanswered.len(),
        ));
    }
}

fn row(agent: &Agent, status: &Status) -> [String; HEAD.len()] {
    let figures = &status.figures;
    let list = |name: &str| figures[name].as_array();
    let running = match figures["agent"]["running"].as_bool() {
        Some(true) if figures["draining"] == true => "draining",
        Some(true) => "running",
        Some(false) => "down",
        None => UNKNOWN,
    };
    let synced = figures["syncAgeSeconds"].as_u64().map(|seconds| match seconds {
        ..120 => format!("{seconds}s ago"),
        120..7200 => format!("{}m ago", seconds / 60),
        _ => format!("{}h ago", seconds / 3600),
    });
    let flows = list("maps")
        .and_then(|maps| maps.iter().find(|map| map["name"] == "weir_flows")?["entries"].as_u64());
    let drops = list("dropped").map(|counts| {
        counts.iter().filter_map(|count| count["recent"].as_u64()).fold(0, u64::saturating_add)
    });
    let count = |level: &str| status.findings.iter().filter(|it| it.level == level).count();
    let setting = |name: &str| figures["settings"][name].as_str().unwrap_or(UNKNOWN).into();
    [
        agent.node.clone(),
        if status.healthy { "healthy" } else { "unhealthy" }.into(),
        running.into(),
        synced.unwrap_or_else(|| UNKNOWN.into()),
        flows.map_or_else(|| UNKNOWN.into(), |it| it.to_string()),
        drops.map_or_else(|| UNKNOWN.into(), |it| it.to_string()),
        count("error").to_string(),
        count("warning").to_string(),
        setting("forward"),
        setting("socketLb"),
        agent.pod.clone(),
        agent.image.clone(),
    ]
}

fn empty_row(node: &Unanswered) -> [String; HEAD.len()] {
    HEAD.map(|column| match (column, node.failure.reason) {
        ("NODE", _) => &node.node,
        ("STATUS", Reason::NoPod) => "no-pod",
        ("STATUS", Reason::NotRunning) => "not-running",
        ("STATUS", _) => "no-answer",
        ("POD", _) => node.pod.as_deref().unwrap_or(UNKNOWN),
        _ => UNKNOWN,
    })
    .map(Into::into)
}
