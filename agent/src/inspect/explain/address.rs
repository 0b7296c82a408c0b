//! Finds out whose an address is.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use weir_abi::{Address, FrontendKey, family};

use super::prose::enumerate;
use super::{Explainer, Explanation, Finding};
use crate::model::{Mode, Protocol, Service, ServicePort, ServiceView, describe_ports, ports_of};
use crate::units::{most, plural};

/// `IP`, `IP:PORT` or `IP:PORT/PROTOCOL`; a missing part matches all.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Destination {
    pub ip: IpAddr,
    pub port: Option<u16>,
    pub protocol: Option<Protocol>,
}

impl Destination {
    pub fn parse(text: &str) -> Option<Self> {
        let (address, protocol) = match text.split_once('/') {
            Some((address, name)) => {
                let known =
                    Protocol::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name));
                (address, Some(known?))
            }
            None => (text, None),
        };
        let (ip, port) = match address.parse::<SocketAddr>() {
            Ok(socket) => (socket.ip(), Some(socket.port())),
            Err(_) => (address.trim_matches(['[', ']']).parse::<IpAddr>().ok()?, None),
        };
        Some(Self { ip: ip.to_canonical(), port, protocol })
    }

    fn covers(self, ports: &RangeInclusive<u16>, protocol: u8) -> bool {
        self.port.is_none_or(|asked| ports.contains(&asked))
            && self.protocol.is_none_or(|asked| asked.number() == protocol)
    }

    fn covers_port(self, port: &ServicePort) -> bool {
        self.covers(&(port.port..=port.port), port.protocol.number())
    }

    fn covers_node_port(self, service: &Service) -> bool {
        let covered = |port: &ServicePort| {
            port.node_port
                .is_some_and(|number| self.covers(&(number..=number), port.protocol.number()))
        };
        self.port.is_some() && service.ports.iter().any(covered)
    }

    /// Whether the Service names the address anywhere, served or not.
    fn is_listed_by(self, service: &Service) -> bool {
        let requested = service.balancer.iter().flat_map(|balancer| &balancer.requested);
        service.cluster_ips.contains(&Some(self.ip))
            || service.external_ips.contains(&self.ip)
            || service.ingress().iter().any(|entry| entry.ip == Some(self.ip))
            || requested.into_iter().any(|request| request.address == self.ip)
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.ip, port).fmt(f)?,
            None => self.ip.fmt(f)?,
        }
        self.protocol.map_or(Ok(()), |protocol| write!(f, "/{protocol}"))
    }
}

