//! A line for each endpoint that an explanation concerns: how it is used, and how it fares.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use weir_abi::BackendId;
use weir_abi::diagnosis::Timing;

use super::{Explainer, Explanation, Finding};
use crate::dataplane::Maps;
use crate::inspect::backends::{self, Failing, Standing};
use crate::inspect::routes;
use crate::model::{Candidate, ServiceView, WantedPort, describe_frontend};
use crate::units::most;

/// What `weir explain` prints. [`Explanation`] is public, so it cannot gain a field.
#[derive(Debug, Serialize)]
pub(crate) struct Diagnosis {
    #[serde(flatten)]
    pub explanation: Explanation,
    /// Those with a problem first.
    pub endpoints: Vec<EndpointLine>,
}

/// The figures are `None` if the maps were not read.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct EndpointLine {
    pub service: String,
    pub endpoint: SocketAddr,
    pub protocol: &'static str,
    pub node: Option<String>,
    /// `ready`, `not-ready`, `terminating`, `ejected`, or `unused` if a policy, a hint or its weight
    /// keeps this node's new flows from it.
    pub state: &'static str,
    /// Open now, through this node.
    pub flows: Option<u64>,
    /// Since it last went a minute without one.
    pub failures: Option<u32>,
    /// `None` too if it has not answered a new flow yet.
    pub answer_micros: Option<u32>,
    /// Completes "it ...".
    pub problem: Option<&'static str>,
}

/// What the maps say of every backend.
pub(crate) struct Usage {
    open_flows: HashMap<BackendId, u64>,
    timings: BTreeMap<BackendId, Timing>,
    failures: HashMap<BackendId, u32>,
}

impl Usage {
    pub fn read(pin_dir: &Path, maps: &Maps) -> Result<Self> {
        let mut open_flows = HashMap::new();
        for entry in maps.flows.entries() {
            let (key, flow) = entry.context("cannot read the flows")?;
            if flow.is_load(&key) {
                *open_flows.entry(BackendId::of_flow(&key, &flow)).or_default() += 1;
            }
        }
        let failures = backends::records(pin_dir)?.into_iter();
        let failures = failures.map(|(id, record)| (id, record.failures)).collect();
        Ok(Self { open_flows, timings: backends::timings(pin_dir)?, failures })
    }
}

impl Explainer<'_> {
    pub(crate) fn diagnose(self, mut explanation: Explanation, usage: Option<&Usage>) -> Diagnosis {
        let shown: BTreeSet<_> =
            explanation.paths.iter().map(|path| (&*path.service, &*path.frontend)).collect();
        let services: BTreeSet<_> = shown.iter().map(|(service, _)| *service).collect();
        let keys = self.model.keys().filter(|key| services.contains(key.as_str()));
        let mut endpoints = Vec::new();
        for view in keys.filter_map(|key| self.model.service(key)) {
            let name = view.service.key.as_str();
            let is_shown = |port: &WantedPort| {
                port.frontends.iter().any(|it| shown.contains(&(name, &describe_frontend(&it.key))))
            };
            for port in view.ports().filter(is_shown) {
                let candidates = view.candidates(&port.port, port.family);
                endpoints.extend(candidates.iter().map(|it| self.line(&view, &port, it, usage)));
            }
        }
        let order = |it: &EndpointLine| {
            (it.problem.is_none(), it.service.clone(), it.endpoint, it.protocol)
        };
        endpoints.sort_by_cached_key(order);
        // Two ports of a Service may lead to one of its pods'.
        endpoints.dedup_by_key(|line| order(line));
        let is_unrouted = |it: &&EndpointLine| {
            it.problem == Some(routes::SYMPTOM)
                && !self.site.failing.iter().any(|one| one.warns_of(&it.service, it.endpoint.ip()))
        };
        explanation.findings.extend(endpoints.iter().filter(is_unrouted).take(most(10)).map(
            |line| {
                let message =
                    format!("{} {}. {}", line.endpoint, routes::SYMPTOM, routes::LIKELY_CAUSE);
                Finding::problem("NoRoute", message).about(&line.service)
            },
        ));
        Diagnosis { explanation: explanation.finish(), endpoints }
    }

    fn line(
        self,
        view: &ServiceView<'_>,
        port: &WantedPort,
        Candidate { endpoint, backend, .. }: &Candidate<'_>,
        usage: Option<&Usage>,
    ) -> EndpointLine {
        let protocol = port.port.protocol;
        let id = BackendId::new(view.id(), backend.address, backend.port, protocol.number());
        let failing = self.site.failing.iter().find(|one| {
            one.concerns(id.service, backend, id.protocol)
                && one.warns_of(view.service.key.as_str(), endpoint.address)
        });
        let is_used = port.cluster.binary_search(backend).is_ok()
            || port.local.binary_search(backend).is_ok();
        let is_unrouted = is_used && self.site.routes.lacks(endpoint.address);
        EndpointLine {
            service: view.service.key.as_str().into(),
            endpoint: SocketAddr::new(endpoint.address, backend.port),
            protocol: protocol.name(),
            node: endpoint.node.as_deref().map(Into::into),
            state: match endpoint.conditions {
                _ if failing.is_some_and(|one| one.state == Standing::Ejected) => "ejected",
                conditions if conditions.terminating => "terminating",
                conditions if !conditions.ready => "not-ready",
                _ if is_used => "ready",
                _ => "unused",
            },
            flows: usage.map(|it| it.open_flows.get(&id).copied().unwrap_or(0)),
            failures: usage.map(|it| {
                let counted = [id, id.host()].iter().filter_map(|id| it.failures.get(id)).sum();
                failing.map_or(0, |one| one.failures).max(counted)
            }),
            answer_micros: usage
                .and_then(|it| it.timings.get(&id))
                .map(|timing| timing.micros)
                .filter(|micros| *micros != 0),
            problem: failing.map(Failing::symptom).or(is_unrouted.then_some(routes::SYMPTOM)),
        }
    }
}
