//! The few fields of Nodes and Pods that the plugin reads.

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::CONTAINER;

#[derive(Deserialize)]
pub struct Node {
    pub metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
    affinity: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    #[serde(flatten)]
    cause: Cause,
    conditions: Vec<Condition>,
    #[serde(rename = "initContainerStatuses")]
    init_containers: Vec<Container>,
    #[serde(rename = "containerStatuses")]
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    #[serde(flatten)]
    cause: Cause,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    image: String,
    ready: bool,
    state: State,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    running: Option<IgnoredAny>,
    waiting: Option<Cause>,
    terminated: Option<Cause>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
    message: String,
}

impl Pod {
    /// Its node or, until it is scheduled, the node that its DaemonSet made it for.
    pub fn node(&self) -> Option<&str> {
        const PINNED: &str = "/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution\
                              /nodeSelectorTerms/0/matchFields/0/values/0";
        self.spec.node_name.as_deref().or_else(|| self.spec.affinity.pointer(PINNED)?.as_str())
    }

    pub fn image(&self) -> &str {
        self.agent().map_or("", |container| &container.image)
    }

    /// Why nothing can be run in it, as the rest of a sentence.
    pub fn obstacle(&self) -> Option<String> {
        let status = &self.status;
        let has_ended = matches!(status.phase.as_str(), "Failed" | "Succeeded");
        if !has_ended && self.agent().is_some_and(|it| it.state.running.is_some()) {
            return None;
        }
        let containers = status.init_containers.iter().filter(|it| !it.ready).chain(self.agent());
        let stopped = containers.flat_map(|it| it.state.waiting.iter().chain(&it.state.terminated));
        let scheduling = status.conditions.iter().filter(|it| it.r#type == "PodScheduled");
        let mut causes =
            [&status.cause].into_iter().chain(stopped).chain(scheduling.map(|it| &it.cause));
        Some(match causes.find(|cause| !cause.reason.is_empty()) {
            Some(Cause { reason, message }) => match message.trim().lines().last() {
                Some(message) => format!("is not running: {reason}: {message}"),
                None => format!("is not running: {reason}"),
            },
            None => format!("is not running: its phase is {}", status.phase),
        })
    }

    fn agent(&self) -> Option<&Container> {
        self.status.containers.iter().find(|container| container.name == CONTAINER)
    }
}
