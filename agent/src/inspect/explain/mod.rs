//! What happens to some traffic on one node, and why, worked out from the agent's own model.

mod address;
mod answer;
mod balancer;
mod balancing;
mod endpoints;
mod figures;
mod findings;
mod path;
mod prose;
mod site;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use anyhow::{Result, ensure};

pub use address::Destination;
pub use answer::{Client, Explanation, Finding, Outcome, Path, Route};
pub(crate) use figures::{Diagnosis, EndpointLine, Usage};
pub use site::{Live, Site};

use crate::model::{FrontendKind, Model, ServiceView, WantedPort, ports_of};

/// Everything that an explanation draws on.
#[derive(Clone, Copy)]
pub struct Explainer<'a> {
    pub model: &'a Model,
    pub site: &'a Site,
    /// The client, if the question is about one.
    pub from: Option<IpAddr>,
}

impl Explainer<'_> {
    /// Every frontend of a Service.
    pub fn service(self, view: &ServiceView<'_>) -> Explanation {
        let mut answer = self.begin(view.service.key.as_str());
        self.add_service(&mut answer, view, |_| true);
        answer.finish()
    }

    /// The frontends of one port, given by its name, its number or its NodePort's.
    pub(crate) fn service_port(self, view: &ServiceView<'_>, asked: &str) -> Result<Explanation> {
        let number = asked.parse::<u16>().ok();
        let is_asked = |port: &WantedPort| {
            let has = |number| port.frontends.iter().any(|it| ports_of(&it.key).contains(&number));
            asked == &*port.port.name || number.is_some_and(has)
        };
        let frontends = view.ports().filter(is_asked).flat_map(|port| port.frontends);
        let keys: Vec<_> = frontends.map(|frontend| frontend.key).collect();
        let key = &view.service.key;
        ensure!(
            !keys.is_empty() || !view.is_served(),
            "{key} has no port {asked}; it has {}",
            prose::enumerate(view.service.ports.iter().map(|port| match &*port.name {
                "" => format!("{}/{}", port.port, port.protocol),
                name => format!("{}/{} ({name})", port.port, port.protocol),
            }))
        );
        let mut answer = self.begin(key.as_str());
        self.add_service(&mut answer, view, |key| keys.contains(key));
        Ok(answer.finish())
    }

    fn begin(self, subject: &str) -> Explanation {
        Explanation {
            subject: subject.into(),
            node: self.model.policy().node_name.clone(),
            from: self.from,
            checked_maps: self.site.live.is_some(),
            findings: self.node_findings(),
            paths: Vec::new(),
        }
    }

    fn add_service(
        self,
        answer: &mut Explanation,
        view: &ServiceView<'_>,
        asked_about: impl Fn(&weir_abi::FrontendKey) -> bool,
    ) {
        let mut findings = self.service_findings(view);
        let mut meets_vip = false;
        for port in view.ports().filter(|port| self.concerns_family(port.family)) {
            let frontends = port.frontends.iter().filter(|frontend| asked_about(&frontend.key));
            let mut frontends: Vec<_> = frontends.collect();
            frontends.sort_by_key(|frontend| frontend.kind);
            if !frontends.is_empty() {
                findings.extend(self.endpoint_findings(view, &port));
                findings.extend(self.backend_findings(view, &port));
            }
            for frontend in frontends {
                meets_vip |= frontend.kind == FrontendKind::LoadBalancer;
                answer.paths.push(self.path(view, &port, frontend, &mut findings));
            }
        }
        // Only a client inside the cluster can skip the balancer.
        let client = self.from.map(|from| self.site.classify(from, self.model));
        if !meets_vip || client == Some(Client::Outside) {
            findings.retain(|finding| finding.reason != balancer::VIP_MODE);
        }
        let name = view.service.key.as_str();
        answer.findings.extend(findings.into_iter().map(|finding| finding.about(name)));
    }

    fn concerns_family(self, family: u8) -> bool {
        self.from.is_none_or(|from| weir_abi::family::of(from) == family)
    }
}
