//! Follows a new connection through one frontend, as the programs do.

use std::net::{IpAddr, SocketAddr};

use weir_abi::policy::{self, TrafficPolicy};
use weir_abi::{Backend, tick};

use super::balancing::{self, Passage};
use super::endpoints::{nodes_with_endpoints, port_title};
use super::prose::enumerate;
use super::{Client, Explainer, Finding, Outcome, Path, Route};
use crate::model::{
    FrontendKind, ServiceView, WantedFrontend, WantedPort, describe_frontend, family_name,
};

struct Walk<'a> {
    explainer: Explainer<'a>,
    view: &'a ServiceView<'a>,
    port: &'a WantedPort,
    frontend: &'a WantedFrontend,
    /// If the frontend tunnels.
    passage: Option<Passage>,
    steps: Vec<String>,
    findings: &'a mut Vec<Finding>,
}

impl Explainer<'_> {
    pub(super) fn path(
        self,
        view: &ServiceView<'_>,
        port: &WantedPort,
        frontend: &WantedFrontend,
        findings: &mut Vec<Finding>,
    ) -> Path {
        let clients = match self.from {
            Some(from) => vec![self.site.classify(from, self.model)],
            None => vec![Client::Pod, Client::Node, Client::Outside],
        };
        let tunnels = frontend.kind != FrontendKind::ClusterIp && view.balancing().tunnels();
        let passage =
            (tunnels && clients.contains(&Client::Outside)).then(|| self.passage(view, port));
        let mut walk =
            Walk { explainer: self, view, port, frontend, passage, steps: Vec::new(), findings };
        let routes = match walk.admit() {
            Err(outcome) => clients.iter().map(|client| ended(*client, outcome)).collect(),
            Ok(()) => walk.route_all(&clients),
        };
        Path {
            service: view.service.key.as_str().into(),
            kind: frontend.kind.to_string(),
            frontend: describe_frontend(&frontend.key),
            port_name: port.port.name.to_string(),
            steps: walk.steps,
            routes,
        }
    }
}

fn ended(client: Client, outcome: Outcome) -> Route {
    Route { client, outcome, backends: Vec::new(), masqueraded: false }
}

fn socket(backend: &Backend) -> SocketAddr {
    SocketAddr::new(backend.address.into(), backend.port)
}