impl Explainer<'_> {
    /// The frontends at an address, and the Services that ask for it in vain.
    pub fn address(self, to: Destination) -> Explanation {
        let mut views: Vec<_> =
            self.model.keys().filter_map(|key| self.model.service(key)).collect();
        views.sort_by_key(|view| &view.service.key);
        let on_node = self.site.answers_node_ports(to.ip);
        let is_numbered = |protocol| {
            let to = Destination { protocol: Protocol::from_number(protocol), ..to };
            let mut services =
                views.iter().filter(|view| view.is_served()).map(|view| view.service);
            services
                .any(|it| to.is_listed_by(it) && it.ports.iter().any(|port| to.covers_port(port)))
        };
        let asked_about = |key: &FrontendKey| {
            let here = key.address == to.ip.into() || (on_node && key.address == Address::ANY);
            // A port that is listed by its number wins over a range.
            let is_hidden = key.is_range() && to.port.is_some() && is_numbered(key.protocol);
            here && key.family == family::of(to.ip)
                && to.covers(&ports_of(key), key.protocol)
                && !is_hidden
        };

        let mut answer = self.begin(&to.to_string());
        if let Some(from) = self.from.filter(|from| from.is_ipv4() != to.ip.is_ipv4()) {
            let message = format!("{from} and {} are of different families.", to.ip);
            answer.findings.push(Finding::problem("MissingFamily", message));
            return answer.finish();
        }
        let mut claimed = false;
        for view in &views {
            let service = view.service;
            let mut ranges = view.annotations.port_ranges.iter();
            let listed = to.is_listed_by(service)
                && (service.ports.iter().any(|it| to.covers_port(it))
                    || ranges.any(|it| to.covers(&it.ports, it.protocol.number())));
            if listed || (on_node && to.covers_node_port(service)) {
                claimed = true;
                self.add_service(&mut answer, view, asked_about);
            }
        }
        if !claimed {
            answer.findings.extend(self.near_misses(to, &views));
        }
        answer.finish()
    }

    /// Why an address that is no frontend might have been taken for one.
    fn near_misses(self, to: Destination, views: &[ServiceView<'_>]) -> Vec<Finding> {
        let about = |view: &ServiceView<'_>| {
            Some(self.near_miss(to, view)?.about(view.service.key.as_str()))
        };
        let mut findings: Vec<_> = views.iter().filter_map(about).collect();
        if let Some(rest) = findings.len().checked_sub(most(10)).filter(|rest| *rest > 0) {
            findings.truncate(most(10));
            let message = format!("--all shows {} like these.", plural(rest, "more Service"));
            findings.push(Finding::note("MoreServices", message));
        }
        if !findings.is_empty() {
            return findings;
        }
        let range = self.model.service_cidrs().into_iter().find(|range| range.contains(&to.ip));
        let message = match range {
            Some(range) => format!(
                "{} is in the Service range {range}, but no Service has it, so {}. A Service that \
                 is made again gets a new address.",
                to.ip,
                self.by_mode("traffic to it is dropped")
            ),
            None => format!("No Service has {to}, so weir leaves it to the node's routing."),
        };
        vec![Finding::note("NoSuchFrontend", message)]
    }

    fn near_miss(self, to: Destination, view: &ServiceView<'_>) -> Option<Finding> {
        let (service, ip) = (view.service, to.ip);
        let is_own = self.site.is_own(ip);
        if to.is_listed_by(service) {
            let is_cluster_ip = service.cluster_ips.contains(&Some(ip));
            let fate = if is_cluster_ip { self.by_mode("the others are refused") } else { LEFT };
            let ports = service.ports.iter().map(|port| format!("{}/{}", port.port, port.protocol));
            let ranges = view.annotations.port_ranges.iter();
            let ranges = ranges.map(|it| format!("{}/{}", describe_ports(&it.ports), it.protocol));
            let message =
                format!("It has {ip}, but only with {}; {fate}.", enumerate(ports.chain(ranges)));
            return Some(Finding::problem("NoSuchPort", message));
        }
        if to.covers_node_port(service) {
            let why = if is_own {
                "--nodeport-addresses, or the mode's rule for loopback, leaves that address out"
            } else {
                "it is not an address of this node; if it is another's, ask with --node"
            };
            let message =
                format!("It has that NodePort, which does not answer on {ip} here: {why}.");
            return Some(Finding::problem("NotANodePortAddress", message));
        }
        if is_own && to.port.is_some() && to.port == service.health_check_port() {
            let count = view.record().local_endpoints[family::index(family::of(ip))];
            let status = if count == 0 { 503 } else { 200 };
            let message = format!(
                "This is its health-check port. The agent answers {status} there, as the number of \
                 ready endpoints on this node is {count}."
            );
            return Some(Finding::note("HealthCheckPort", message));
        }
        let mut endpoints = view.slices.iter().flat_map(|slice| &slice.endpoints);
        (!is_own && endpoints.any(|endpoint| endpoint.address == ip)).then(|| {
            Finding::note("EndpointAddress", format!("{ip} is one of its endpoints; {LEFT}."))
        })
    }

    fn by_mode(self, in_nftables_mode: &'static str) -> &'static str {
        if self.model.policy().mode == Mode::Nftables { in_nftables_mode } else { LEFT }
    }
}

const LEFT: &str = "weir leaves this traffic to the node's routing";
