//! `weir explain`: what happens to some traffic on a node, and why.

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::cluster::{self, ClusterFlags};
use super::output::{Cell, ListFlags, OutputFlags, Render, Screen, TextTable, Tone};
use super::target::NamespaceFlags;
use crate::dataplane::{Access, Maps};
use crate::inspect::Level;
use crate::inspect::explain::{
    Destination, Diagnosis, EndpointLine, Explainer, Explanation, Finding, Path, Site, Usage,
};
use crate::model::ObjectName;
use crate::units::{microseconds, most};

const EXAMPLES: &str = "\
Examples:
  weir explain shop/web
  weir explain shop/web:https --all
  weir explain 192.0.2.10:443 --from 198.51.100.7
  weir explain shop/web --node worker-2 --kubeconfig ~/.kube/config
  weir explain shop/web --node worker-2 --manifests dump.yaml";

const MOST_PATHS: usize = 12;
const MOST_ENDPOINTS: usize = 10;
const WIDTH: usize = 100;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A Service as [NAMESPACE/]NAME[:PORT], or an address as IP[:PORT[/PROTOCOL]]
    #[arg(value_name = "SERVICE|ADDRESS")]
    subject: String,
    /// Only this port of the Service, by name or number
    #[arg(long, value_name = "PORT")]
    port: Option<String>,
    /// The client's address
    #[arg(long, value_name = "IP")]
    from: Option<IpAddr>,
    /// Answer for this node from the cluster's objects alone, which needs no root
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    lists: ListFlags,
    #[command(flatten)]
    namespace: NamespaceFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    args.lists.apply();
    let subject = Subject::parse(args.subject.trim(), args.port.as_deref())?;
    let mut settings = args.cluster.settings()?;
    let maps = match &args.node {
        Some(node) => {
            settings.node_name = node.trim().to_lowercase();
            None
        }
        None => Maps::open(&settings.pin_dir, Access::ReadOnly)
            .inspect_err(|error| tracing::warn!("going by the cluster alone: {error:#}"))
            .ok(),
    };
    let model = cluster::read(&settings, args.cluster.balancing()?, maps.as_ref())?;
    let from = args.from.map(|from| from.to_canonical());
    let site = match &maps {
        Some(maps) => Site::observed(maps, &model, from)?.with_pins(&settings.pin_dir, maps)?,
        None => Site::described(&settings, &model),
    };
    let explainer = Explainer { model: &model, site: &site, from };
    let answer = match subject {
        Subject::Address(destination) => explainer.address(destination),
        Subject::Service { name, port } => {
            let names: Vec<_> = model.keys().map(ObjectName::as_str).collect();
            let name = args.namespace.selector(Some(name))?.one(names.iter().copied())?;
            let key = model.keys().find(|key| key.as_str() == name);
            let view = key.and_then(|key| model.service(key)).context("the Service is gone")?;
            match port {
                Some(port) => explainer.service_port(&view, port)?,
                None => explainer.service(&view),
            }
        }
    };
    let usage = maps.as_ref().map(|maps| Usage::read(&settings.pin_dir, maps)).transpose()?;
    args.output.print(&explainer.diagnose(answer, usage.as_ref()))?;
    Ok(ExitCode::SUCCESS)
}

enum Subject<'a> {
    Address(Destination),
    Service { name: &'a str, port: Option<&'a str> },
}

impl<'a> Subject<'a> {
    fn parse(text: &'a str, flag: Option<&'a str>) -> Result<Self> {
        const TWICE: &str = "the port is given twice; leave out --port";
        if let Some(mut destination) = Destination::parse(text) {
            if let Some(port) = flag {
                ensure!(destination.port.is_none(), TWICE);
                destination.port = Some(port.parse().context("an address's port is a number")?);
            }
            return Ok(Self::Address(destination));
        }
        let (name, port) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let is_a_name = |name: &str| !name.is_empty() && !name.contains(['.', ':', '[']);
        ensure!(
            port.is_none_or(|port| is_a_name(name) && is_a_name(port)),
            "{text:?} is neither NAMESPACE/NAME nor an address such as 192.0.2.1:80 or [2001:db8::1]:80"
        );
        ensure!(port.is_none() || flag.is_none(), TWICE);
        Ok(Self::Service { name, port: port.or(flag) })
    }
}

