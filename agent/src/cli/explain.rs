//! `weir explain`: what happens to some traffic on a node, and why.

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::cluster::{self, ClusterFlags};
use super::output::{OutputFlags, Render, Screen, Tone};
use super::target::NamespaceFlags;
use crate::dataplane::{Access, Maps};
use crate::inspect::Level;
use crate::inspect::explain::{Destination, Explainer, Explanation, Finding, Path, Site};
use crate::model::ObjectName;

const EXAMPLES: &str = "\
Examples:
  weir explain shop/web
  weir explain 192.0.2.10:443 --from 198.51.100.7
  weir explain shop/web --node worker-2 --kubeconfig ~/.kube/config
  weir explain shop/web --node worker-2 --manifests dump.yaml";

/// More are shown with `-o wide`.
const MOST_PATHS: usize = 12;
const WIDTH: usize = 100;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A Service as [NAMESPACE/]NAME, or an address as IP[:PORT[/PROTOCOL]]
    #[arg(value_name = "SERVICE|ADDRESS")]
    subject: String,
    /// The client's address
    #[arg(long, value_name = "IP")]
    from: Option<IpAddr>,
    /// Answer for this node from the cluster's objects alone, which needs no root
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    namespace: NamespaceFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let subject = args.subject.trim();
    let destination = Destination::parse(subject);
    ensure!(
        destination.is_some() || !subject.contains(':'),
        "{subject:?} is neither NAMESPACE/NAME nor an address such as 192.0.2.1:80 or [2001:db8::1]:80"
    );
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
    let answer = if let Some(destination) = destination {
        explainer.address(destination)
    } else {
        let names: Vec<_> = model.keys().map(ObjectName::as_str).collect();
        let name = args.namespace.selector(Some(subject))?.one(names.iter().copied())?;
        let key = model.keys().find(|key| key.as_str() == name);
        explainer.service(&key.and_then(|key| model.service(key)).context("the Service is gone")?)
    };
    args.output.print(&answer)?;
    Ok(ExitCode::SUCCESS)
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
        let most = if screen.is_wide() { usize::MAX } else { MOST_PATHS };
        for path in self.paths.iter().take(most) {
            self.render_path(path, screen);
        }
        if self.paths.len() > most {
            screen.blank();
            screen.line(format!("-o wide shows all {} frontends.", self.paths.len()));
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
