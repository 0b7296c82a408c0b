//! `kubectl weir explain`: what the nodes do with some traffic, and where they differ.

mod endpoints;
mod paths;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::paths::{Comparison, Path};
use crate::ask::{Answers, Document, ParallelFlag, Question, flag};
use crate::cluster::Cluster;
use crate::duration;
use crate::exit::Exit;
use crate::findings::{self, Finding, Shared};
use crate::output::{Format, Page, Render, plural};

#[derive(clap::Args)]
#[command(after_help = "\
Nodes are compared by their findings and their routes, not by their figures. A difference alone is
no error: a Local traffic policy asks for one.

Examples:
  kubectl weir explain web -n shop
  kubectl weir explain 192.0.2.10:443 --from 198.51.100.7")]
pub struct Args {
    /// A Service as [NAMESPACE/]NAME[:PORT], or an address as IP[:PORT[/PROTOCOL]]
    #[arg(value_name = "SERVICE|ADDRESS")]
    subject: String,
    /// The client's address
    #[arg(long, value_name = "IP")]
    from: Option<IpAddr>,
    /// Only this port of the Service
    #[arg(long, value_name = "NAME|NUMBER")]
    port: Option<String>,
    /// Cut no list short
    #[arg(long)]
    all: bool,
    /// How long each node may take
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    limit: ParallelFlag,
}

pub async fn run(
    args: &Args,
    namespace: Option<&str>,
    cluster: &Cluster,
    format: Format,
) -> Result<Exit> {
    let mut arguments = vec!["explain".into(), "--output=json".into()];
    arguments.extend(flag("namespace", namespace));
    arguments.extend(flag("from", args.from));
    arguments.extend(flag("port", args.port.as_ref()));
    arguments.extend(args.all.then(|| "--all".into()));
    arguments.extend(["--".into(), args.subject.clone()]);
    let question = Question { arguments, parallel: args.limit.parallel, timeout: args.timeout };
    let answers = question.ask_all(cluster, format).await?;
    let merged = ClusterExplanation::of(&args.subject, &answers);
    if args.all && format == Format::Text { Format::Wide } else { format }.print(&merged)?;
    Ok(answers.exit(merged.findings.iter().any(|shared| shared.finding.is_error())))
}

/// What `weir explain` says.
#[derive(Deserialize)]
struct Explanation {
    subject: String,
    #[serde(default)]
    findings: Vec<Finding>,
    #[serde(default)]
    paths: Vec<Path>,
    #[serde(default)]
    endpoints: Vec<Value>,
}

#[derive(Serialize)]
struct ClusterExplanation<'a> {
    subject: &'a str,
    /// Whether a finding or a route is not the same on all the nodes that answered.
    differs: bool,
    findings: Vec<Shared<'a>>,
    paths: Vec<Comparison<'a>>,
    #[serde(flatten)]
    answers: &'a Answers<Document<Explanation>>,
}

impl<'a> ClusterExplanation<'a> {
    fn of(asked: &'a str, answers: &'a Answers<Document<Explanation>>) -> Self {
        let nodes = || answers.answered.iter().map(|(agent, it)| (&*agent.node, &it.fields));
        let findings = findings::merge(nodes().map(|(node, it)| (node, &*it.findings)));
        let paths = paths::compare(nodes().map(|(node, it)| (node, &*it.paths)));
        let differs = findings.iter().any(|shared| shared.nodes.len() < answers.answered.len())
            || paths.iter().any(Comparison::differs);
        let subject = nodes().next().map_or(asked, |(_, it)| &it.subject);
        Self { subject, differs, findings, paths, answers }
    }
}

impl Render for ClusterExplanation<'_> {
    const KIND: &'static str = "ClusterExplanation";

    fn render(&self, page: &mut Page) {
        let answered = &self.answers.answered;
        let (subject, nodes) = (self.subject, plural(answered.len(), "node"));
        match &answered[..] {
            [] => {}
            [(agent, _)] => page.line(format!("{subject} on {}.", agent.node)),
            _ if self.differs => page.line(format!("{subject} differs among {nodes}.")),
            _ => page.line(format!("{subject} is the same on {nodes}.")),
        }
        findings::render(&self.findings, answered.len(), page);
        paths::render(&self.paths, subject, answered.len(), page);
        endpoints::render(
            answered.iter().map(|(it, said)| (&*it.node, &*said.fields.endpoints)),
            page,
        );
        self.answers.render_unanswered(page);
    }
}
