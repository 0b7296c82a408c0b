//! Finds the nodes to ask, and weir's pod on each.

mod objects;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};

use self::objects::{Node, Pod};
use crate::kubectl::Kubectl;
use crate::output::{Format, abridge};
use crate::unanswered::{Reason, Unanswered};

/// What the chart gives the agents' pods.
const LABELS: &str = "app.kubernetes.io/name=weir,app.kubernetes.io/component=agent";
const CONTAINER: &str = "weir";

#[derive(clap::Args)]
#[command(next_help_heading = "Which nodes")]
#[group(skip)]
pub struct Cluster {
    /// Only these nodes
    #[arg(long = "node", global = true, value_name = "NAME", value_delimiter = ',')]
    nodes: Vec<String>,
    /// Only the nodes with these labels
    #[arg(short = 'l', long, global = true, value_name = "SELECTOR")]
    selector: Option<String>,
    /// Where weir's pods are [default: found by their labels]
    #[arg(long, global = true, value_name = "NAMESPACE", env = "WEIR_NAMESPACE")]
    weir_namespace: Option<String>,
    #[command(flatten)]
    pub kubectl: Kubectl,
}

/// A running container of weir.
#[derive(Debug)]
pub struct Agent {
    pub node: String,
    pub namespace: String,
    pub pod: String,
    pub image: String,
}

impl Agent {
    /// The arguments of `kubectl exec`, up to weir's own.
    pub fn address(&self) -> [String; 5] {
        [
            format!("--namespace={}", self.namespace),
            format!("--container={CONTAINER}"),
            format!("pod/{}", self.pod),
            "--".into(),
            "weir".into(),
        ]
    }
}

/// The chosen nodes, by name.
#[derive(Debug, Default)]
pub struct Fleet {
    pub agents: Vec<Agent>,
    /// The nodes that have nothing to ask.
    pub absent: Vec<Unanswered>,
    /// Why the fleet may be incomplete.
    pub warnings: Vec<String>,
}

impl Cluster {
    pub async fn find(&self, format: Format) -> Result<Fleet> {
        self.kubectl.sign_in().await?;
        let _progress = format.progress("Finding weir's pods", None);
        let (pods, nodes) = tokio::join!(self.list_pods(), self.list_nodes());
        let (pods, mut warnings) = (pods?, Vec::new());
        let names = match nodes {
            Ok(nodes) => nodes.into_iter().map(|node| node.metadata.name).collect(),
            // A role for weir's namespace alone is enough to ask the agents.
            Err(error) if self.selector.is_none() => {
                warnings.push(format!("Nodes without a weir pod are not shown: {error:#}"));
                pods.iter().filter_map(|pod| pod.node()).map(Into::into).collect()
            }
            Err(error) => return Err(error),
        };
        Ok(Fleet { warnings, ..Fleet::of(&self.choose(names)?, &pods) })
    }

    async fn list_pods(&self) -> Result<Vec<Pod>> {
        let (scope, place) = match &self.weir_namespace {
            Some(name) => (format!("--namespace={name}"), format!("the namespace {name}")),
            None => ("--all-namespaces".into(), "any namespace".into()),
        };
        let pods = self.kubectl.list::<Pod>(&["pods", &scope, "--selector", LABELS]).await;
        let pods = pods.map_err(|error| {
            // kubectl tells the kind of a failure in its text alone.
            if self.weir_namespace.is_none() && error.to_string().contains("(Forbidden)") {
                error.context("cannot list the pods of all namespaces (--weir-namespace names one)")
            } else {
                error.context("cannot list weir's pods")
            }
        })?;
        let namespaces: BTreeSet<_> = pods.iter().map(|pod| &pod.metadata.namespace).collect();
        match namespaces.len() {
            0 => bail!("found no weir pod in {place}: none has the labels {LABELS}"),
            1 => Ok(pods),
            // Anyone who can make a pod can give it the labels, so this is not for guessing.
            _ => bail!(
                "the namespaces {} have pods with weir's labels; name one with --weir-namespace",
                abridge(namespaces, 5)
            ),
        }
    }

    async fn list_nodes(&self) -> Result<Vec<Node>> {
        let selector = self.selector.as_deref().unwrap_or_default();
        self.kubectl.list(&["nodes", "--selector", selector]).await.context("cannot list the Nodes")
    }

    fn choose(&self, mut names: BTreeSet<String>) -> Result<BTreeSet<String>> {
        let matching = self.selector.as_ref().map(|it| format!(" with the labels {it}"));
        let matching = matching.unwrap_or_default();
        if let Some(unknown) = self.nodes.iter().find(|name| !names.contains(*name)) {
            bail!("found no Node {unknown}{matching}");
        }
        names.retain(|name| self.nodes.is_empty() || self.nodes.contains(name));
        ensure!(!names.is_empty(), "found no Node{matching}");
        Ok(names)
    }
}

impl Fleet {
    fn of(nodes: &BTreeSet<String>, pods: &[Pod]) -> Self {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for pod in pods {
            by_node.entry(pod.node()).or_default().push(pod);
        }
        let mut fleet = Self::default();
        for node in nodes {
            // A rollout gives a node two pods, and the older serves until the newer is ready.
            let pods = by_node.remove(&Some(node.as_str())).unwrap_or_default();
            let best = pods.into_iter().min_by_key(|pod| {
                let metadata = &pod.metadata;
                let is_leaving = metadata.deletion_timestamp.is_some();
                (pod.obstacle().is_some(), is_leaving, metadata.creation_timestamp)
            });
            let Some(pod) = best else {
                fleet.absent.push(Reason::NoPod.because("it has no weir pod").on(node, None));
                continue;
            };
            let name = &pod.metadata.name;
            match pod.obstacle() {
                Some(obstacle) => {
                    let failure = Reason::NotRunning.because(format!("the pod {name} {obstacle}"));
                    fleet.absent.push(failure.on(node, Some(name)));
                }
                None => fleet.agents.push(Agent {
                    node: node.clone(),
                    namespace: pod.metadata.namespace.clone(),
                    pod: name.clone(),
                    image: pod.image().into(),
                }),
            }
        }
        fleet
    }
}
