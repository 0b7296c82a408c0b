//! Tells of lasting problems, once each: in the log, and as Kubernetes Events.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tracing::{info, warn};
use weir_abi::Reason;

use crate::dataplane::{Maps, flag_for};
use crate::failover::{Change, Turn};
use crate::http::BindFailure;
use crate::k8s::{Recorder, Severity};
use crate::model::{
    Model, Problem, Service, ServiceKey, ServiceView, describe_backend, likely_cause, symptom,
};
use crate::plan::{Obstacle, Report};

/// How long a shortage that goes on is not mentioned again.
const QUIET: Duration = Duration::from_mins(10);
/// One Service can have thousands, and would then drown all others.
const MOST_PROBLEMS_TOLD: usize = 10;
const MOST_REMINDERS: usize = 200;
const NOT_APPLIED: &str = "A change is not applied";

/// The programs' counters that rise when something has run out, with their Events' reasons.
const SHORTAGES: [(Reason, &str); 4] = [
    (Reason::FlowTableFull, "FlowTableFull"),
    (Reason::FlowNotStored, "FlowNotStored"),
    (Reason::PortsExhausted, "SourcePortsExhausted"),
    (Reason::AffinityFull, "AffinityTableFull"),
];

pub(super) struct Notices {
    recorder: Option<Recorder>,
    problems: HashMap<ServiceKey, Vec<Problem>>,
    obstacles: HashMap<ServiceKey, Obstacle>,
    reminded: Instant,
    lost_claims: usize,
    /// The last reading of each of [`SHORTAGES`].
    shortages: [Option<u64>; SHORTAGES.len()],
    /// When the Node last got a warning, by its subject.
    told: HashMap<&'static str, Instant>,
}

impl Notices {
    pub fn new(recorder: Option<Recorder>) -> Self {
        Self {
            recorder,
            problems: HashMap::new(),
            obstacles: HashMap::new(),
            reminded: Instant::now(),
            lost_claims: 0,
            shortages: Default::default(),
            told: HashMap::new(),
        }
    }

    pub fn starting(&self) {
        if let Some(recorder) = &self.recorder {
            recorder.on_node(Severity::Normal, "Starting", "weir is serving Services");
        }
    }

    pub fn lost_claims(&self) -> usize {
        self.lost_claims
    }

    pub fn report(&mut self, model: &Model, report: &Report) {
        for key in &report.applied {
            self.review(model, key);
        }
        for (key, obstacle) in &report.obstacles {
            self.obstacle(model, key.as_ref(), obstacle);
        }
        for key in &report.recovered {
            self.obstacles.remove(key);
            info!(service = %key, "the change that had to wait is applied");
        }
        for (map, entries) in &report.repairs {
            warn!(map, entries, "something else edited this map; it is restored");
        }
    }

    /// Records the Events of what is still wrong, since the API server forgets them after an hour.
    /// The recorder leaves out those that it has sent lately.
    pub fn remind(&mut self, model: &Model) {
        if self.reminded.elapsed() < QUIET {
            return;
        }
        self.reminded = Instant::now();
        for (key, obstacle) in self.obstacles.iter().take(MOST_REMINDERS) {
            let (reason, cause) = describe(obstacle);
            self.record(model, key, reason, &format!("{NOT_APPLIED}: {cause}"));
        }
        for (key, problems) in self.problems.iter().take(MOST_REMINDERS) {
            for problem in problems.iter().take(MOST_PROBLEMS_TOLD) {
                self.record(model, key, problem.reason(), &problem.to_string());
            }
        }
    }

    /// Tells what has newly gone wrong with a Service that changed.
    fn review(&mut self, model: &Model, key: &ServiceKey) {
        let lost =
            |all: &[Problem]| all.iter().filter(|it| matches!(it, Problem::LostClaim(_))).count();
        let problems = model.service(key).as_ref().map(ServiceView::problems).unwrap_or_default();
        let known = self.problems.remove(key).unwrap_or_default();
        self.lost_claims = self.lost_claims + lost(&problems) - lost(&known);
        for problem in problems.iter().take(MOST_PROBLEMS_TOLD).filter(|it| !known.contains(it)) {
            self.on_service(model, key, problem.reason(), &problem.to_string());
        }
        if !problems.is_empty() {
            self.problems.insert(key.clone(), problems);
        }
    }

