//! An explanation, in the form of its JSON.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use crate::inspect::Level;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub subject: String,
    pub node: String,
    pub from: Option<IpAddr>,
    /// Whether the node's maps were read, or only the cluster.
    pub checked_maps: bool,
    /// The gravest first.
    pub findings: Vec<Finding>,
    pub paths: Vec<Path>,
}

impl Explanation {
    pub(super) fn finish(mut self) -> Self {
        let mut seen = HashSet::new();
        self.findings
            .retain(|finding| seen.insert((finding.service.clone(), finding.message.clone())));
        self.findings.sort_by_key(|finding| finding.level);
        self
    }
}

/// A cause: something that makes traffic fail, or go where one might not expect.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
pub struct Finding {
    pub level: Level,
    /// For programs: never changes, unlike the message.
    pub reason: &'static str,
    pub service: Option<String>,
    pub message: String,
}

impl Finding {
    pub(super) fn problem(reason: &'static str, message: String) -> Self {
        Self { level: Level::Error, reason, service: None, message }
    }

    pub(super) fn note(reason: &'static str, message: String) -> Self {
        Self { level: Level::Note, reason, service: None, message }
    }

    pub(super) fn about(self, service: &str) -> Self {
        Self { service: Some(service.into()), ..self }
    }
}

/// What one frontend does with new connections.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Path {
    pub service: String,
    pub kind: String,
    pub frontend: String,
    pub port_name: String,
    /// Sentences, in the order in which the programs decide.
    pub steps: Vec<String>,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    pub client: Client,
    pub outcome: Outcome,
    pub backends: Vec<SocketAddr>,
    /// Whether the backend sees an address of the node in place of the client's.
    pub masqueraded: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Client {
    Pod,
    /// A process of the node itself, or a hostNetwork pod.
    Node,
    Outside,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Forwarded,
    Refused,
    Dropped,
    /// weir leaves it to the node's routing.
    Untouched,
}
