//! Causes that lie in a port's endpoints.

use std::collections::BTreeSet;

use super::prose::enumerate;
use super::{Explainer, Finding};
use crate::inspect::backends::{Failing, Standing};
use crate::model::{Basis, Candidate, Protocol, ServicePort, ServiceView, WantedPort, family_name};
use crate::units::most;

impl Explainer<'_> {
    /// The port's backends that fail, have just returned, or weigh nothing.
    pub(super) fn backend_findings(
        self,
        view: &ServiceView<'_>,
        port: &WantedPort,
    ) -> Vec<Finding> {
        let (service, protocol) = (view.id(), port.port.protocol.number());
        let is_of_port = |one: &&Failing| {
            port.cluster.iter().chain(&port.local).any(|it| one.concerns(service, it, protocol))
        };
        let failing =
            self.site.failing.iter().filter(|one| one.is_worth_telling()).filter(is_of_port);
        let finding = |one: &Failing| {
            let with_cause = format!("{} {}", one.sentence(), one.likely_cause());
            match one.state {
                Standing::Ejected => Finding::problem("BackendEjected", with_cause),
                Standing::Suspect => Finding::problem("BackendFails", with_cause),
                Standing::Returned => Finding::note("BackendReturned", one.sentence()),
            }
        };
        let drained = view.drained(port);
        let drained = (!drained.is_empty()).then(|| {
            let message = format!(
                "New flows avoid {}, whose weight is 0; open ones go on.",
                enumerate(drained)
            );
            Finding::note("WeightIsZero", message)
        });
        failing.take(most(10)).map(finding).chain(drained).collect()
    }

    pub(super) fn endpoint_findings(
        self,
        view: &ServiceView<'_>,
        port: &WantedPort,
    ) -> Option<Finding> {
        let candidates = view.candidates(&port.port, port.family);
        let ready: Vec<_> = candidates.iter().filter(|one| one.endpoint.conditions.ready).collect();
        let name = port_title(view, port);
        let narrowed = |place: String| {
            let message = format!(
                "Hints narrow the choice for {name} to {} of {} ready endpoints: those meant for \
                 {place}.",
                port.cluster.len() + view.drained(port).len(),
                ready.len()
            );
            (port.cluster.len() + view.drained(port).len() < ready.len())
                .then(|| Finding::note("NarrowedByHints", message))
        };
        let zone = self.model.node().and_then(|node| node.zone.as_deref());
        match port.cluster_basis {
            Basis::Empty if candidates.is_empty() => Some(no_candidates(view, port)),
            Basis::Empty => {
                let message = format!(
                    "No endpoint of {name} is ready: {}. Look at the pods' readiness probes with \
                     `kubectl describe -n {} pods`.",
                    enumerate(candidates.iter().map(condition)),
                    view.service.key.namespace()
                );
                Some(Finding::problem("NoReadyEndpoints", message))
            }
            Basis::Terminating => {
                let message = format!(
                    "No endpoint of {name} is ready, so those that are terminating and still serve \
                     take its connections."
                );
                Some(Finding::problem("OnlyTerminating", message))
            }
            Basis::NodeHints => narrowed("this node".into()),
            Basis::ZoneHints => narrowed(format!("this node's zone, {}", zone.unwrap_or_default())),
            Basis::Ready if ready.iter().all(|one| one.endpoint.hints.is_none()) => None,
            Basis::Ready => {
                let why = match zone {
                    _ if ready.iter().any(|one| one.endpoint.hints.is_none()) => {
                        "some ready endpoints have none".into()
                    }
                    Some(zone) => format!("they choose none for this node or its zone, {zone}"),
                    None => "this node has no label topology.kubernetes.io/zone".into(),
                };
                Some(Finding::note(
                    "HintsIgnored",
                    format!("The hints of {name} are ignored: {why}."),
                ))
            }
        }
    }
}

/// With its family, if the Service has two.
pub(super) fn port_title(view: &ServiceView<'_>, port: &WantedPort) -> String {
    let ServicePort { port: number, protocol, .. } = port.port;
    let title = if port.port.is_of_ranges() {
        format!("the {protocol} ranges")
    } else {
        format!("port {number}/{protocol}")
    };
    if view.service.cluster_ips.iter().all(Option::is_some) {
        return format!("{title} in {}", family_name(port.family));
    }
    title
}

/// The other nodes whose endpoints of this port would be used there.
pub(super) fn nodes_with_endpoints(view: &ServiceView<'_>, port: &WantedPort) -> BTreeSet<String> {
    let candidates = view.candidates(&port.port, port.family);
    let usable = candidates.iter().map(|one| one.endpoint);
    let usable = usable.filter(|one| one.conditions.ready || one.conditions.is_draining());
    usable.filter_map(|endpoint| endpoint.node.as_deref().map(String::from)).collect()
}

fn condition(candidate: &Candidate<'_>) -> String {
    let endpoint = candidate.endpoint;
    let state = if endpoint.conditions.terminating { "terminating" } else { "not ready" };
    format!("{} is {state}", endpoint.address)
}

fn no_candidates(view: &ServiceView<'_>, port: &WantedPort) -> Finding {
    let (key, name) = (&view.service.key, port_title(view, port));
    let filled = || view.slices.iter().filter(|slice| !slice.endpoints.is_empty());
    let of_family = || filled().filter(|slice| slice.family == port.family);
    if of_family().next().is_some() {
        let offered = of_family().flat_map(|slice| &slice.ports);
        let offered: BTreeSet<_> = offered.map(|one| named(&one.name, one.protocol)).collect();
        let message = format!(
            "The port names do not match: the Service's {name} is {}, and its slices offer {}. A \
             slice's port must have the same name and protocol; a named targetPort must be among \
             the pods' ports.",
            named(&port.port.name, port.port.protocol),
            enumerate(offered)
        );
        return Finding::problem("PortMismatch", message);
    }
    let cause = if filled().next().is_some() {
        format!("none of its pods has an {} address", family_name(port.family))
    } else if view.slices.is_empty() {
        format!("no EndpointSlice has the label kubernetes.io/service-name={}", key.name())
    } else {
        "its slices are empty, so its selector matches no running pod".into()
    };
    Finding::problem("NoEndpoints", format!("It has no endpoint for {name}: {cause}."))
}

fn named(name: &str, protocol: Protocol) -> String {
    if name.is_empty() { format!("unnamed ({protocol})") } else { format!("{name:?} ({protocol})") }
}
