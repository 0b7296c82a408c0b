//! Who asks which frontend, and what can come of it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use weir_lab::{Addresses, Failure, Family, Host, Lab, Protocol, addresses};

use super::case::{Case, Flag, Ingress, Kind, Ranges, Spec};
use super::objects::Place;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Client {
    Outside,
    /// Outside the cluster, and outside the source ranges that admit the first.
    Stranger,
    Pod,
    /// The pod `a1`, which may be sent to itself.
    BackendPod,
    Node,
    OtherNodesPod,
    OtherNode,
}

impl Client {
    const ALL: [Self; 7] = [
        Self::Outside,
        Self::Stranger,
        Self::Pod,
        Self::BackendPod,
        Self::Node,
        Self::OtherNodesPod,
        Self::OtherNode,
    ];

    /// The node's number, if this is a node.
    pub fn node(self) -> Option<u8> {
        match self {
            Self::Node => Some(1),
            Self::OtherNode => Some(2),
            _ => None,
        }
    }

    pub fn host(self, lab: &Lab) -> &Host {
        match self {
            Self::Outside | Self::Stranger => &lab.client,
            Self::Pod => &lab.c1,
            Self::BackendPod => &lab.a1,
            Self::Node => &lab.n1,
            Self::OtherNodesPod => &lab.c2,
            Self::OtherNode => &lab.n2,
        }
    }
}

/// The balancer and external addresses are routed to the first node, and the ports are on it.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Frontend {
    ClusterIp,
    Balancer,
    MovedBalancer,
    ExternalIp,
    NodePort,
    /// On the pods' gateway, an address of the node that its Node object does not list.
    GatewayNodePort,
    LoopbackNodePort,
    HealthCheck,
}

impl Frontend {
    const ALL: [Self; 8] = [
        Self::ClusterIp,
        Self::Balancer,
        Self::MovedBalancer,
        Self::ExternalIp,
        Self::NodePort,
        Self::GatewayNodePort,
        Self::LoopbackNodePort,
        Self::HealthCheck,
    ];

    /// Whether a proxy could think that `spec` asks for this.
    fn is_suggested_by(self, spec: &Spec) -> bool {
        let is_balancer = spec.kind == Kind::LoadBalancer;
        match self {
            Self::ClusterIp => true,
            Self::Balancer => is_balancer,
            Self::MovedBalancer => is_balancer && spec.ingress == Ingress::Moved,
            Self::ExternalIp => spec.has(Flag::ExternalIp),
            Self::NodePort | Self::GatewayNodePort | Self::LoopbackNodePort => {
                spec.kind != Kind::ClusterIp
            }
            Self::HealthCheck => is_balancer && spec.has(Flag::ExternalLocal),
        }
    }

    fn is_asked_by(self, client: Client, spec: &Spec) -> bool {
        match self {
            Self::LoopbackNodePort => client == Client::Node,
            Self::GatewayNodePort => matches!(client, Client::Node | Client::Pod),
            Self::HealthCheck => client == Client::Outside,
            _ => client != Client::Stranger || spec.ranges != Ranges::Unset,
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Question {
    pub step: usize,
    pub service: usize,
    pub client: Client,
    pub frontend: Frontend,
    pub protocol: Protocol,
    pub family: Family,
}

impl Question {
    /// Covers every frontend that the Service has had so far, since those that went must be gone.
    pub fn all(case: &Case, service: usize, step: usize) -> Vec<Self> {
        let history: Vec<_> = (0..=step).filter_map(|step| case.spec(service, step)).collect();
        let Some(spec) = history.last() else { return Vec::new() };
        let mut questions = Vec::new();
        for frontend in Frontend::ALL {
            if !history.iter().any(|spec| frontend.is_suggested_by(spec)) {
                continue;
            }
            let protocols: &[_] = if frontend == Frontend::HealthCheck {
                &[Protocol::Tcp]
            } else {
                &Protocol::COMMON
            };
            for client in Client::ALL.into_iter().filter(|&it| frontend.is_asked_by(it, spec)) {
                for &protocol in protocols {
                    let question =
                        |family| Self { step, service, client, frontend, protocol, family };
                    questions.extend(Family::ALL.map(question));
                }
            }
        }
        questions
    }

    pub fn target(self, place: Place) -> SocketAddr {
        const LOOPBACK: Addresses = Addresses { v4: Ipv4Addr::LOCALHOST, v6: Ipv6Addr::LOCALHOST };
        let service = place.blank();
        let (port, node_port) = (service.ports[0].port, service.ports[0].node_port);
        let (addresses, port) = match self.frontend {
            Frontend::ClusterIp => (service.cluster_ips, port),
            Frontend::Balancer => (place.balancer(), port),
            Frontend::MovedBalancer => (place.moved_balancer(), port),
            Frontend::ExternalIp => (place.external_ip(), port),
            Frontend::NodePort => (addresses::node(1), node_port),
            Frontend::GatewayNodePort => (addresses::pod_network(1).plus(1), node_port),
            Frontend::LoopbackNodePort => (LOOPBACK, node_port),
            Frontend::HealthCheck => (addresses::node(1), service.health_port),
        };
        addresses.at(self.family, port)
    }
}

impl fmt::Display for Question {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { step, service, client, frontend, protocol, family } = self;
        let (protocol, family) = (protocol.name(), family.name());
        write!(formatter, "{client:?} to {frontend:?} of Service {service} ")?;
        write!(formatter, "over {protocol} and {family}, after step {step}")
    }
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Outcome {
    /// A backend answered, and saw this source address.
    Answer {
        by: String,
        source: IpAddr,
    },
    /// A health check's status and body.
    Page(u16, String),
    Refused,
    Silence,
    Failed(Failure),
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Answer { by, source } => write!(formatter, "{by} saw {source}"),
            Self::Page(status, body) => write!(formatter, "{status} {body:?}"),
            Self::Refused => formatter.write_str("refused"),
            Self::Silence => formatter.write_str("no answer"),
            Self::Failed(failure) => failure.fmt(formatter),
        }
    }
}
