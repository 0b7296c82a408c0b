//! Causes that lie in a Service as a whole, or in the node.

use ipnet::IpNet;
use weir_abi::family;

use super::prose::enumerate;
use super::{Explainer, Finding, balancer, balancing};
use crate::inspect::verify;
use crate::model::{Problem, Service, ServiceView, Skip, family_name};

impl Explainer<'_> {
    pub(super) fn node_findings(self) -> Vec<Finding> {
        let mut findings = Vec::new();
        if self.model.node().is_none() {
            let name = &self.model.policy().node_name;
            findings.push(Finding::problem(
                "UnknownNode",
                format!(
                    "The cluster has no Node named {name}, so no endpoint counts as local. Name the \
                     node with --node, or give the agent the right --hostname-override."
                ),
            ));
        }
        if self.site.live.as_ref().is_some_and(|live| live.draining) {
            let message = "weir is draining: it leaves every new connection to kube-proxy.";
            findings.push(Finding::problem("Draining", message.into()));
        }
        let mut pod_ranges = self.site.pod_networks();
        let assigned = self.model.node().into_iter().flat_map(|node| &node.pod_cidrs);
        let beyond =
            |range: &&IpNet| !self.site.pod_networks().iter().any(|wide| wide.contains(*range));
        pod_ranges.extend(assigned.filter(beyond));
        let harm = "hosts on that network are taken for pods, and replies to them may go astray";
        findings.extend(self.overlaps("The pod range", &pod_ranges, harm));
        findings.extend(self.overlaps("The Service range", &self.model.service_cidrs(), SHADOWED));
        findings
    }

    fn overlaps(self, what: &str, ranges: &[IpNet], harm: &str) -> Vec<Finding> {
        let pairs =
            ranges.iter().flat_map(|range| self.site.networks.iter().map(move |own| (range, own)));
        pairs
            .filter(|(range, (own, _))| range.contains(own) || own.contains(*range))
            .map(|(range, (own, device))| {
                let own = match device {
                    Some(device) => format!("network {own} on {device}"),
                    None => format!("address {}", own.addr()),
                };
                Finding::problem(
                    "RangeOverlap",
                    format!(
                        "{what} {range} overlaps the node's own {own}: {harm}. A cluster that runs \
                         inside another needs ranges that the outer one does not use."
                    ),
                )
            })
            .collect()
    }

    pub(super) fn service_findings(self, view: &ServiceView<'_>) -> Vec<Finding> {
        let service = view.service;
        let mut findings: Vec<_> =
            view.problems().iter().map(|one| problem(service, one)).collect();
        if let Some(skip) = &service.skip {
            findings.push(skipped(service, skip));
            return findings;
        }
        if service.ports.is_empty() && view.annotations.port_ranges.is_empty() {
            findings.push(Finding::problem("NoPorts", "It has no port to serve.".into()));
        }
        findings.extend(balancer::findings(service));
        findings.extend(balancing::idle_annotation(view));
        findings.extend(self.family_findings(service));

        // Without ServiceCIDRs, the ClusterIP is all that is known of the Service range.
        let known = self.model.service_cidrs();
        let ips = service.cluster_ips.into_iter().flatten().filter(|ip| !self.site.is_own(*ip));
        let unlisted = ips.filter(|ip| !known.iter().any(|range| range.contains(ip)));
        findings.extend(self.overlaps(
            "The ClusterIP",
            &unlisted.map(IpNet::from).collect::<Vec<_>>(),
            SHADOWED,
        ));

        let differences =
            self.site.live.as_ref().map(|live| verify::differences_of(view, &live.contents));
        if let Some(differences) = differences.filter(|differences| !differences.is_empty()) {
            let mut entries: Vec<_> =
                differences.iter().map(|difference| &difference.entry).collect();
            entries.dedup();
            findings.push(Finding::problem(
                "NotProgrammed",
                format!(
                    "The maps do not yet hold what is described here; they differ in: {}. \
                     `weir verify` lists how, and `weir status` says why the agent is behind.",
                    enumerate(entries)
                ),
            ));
        }
        findings
    }

    fn family_findings(self, service: &Service) -> Vec<Finding> {
        let mut findings = Vec::new();
        for wanted in [family::IPV4, family::IPV6] {
            let name = family_name(wanted);
            let mut add = |message| findings.push(Finding::problem("MissingFamily", message));
            if service.cluster_ip(wanted).is_some() {
                if !self.model.policy().families[family::index(wanted)] {
                    add(format!(
                        "This node's kernel has no {name}, so it is not served in {name}."
                    ));
                }
                continue;
            }
            let external =
                service.external_ips.iter().copied().filter(|ip| family::of(*ip) == wanted);
            for ip in external.chain(service.vips(wanted)) {
                add(format!("{ip} is not served, since the Service has no {name} ClusterIP."));
            }
            if let Some(from) = self.from.filter(|from| family::of(*from) == wanted) {
                add(format!("{from} cannot reach it, since the Service has no {name} ClusterIP."));
            }
        }
        findings
    }
}

const SHADOWED: &str = "a Service hides the host on that network that has its address";

fn problem(service: &Service, problem: &Problem) -> Finding {
    let message = match problem {
        Problem::LostClaim(lost) => format!(
            "{problem}. Traffic goes to {}; {} gets it once that Service lets go.",
            lost.winner, service.key
        ),
        _ => format!("An entry is not valid: {problem}."),
    };
    Finding::problem(problem.reason(), message)
}

fn skipped(service: &Service, skip: &Skip) -> Finding {
    match skip {
        Skip::Headless => Finding::note(
            "Headless",
            "It is headless (clusterIP: None), so weir has nothing to serve: DNS gives clients the \
             pods' own addresses."
                .into(),
        ),
        Skip::ExternalName(name) => Finding::note(
            "ExternalName",
            format!("It is of type ExternalName, so weir has nothing to serve: DNS answers with {name}."),
        ),
        Skip::OtherProxy(proxy) => Finding::note(
            "OtherProxy",
            format!(
                "Its label service.kubernetes.io/service-proxy-name gives it to the proxy {proxy:?}, \
                 so weir leaves it alone. To have weir serve it: kubectl label -n {} service {} \
                 service.kubernetes.io/service-proxy-name-",
                service.key.namespace(),
                service.key.name()
            ),
        ),
        Skip::NoClusterIp => Finding::problem(
            "NoClusterIP",
            "It has no valid spec.clusterIP, so none of its addresses is served. An API server \
             assigns one; a manifest must name it."
                .into(),
        ),
    }
}