    fn obstacle(&mut self, model: &Model, key: Option<&ServiceKey>, obstacle: &Obstacle) {
        let (reason, cause) = describe(obstacle);
        if let Some(key) = key {
            self.on_service(model, key, reason, &format!("{NOT_APPLIED}: {cause}"));
            self.obstacles.insert(key.clone(), obstacle.clone());
        }
        self.on_node(obstacle.map(), reason, &format!("Some changes are not applied: {cause}"));
    }

    pub fn bind_failure(&self, model: &Model, failure: &BindFailure) {
        let BindFailure { namespace, name, port, error, .. } = failure;
        let node = &model.policy().node_name;
        let message = format!("node {node} cannot open health-check port {port}: {error}");
        let key = ServiceKey::new(namespace, name);
        self.on_service(model, &key, "FailedToStartServiceHealthcheck", &message);
    }

    /// The text names no node, so the API server keeps one Event an hour, however many nodes agree.
    pub fn backend_turned(&self, service: &Service, Change { turn, subject, record }: &Change) {
        let (backend, failure) = (describe_backend(subject, record), record.failure());
        let (severity, reason, message) = match turn {
            Turn::Ejected => {
                let (symptom, cause) = (symptom(failure), likely_cause(failure));
                let message = format!("{backend} {symptom}, so new flows avoid it. {cause}");
                warn!(service = %service.key, "{message}");
                (Severity::Warning, "BackendEjected", message)
            }
            Turn::Returned => {
                let message = format!("{backend} gets new flows again.");
                info!(service = %service.key, "{message}");
                (Severity::Normal, "BackendReturned", message)
            }
        };
        if let Some(recorder) = &self.recorder {
            recorder.on_service_as(severity, service, reason, &message);
        }
    }

    pub fn tunnel_unusable(&mut self, message: &str) {
        self.on_node("tunnel", "TunnelUnusable", message);
    }

    /// Warns of what has run out since the last reading.
    pub fn shortages(&mut self, maps: &Maps) {
        for (index, (counter, reason)) in SHORTAGES.into_iter().enumerate() {
            let count = maps.total(counter).ok();
            let before = std::mem::replace(&mut self.shortages[index], count);
            if before.is_some() && count > before {
                self.on_node(reason, reason, counter.meaning());
            }
        }
    }

    fn on_service(&self, model: &Model, key: &ServiceKey, reason: &'static str, message: &str) {
        warn!(service = %key, reason, "{message}");
        self.record(model, key, reason, message);
    }

    fn record(&self, model: &Model, key: &ServiceKey, reason: &'static str, message: &str) {
        if let (Some(recorder), Some(view)) = (&self.recorder, model.service(key)) {
            recorder.on_service(view.service, reason, message);
        }
    }

    fn on_node(&mut self, subject: &'static str, reason: &'static str, message: &str) {
        if self.told.get(subject).is_some_and(|at| at.elapsed() < QUIET) {
            return;
        }
        self.told.insert(subject, Instant::now());
        warn!(reason, "{message}");
        if let Some(recorder) = &self.recorder {
            recorder.on_node(Severity::Warning, reason, message);
        }
    }
}

/// The reason of its Event, and what to tell.
fn describe(obstacle: &Obstacle) -> (&'static str, String) {
    match obstacle {
        Obstacle::Full { map } => {
            let remedy = flag_for(map).map(|flag| format!(" Raise {flag}.")).unwrap_or_default();
            ("MapFull", format!("the map {map} is full.{remedy}"))
        }
        Obstacle::Failed { map, cause } => (
            "MapWriteFailed",
            format!("writing to {map} failed: {cause}. Check the memory limit of weir's pod."),
        ),
    }
}