impl Walk<'_> {
    /// The checks that come before a backend is chosen.
    fn admit(&mut self) -> Result<(), Outcome> {
        let (site, key) = (self.explainer.site, self.frontend.key);
        let address = key.address.to_ip(key.family);
        match self.frontend.kind {
            FrontendKind::ClusterIp if site.is_own(address) => {
                let message = format!(
                    "{address} is assigned to a device of this node, as NodeLocal DNSCache does, so \
                     weir leaves it to whatever listens there."
                );
                self.findings.push(Finding::note("LocalClusterIP", message));
                self.steps.push("The node holds this address, so nothing is translated.".into());
                return Err(Outcome::Untouched);
            }
            FrontendKind::NodePort => {
                let own = site.node_port_addresses().filter(|ip| ip.is_ipv4() == address.is_ipv4());
                let own: Vec<_> = own.collect();
                if !own.is_empty() {
                    self.steps.push(format!("It answers on the node's {}.", enumerate(own)));
                }
            }
            FrontendKind::LoadBalancer => self.check_source()?,
            _ => {}
        }
        if !self.port.has_endpoints {
            self.steps.push("No endpoint is usable, so connections are refused at once.".into());
            return Err(Outcome::Refused);
        }
        Ok(())
    }

    fn check_source(&mut self) -> Result<(), Outcome> {
        let ranges = &self.frontend.source_ranges;
        let listed = enumerate(ranges);
        match self.explainer.from {
            _ if ranges.is_empty() => {
                if self.port.has_endpoints && !self.view.service.source_ranges().is_empty() {
                    let family = family_name(self.port.family);
                    self.steps.push(format!("Its source ranges do not restrict {family} clients."));
                }
            }
            None => self.steps.push(format!(
                "Only clients in {listed} are admitted; all others, pods too, are dropped."
            )),
            Some(from) if ranges.iter().any(|range| range.contains(&from)) => {
                self.steps.push(format!("{from} is within the source ranges."));
            }
            Some(from) => {
                let message = format!(
                    "{from} is outside the loadBalancerSourceRanges ({listed}), so its traffic to \
                     the balancer's address is dropped."
                );
                self.findings.push(Finding::problem("OutsideSourceRanges", message));
                self.steps.push(format!("{from} is outside the source ranges, so it is dropped."));
                return Err(Outcome::Dropped);
            }
        }
        Ok(())
    }

    /// Clients that fare alike share a sentence.
    fn route_all(&mut self, clients: &[Client]) -> Vec<Route> {
        let mut routes: Vec<_> = clients.iter().map(|client| self.route(*client)).collect();
        self.apply_affinity(&mut routes);
        let is_local = clients.iter().all(|client| self.is_kept_local(*client));
        let set = if is_local { &self.port.local } else { &self.port.cluster };
        self.steps.extend(balancing::choice(self.view, self.port, set));
        let mut fates: Vec<(String, Vec<String>)> = Vec::new();
        for route in &routes {
            let (fate, who) = (self.fate(route), self.who(route.client));
            match fates.iter_mut().find(|(known, _)| *known == fate) {
                Some((_, all)) => all.push(who),
                None => fates.push((fate, vec![who])),
            }
        }
        for (fate, who) in fates {
            let who = if who.len() == 3 { "any client".into() } else { enumerate(who) };
            self.steps.push(format!("From {who}, {fate}."));
        }
        if let Some(passage) = self.passage.take() {
            self.steps.extend(passage.steps);
            self.findings.extend(passage.findings);
        }
        if routes.iter().any(|route| route.outcome == Outcome::Dropped) {
            self.report_no_local_endpoint();
        }
        routes
    }

    /// What the programs take the client for.
    fn as_seen(&self, client: Client) -> policy::Client {
        match client {
            Client::Node => policy::Client::Node,
            Client::Pod if self.explainer.site.detects_pods(self.port.family) => {
                policy::Client::Pod
            }
            Client::Pod | Client::Outside => policy::Client::Outside,
        }
    }

    fn rules(&self) -> TrafficPolicy {
        let internal = self.frontend.kind == FrontendKind::ClusterIp;
        TrafficPolicy { internal, local: self.frontend.local_policy }
    }

    fn is_kept_local(&self, client: Client) -> bool {
        self.rules().uses_local_set(self.as_seen(client))
    }

    fn route(&self, client: Client) -> Route {
        let set = if self.is_kept_local(client) { &self.port.local } else { &self.port.cluster };
        if set.is_empty() {
            return ended(client, Outcome::Dropped);
        }
        let config = &self.explainer.site.config;
        let masqueraded = self.rules().masquerades(self.as_seen(client), config, self.port.family)
            && self.unmasqueraded(client) < set.len();
        let backends = set.iter().map(socket).collect();
        Route { client, outcome: Outcome::Forwarded, backends, masqueraded }
    }

    /// How many backends the tunnel shows this client's address to.
    fn unmasqueraded(&self, client: Client) -> usize {
        let passage = self.passage.as_ref().filter(|_| client == Client::Outside);
        passage.map_or(0, |passage| passage.unmasqueraded)
    }

    fn apply_affinity(&mut self, routes: &mut [Route]) {
        let Some(timeout) = self.port.affinity else { return };
        let seconds = timeout.as_secs();
        let live = self.explainer.site.live.as_ref();
        let remembered = live.and_then(|live| live.affinity.get(&self.port.id));
        let fresh = remembered.filter(|(_, idle)| *idle < tick::from_duration(timeout));
        let message = match (fresh.map(|(backend, _)| socket(backend)), self.explainer.from, routes)
        {
            (Some(backend), Some(from), [route]) if route.backends.contains(&backend) => {
                route.backends = vec![backend];
                format!(
                    "Session affinity holds {from} to {backend} on {}, until it has made no new \
                     connection for {seconds} s.",
                    port_title(self.view, self.port)
                )
            }
            _ => format!(
                "Session affinity keeps each client address on the backend that it got first, until \
                 it has made no new connection for {seconds} s. Clients behind one NAT share one."
            ),
        };
        self.findings.push(Finding::note("SessionAffinity", message));
    }

    fn who(&self, client: Client) -> String {
        let kind = match client {
            Client::Pod => "a pod",
            Client::Node => "the node itself",
            Client::Outside => "outside",
        };
        self.explainer.from.map_or(kind.into(), |from| format!("{from} ({kind})"))
    }

    fn fate(&self, route: &Route) -> String {
        let local = self.is_kept_local(route.client);
        if route.outcome == Outcome::Dropped {
            return format!(
                "traffic is dropped: {} is Local, and this node has no backend",
                self.policy()
            );
        }
        let place = if local {
            format!(" on this node, as {} is Local", self.policy())
        } else {
            String::new()
        };
        let choice = match &route.backends[..] {
            [only] => format!("connections go to {only}{place}"),
            all => format!("each connection goes to one of {}{place}", enumerate(all)),
        };
        let from = self.explainer.from;
        let calls_itself = route.backends.iter().any(|backend| Some(backend.ip()) == from);
        let source = match route.client {
            Client::Node => "an address of this node",
            _ if route.masqueraded && self.unmasqueraded(route.client) > 0 => {
                "the client's address where the tunnel reaches, and otherwise one of this node"
            }
            _ if route.masqueraded => "an address of this node",
            _ if calls_itself => {
                "the client's address, or the Service's if it is the client itself"
            }
            _ => "the client's address",
        };
        format!("{choice}; the backend sees {source}")
    }

    fn policy(&self) -> &'static str {
        match self.frontend.kind {
            FrontendKind::ClusterIp => "internalTrafficPolicy",
            _ => "externalTrafficPolicy",
        }
    }

    fn report_no_local_endpoint(&mut self) {
        let nodes = nodes_with_endpoints(self.view, self.port);
        let elsewhere = match nodes.len() {
            0 => "Its endpoints have no nodeName, so they are local nowhere.".into(),
            1 => format!("The node {} has one.", enumerate(nodes)),
            _ => format!("The nodes {} have one.", enumerate(nodes)),
        };
        let (victims, remedy) = match (self.frontend.kind, self.view.service.health_check_port()) {
            (FrontendKind::ClusterIp, _) => ("traffic to the ClusterIP", String::new()),
            (_, Some(port)) => (
                "outside traffic",
                format!(
                    " A balancer must check port {port}, which fails here, or clients time out."
                ),
            ),
            (_, None) => {
                ("outside traffic", " Send traffic only there, or clients time out.".into())
            }
        };
        let message = format!(
            "{} is Local and this node has no usable endpoint, so {victims} is dropped here. \
             {elsewhere}{remedy}",
            self.policy()
        );
        self.findings.push(Finding::problem("NoLocalEndpoint", message));
        let from_pod =
            |from: IpAddr| self.explainer.site.classify(from, self.explainer.model) == Client::Pod;
        if self.frontend.kind != FrontendKind::ClusterIp
            && !self.explainer.site.detects_pods(self.port.family)
            && self.explainer.from.is_none_or(from_pod)
        {
            let message = "With no --cluster-cidr or other --detect-local-mode, pods count as \
                           outside clients, so theirs is dropped too.";
            self.findings.push(Finding::note("PodsNotDetected", message.into()));
        }
    }
}
