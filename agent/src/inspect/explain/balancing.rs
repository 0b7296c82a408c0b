//! What a Service's algorithm and its way for outside traffic do on this node.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use weir_abi::balancing::{Algorithm, Choice, ExternalTraffic};
use weir_abi::tunnel::{PORT, Peer};
use weir_abi::{Backend, StackUse, family};

use super::prose::enumerate;
use super::{Explainer, Finding};
use crate::model::{Annotations, Candidate, ServiceView, SliceDetails, WantedPort};
use crate::units::most;

fn origin(key: &str, is_annotated: bool) -> String {
    if is_annotated { format!("the annotation {key}") } else { key.replace("weir/", "--") }
}

/// The steps in which the choice of a backend differs from kube-proxy's.
pub(super) fn choice(view: &ServiceView<'_>, port: &WantedPort, set: &[Backend]) -> Vec<String> {
    let range = port.port.is_of_ranges().then(|| {
        format!(
            "The backend gets the port that the client asked for (by the annotation {}).",
            Annotations::PORT_RANGES
        )
    });
    let failover = (!view.balancing().failover).then(|| {
        let origin = origin(Annotations::FAILOVER, view.annotations.failover.is_some());
        format!("A backend that fails still gets its flows (failover is off, by {origin}).")
    });
    [range, algorithm(view), shares(view, port, set), failover].into_iter().flatten().collect()
}

fn algorithm(view: &ServiceView<'_>) -> Option<String> {
    let algorithm = view.balancing().algorithm;
    let hash = |of| format!("A consistent hash of {of} chooses the backend, alike on every node");
    let how = match algorithm {
        Algorithm::Random => return None,
        Algorithm::RoundRobin => "The backends take turns".into(),
        Algorithm::LeastConnections => {
            "The backend with the fewest open flows through this node is chosen".into()
        }
        Algorithm::Maglev if view.service.affinity.is_none() => {
            hash("the flow's addresses and ports")
        }
        Algorithm::Maglev | Algorithm::SourceHash => hash("the client's address"),
    };
    let origin = origin(Annotations::ALGORITHM, view.annotations.algorithm.is_some());
    Some(format!("{how} ({}, by {origin}).", algorithm.name()))
}

fn shares(view: &ServiceView<'_>, port: &WantedPort, set: &[Backend]) -> Option<String> {
    let weights = view.weights(port, set)?;
    let total: f64 = weights.iter().copied().map(f64::from).sum();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (backend, weight) in set.iter().zip(weights) {
        groups.entry(weight).or_default().push(IpAddr::from(backend.address));
    }
    let share = |(weight, group): (u32, Vec<_>)| {
        let percent: f64 = group.iter().map(|_| 100.0 * f64::from(weight) / total).sum();
        format!("{percent:.1}% to {}", enumerate(group))
    };
    let key = if view.annotations.weights.is_empty() {
        SliceDetails::WEIGHT
    } else {
        Annotations::WEIGHTS
    };
    let rest = groups.len().checked_sub(most(10)).filter(|rest| *rest > 0);
    let mut shares: Vec<_> = groups.into_iter().map(share).take(most(10)).collect();
    shares.extend(rest.map(|rest| format!("and {rest} more")));
    Some(format!("The annotation {key} splits new flows: {}.", shares.join("; ")))
}

pub(super) fn idle_annotation(view: &ServiceView<'_>) -> Option<Finding> {
    let asked = view.annotations.external_traffic?;
    let message = format!(
        "{} has no effect: it applies to outside traffic under externalTrafficPolicy: Cluster.",
        Annotations::EXTERNAL_TRAFFIC
    );
    (asked != view.balancing().external_traffic)
        .then(|| Finding::note("AnnotationHasNoEffect", message))
}

/// How outside clients fare at a frontend that tunnels.
pub(super) struct Passage {
    /// The backends that see the client's address.
    pub unmasqueraded: usize,
    pub steps: Vec<String>,
    pub findings: Vec<Finding>,
}

impl Explainer<'_> {
    pub(super) fn passage(self, view: &ServiceView<'_>, port: &WantedPort) -> Passage {
        let mut passage = Passage { unmasqueraded: 0, steps: Vec::new(), findings: Vec::new() };
        let (mut here, mut there, mut hindered) =
            (Vec::new(), Vec::new(), Vec::<(_, Vec<_>)>::new());
        for one in view.candidates(&port.port, port.family).iter().filter(|it| it.in_cluster_set) {
            let at = SocketAddr::new(one.endpoint.address, one.backend.port);
            match self.hindrance(one, port.family) {
                None if one.is_local() => here.push(at),
                None => there.push(at),
                Some(cause) => match hindered.iter_mut().find(|(known, _)| *known == cause) {
                    Some((_, all)) => all.push(at),
                    None => hindered.push((cause, vec![at])),
                },
            }
        }
        passage.unmasqueraded = here.len() + there.len();
        let mode = view.balancing().external_traffic;
        let origin =
            origin(Annotations::EXTERNAL_TRAFFIC, view.annotations.external_traffic.is_some());
        let (mode, exit) = match mode {
            ExternalTraffic::Dsr => (mode.name(), "the backend's node"),
            _ => (mode.name(), "the node that the client reached"),
        };
        passage.steps.push(format!(
            "Outside traffic's mode is {mode}, by {origin}: replies leave by {exit}."
        ));
        if !there.is_empty() {
            let there = enumerate(there);
            passage.steps.push(format!(
                "Its packets for {there} go through the tunnel, on UDP port {PORT}."
            ));
        }
        if !here.is_empty() {
            passage.steps.push(format!(
                "This node needs no tunnel for {}, and takes other nodes' packets for it out of the tunnel.",
                enumerate(here)
            ));
        }
        for (cause, backends) in hindered {
            let message =
                format!("Outside traffic to {} gets snat, since {cause}.", enumerate(backends));
            passage.findings.push(Finding::problem("TunnelUnavailable", message));
        }
        passage
    }

    fn hindrance(self, backend: &Candidate<'_>, family: u8) -> Option<String> {
        let state = self.site.tunnel.as_ref();
        if state.is_some_and(|state| !state.has_key) {
            return Some("the agent has no key; give it --tunnel-key-file".into());
        }
        if backend.is_local() {
            return None;
        }
        let Some(node) = &backend.endpoint.node else {
            return Some("an endpoint with no nodeName has no node to end the tunnel".into());
        };
        if self.site.config.families[family::index(family)].stack_use() == StackUse::Routing {
            return Some("this node's routing is not plain; `weir status` says why".into());
        }
        let peer = Peer { node: backend.backend.node(), family: family.into() };
        state.is_some_and(|state| !state.answering.contains(&peer)).then(|| {
            format!(
                "the node {node} does not answer in the tunnel: it needs this weir or a later one, the \
                 same key, plain routing, and UDP port {PORT} open"
            )
        })
    }
}
