//! Keeps the model in step with the API server or the manifests.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::config::{Additions, Settings};
use crate::k8s::{Client, Observer, Recorder, Source};
use crate::metrics::Metrics;
use crate::model::{Event, Model, Resource, ServiceKey, Update};
use crate::node_config::policy;

/// Bounds what a Service that cannot be written keeps in memory.
const MOST_TRIGGERS: usize = 64;

pub(super) struct Cluster {
    pub model: Model,
    pub source: Source,
    /// `None` without an API server.
    pub recorder: Option<Recorder>,
    /// Whether the Node, or the ServiceCIDRs, may have changed since the flag was cleared.
    pub node_changed: bool,
    pub ranges_changed: bool,
    metrics: Arc<Metrics>,
    started: SystemTime,
    /// When the changes that are not yet applied were set off.
    triggers: HashMap<ServiceKey, Vec<SystemTime>>,
}

impl Cluster {
    pub fn connect(
        settings: &Settings,
        additions: &Additions,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Self> {
        let policy = policy(settings);
        let (source, recorder) = if let Some(path) = &settings.manifests {
            (Source::manifests(path, &policy)?, None)
        } else {
            let observer = Arc::new(Requests(metrics.clone()));
            let client = Client::new(&settings.api, Some(observer))?;
            (Source::watch(&client, &policy), Some(Recorder::new(&client, &policy.node_name)))
        };
        let mut model = Model::new(policy);
        model.set_defaults(additions.balancing());
        Ok(Self {
            model,
            source,
            recorder,
            node_changed: true,
            ranges_changed: true,
            metrics,
            started: SystemTime::now(),
            triggers: HashMap::new(),
        })
    }

    /// Waits for a batch of events and applies it. Safe to cancel.
    pub async fn follow(&mut self) {
        for update in self.source.next_updates().await {
            self.apply(update);
        }
    }

    /// Notes that a Service's changes are in the maps.
    pub fn applied(&mut self, key: &ServiceKey) {
        for triggered in self.triggers.remove(key).into_iter().flatten() {
            self.metrics.programmed(triggered.elapsed().unwrap_or_default());
        }
    }

    fn apply(&mut self, update: Update) {
        let resource = update.event.resource();
        let trigger = match &update.event {
            Event::Slice(slice) => (slice.triggered.filter(|at| *at > self.started))
                .map(|at| (slice.service.clone(), at)),
            _ => None,
        };
        let changed = self.model.update(update);
        match resource {
            Resource::Node => self.node_changed = true,
            Resource::ServiceCidrs => self.ranges_changed = true,
            Resource::Services if changed => {
                self.metrics.service_changes.inc();
                self.metrics.service_changes_pending.inc();
            }
            Resource::Slices if changed => {
                self.metrics.endpoint_changes.inc();
                self.metrics.endpoint_changes_pending.inc();
            }
            _ => {}
        }
        if let Some((key, at)) =
            trigger.filter(|(key, _)| changed && self.model.service(key).is_some())
        {
            let triggers = self.triggers.entry(key).or_default();
            triggers.truncate(MOST_TRIGGERS - 1);
            triggers.push(at);
        }
    }
}

struct Requests(Arc<Metrics>);

impl Observer for Requests {
    fn request(&self, method: &str, host: &str, code: Option<u16>, took: Duration) {
        self.0.api_request(method, host, code, took);
    }
}
