//! Posts Kubernetes Events, without a storm when every node sees the same problem.
//!
//! An Event's name is a digest of its object, its text and the hour, so the API server keeps one
//! copy however many nodes post it. Each node also spaces its posts about Services by the size of
//! the cluster, and takes them in random order: all nodes together stay near one steady rate, and
//! each problem still shows soon.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::client::{Client, lock};
use super::error::printable;
use super::reflector::Timing;
use super::request::escape;
use super::wire;
use crate::model::Service;

const COMPONENT: &str = "weir";
/// Posts about Services in a second, from the whole cluster.
const CLUSTER_RATE: f64 = 10.0;
/// What does not fit is dropped, and may be recorded again later.
const QUEUE: usize = 256;
const MOST_IN_AN_HOUR: usize = 10_000;
const ATTEMPTS: u32 = 8;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Severity {
    Normal,
    Warning,
}

/// Recording never waits. A repeat within the hour is ignored, so record a lasting problem again
/// now and then: the API server forgets an Event after an hour.
#[derive(Clone)]
pub struct Recorder {
    node_name: Arc<str>,
    /// Tells this process's Events on the Node from those of the one before it.
    instance: u64,
    recent: Arc<Mutex<Recent>>,
    on_node: mpsc::Sender<Box<Event>>,
    on_services: mpsc::Sender<Box<Event>>,
}

#[derive(Default)]
struct Recent {
    hour: i64,
    digests: HashSet<u64>,
}

impl Recorder {
    /// Its tasks run on the current Tokio runtime.
    pub fn new(client: &Client, node_name: &str) -> Self {
        let (on_node, node_queue) = mpsc::channel(QUEUE);
        let (on_services, service_queue) = mpsc::channel(QUEUE);
        tokio::spawn(post_in_order(client.clone(), node_queue));
        tokio::spawn(post_spread_out(client.clone(), service_queue));
        let (node_name, instance) = (node_name.into(), fastrand::u64(..));
        Self { node_name, instance, recent: Arc::default(), on_node, on_services }
    }

    pub fn on_node(&self, severity: Severity, reason: &str, message: &str) {
        // As the kubelet does, and as `kubectl describe node` expects, the name stands for the UID.
        let name = Some(self.node_name.to_string());
        let object = ObjectReference { uid: name.clone(), name, ..reference("Node") };
        self.record(&self.on_node, object, self.instance, severity, reason, message);
    }

    pub fn on_service(&self, service: &Service, reason: &str, message: &str) {
        self.on_service_as(Severity::Warning, service, reason, message);
    }

    pub(crate) fn on_service_as(
        &self,
        severity: Severity,
        service: &Service,
        reason: &str,
        message: &str,
    ) {
        let object = ObjectReference {
            namespace: Some(service.key.namespace().into()),
            name: Some(service.key.name().into()),
            uid: Some(service.uid.to_string()),
            ..reference("Service")
        };
        self.record(&self.on_services, object, 0, severity, reason, message);
    }

    fn record(
        &self,
        queue: &mpsc::Sender<Box<Event>>,
        object: ObjectReference,
        instance: u64,
        severity: Severity,
        reason: &str,
        message: &str,
    ) {
        let now = jiff::Timestamp::now();
        let hour = now.as_second() / 3600;
        let [namespace, name, uid] = [&object.namespace, &object.name, &object.uid]
            .map(|part| part.as_deref().unwrap_or(""));
        let identity = format!("{namespace}/{name}/{uid}/{instance}/{hour}/{reason}/{message}");
        let digest = u64::from_be_bytes(Sha256::digest(identity).as_chunks().0[0]);

        let mut recent = lock(&self.recent);
        if recent.hour != hour {
            *recent = Recent { hour, ..Recent::default() };
        }
        if recent.digests.contains(&digest) || recent.digests.len() >= MOST_IN_AN_HOUR {
            return;
        }
        let Ok(place) = queue.try_reserve() else { return };
        recent.digests.insert(digest);
        let prefix = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        place.send(Box::new(Event {
            metadata: ObjectMeta {
                name: Some(format!("{prefix}.{digest:016x}")),
                namespace: Some(object.namespace.as_deref().unwrap_or("default").into()),
                ..ObjectMeta::default()
            },
            involved_object: object,
            type_: Some(format!("{severity:?}")),
            reason: Some(reason.into()),
            message: Some(printable(message)),
            count: Some(1),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            source: Some(EventSource {
                component: Some(COMPONENT.into()),
                host: Some(self.node_name.to_string()),
            }),
            reporting_component: Some(COMPONENT.into()),
            reporting_instance: Some(self.node_name.to_string()),
            ..Event::default()
        }));
    }
}

fn reference(kind: &str) -> ObjectReference {
    let (api_version, kind) = (Some("v1".into()), Some(kind.into()));
    ObjectReference { api_version, kind, ..ObjectReference::default() }
}

async fn post_in_order(client: Client, mut queue: mpsc::Receiver<Box<Event>>) {
    while let Some(event) = queue.recv().await {
        post(&client, &event).await;
    }
}

async fn post_spread_out(client: Client, mut queue: mpsc::Receiver<Box<Event>>) {
    let mut waiting = Vec::new();
    while !waiting.is_empty() || queue.recv_many(&mut waiting, QUEUE).await > 0 {
        sleep(gap(wire::known_nodes())).await;
        while waiting.len() < QUEUE
            && let Ok(event) = queue.try_recv()
        {
            waiting.push(event);
        }
        post(&client, &waiting.swap_remove(fastrand::usize(..waiting.len()))).await;
    }
}

/// One node's pause before each post about a Service.
fn gap(nodes: usize) -> Duration {
    let nodes = f64::from(u16::try_from(nodes).unwrap_or(u16::MAX).max(1));
    Duration::from_secs_f64(2.0 * fastrand::f64() * nodes / CLUSTER_RATE)
}

async fn post(client: &Client, event: &Event) {
    let namespace = escape(event.metadata.namespace.as_deref().unwrap_or_default());
    let path = format!("/api/v1/namespaces/{namespace}/events");
    let Ok(json) = serde_json::to_vec(event) else { return };
    let timing = Timing::default();
    for attempt in 1..=ATTEMPTS {
        let Err(error) = client.post(&path, json.clone().into(), timing.patience).await else {
            return;
        };
        let lasting = match error.code() {
            // Another node was first.
            Some(StatusCode::CONFLICT) => return,
            Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::UNAUTHORIZED) | None => false,
            Some(code) => code.is_client_error(),
        };
        if lasting || attempt == ATTEMPTS {
            let reason = event.reason.as_deref().unwrap_or_default();
            return tracing::warn!("cannot post the Event {reason}: {error}");
        }
        sleep(timing.pause(attempt, error.retry_after())).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_thousand_nodes_post_at_the_rate_of_one_cluster() {
        fastrand::seed(7);
        let gaps: Vec<_> = (0..5000).map(|_| gap(5000).as_secs_f64()).collect();
        let in_first_minute = gaps.iter().filter(|gap| **gap < 60.0).count();
        assert!((100..=600).contains(&in_first_minute), "{in_first_minute}");
        assert!(gaps.iter().any(|gap| *gap < 2.0), "the first node reports soon");
    }
}