impl Render for Diagnosis {
    const KIND: &'static str = Explanation::KIND;

    fn render(&self, screen: &mut Screen) {
        self.explanation.render(screen);
        let head = ["ENDPOINT", "NODE", "STATE", "FLOWS", "FAILURES", "ANSWERS IN", "PROBLEM"];
        let mut table = TextTable::new(head);
        for line in self.endpoints.iter().take(most(MOST_ENDPOINTS)) {
            table.row(endpoint_row(line));
        }
        if !self.endpoints.is_empty() {
            screen.blank();
        }
        table.print(screen);
        if self.endpoints.len() > most(MOST_ENDPOINTS) {
            screen.line(format!("--all shows all {} endpoints.", self.endpoints.len()));
        }
    }
}

fn endpoint_row(line: &EndpointLine) -> [Cell; 7] {
    fn figure(value: Option<impl ToString>) -> Cell {
        value.map_or("-".into(), |value| value.to_string().into())
    }
    // A range's backends have no port of their own.
    let at = match line.endpoint.port() {
        0 => line.endpoint.ip().to_string(),
        _ => line.endpoint.to_string(),
    };
    [
        format!("{at}/{}", line.protocol).into(),
        line.node.as_deref().unwrap_or("<none>").into(),
        line.state.into(),
        figure(line.flows),
        figure(line.failures),
        figure(line.answer_micros.map(microseconds)),
        line.problem.map_or("-".into(), |problem| Tone::Bad.of(problem)),
    ]
}

impl Render for Explanation {
    const KIND: &'static str = "Explanation";

    fn render(&self, screen: &mut Screen) {
        let from = self.from.map(|from| format!(" from {from}")).unwrap_or_default();
        let basis = if self.checked_maps { "" } else { " (going by the cluster, not its maps)" };
        let title = format!("{}{from} on node {}", self.subject, self.node);
        screen.spans([Tone::Strong.of(title), Tone::Faint.of(basis)]);
        screen.blank();
        let is_well = self.findings.iter().all(|finding| finding.level != Level::Error);
        if is_well && !self.paths.is_empty() {
            screen.line(Tone::Good.of("No problem found."));
        }
        for finding in &self.findings {
            self.render_finding(finding, screen);
        }
        let most = if screen.is_wide() { usize::MAX } else { most(MOST_PATHS) };
        for path in self.paths.iter().take(most) {
            self.render_path(path, screen);
        }
        if self.paths.len() > most {
            screen.blank();
            screen.line(format!("--all shows all {} frontends.", self.paths.len()));
        }
    }
}

impl Explanation {
    fn render_finding(&self, finding: &Finding, screen: &mut Screen) {
        let (label, tone) = match finding.level {
            Level::Error => ("Problem: ", Tone::Bad),
            _ => ("Note:    ", Tone::Warning),
        };
        let text = match finding.service.as_ref().filter(|service| **service != self.subject) {
            Some(service) => format!("{service}: {}", finding.message),
            None => finding.message.clone(),
        };
        paragraph(screen, label, tone, &text);
    }

    fn render_path(&self, path: &Path, screen: &mut Screen) {
        let named = (!path.port_name.is_empty()).then(|| format!(", port {}", path.port_name));
        let owner = (path.service != self.subject).then(|| format!(" of {}", path.service));
        screen.blank();
        screen.spans([
            Tone::Strong.of(format!("{} {}", path.kind, path.frontend)),
            owner.into_iter().chain(named).collect::<String>().into(),
        ]);
        for (index, step) in path.steps.iter().enumerate() {
            paragraph(screen, &format!("  {}. ", index + 1), Tone::Plain, step);
        }
    }
}

/// Wraps `text` beside its label. A command in backquotes stays on one line, to be copied.
fn paragraph(screen: &mut Screen, label: &str, tone: Tone, text: &str) {
    let mut quoted = false;
    let words = text.split(|character| {
        quoted ^= character == '`';
        character == ' ' && !quoted
    });
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        match lines.last_mut() {
            Some(line) if label.len() + line.len() + word.len() < WIDTH => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    let indent = " ".repeat(label.len());
    for (index, line) in lines.into_iter().enumerate() {
        screen.spans([if index == 0 { tone.of(label) } else { (&indent).into() }, line.into()]);
    }
}
