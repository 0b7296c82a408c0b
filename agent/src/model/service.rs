use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use weir_abi::{family, protocol};

use super::{Invalid, ServiceKey};

/// What weir keeps of a Service. Entries that were not valid are in `invalid` and nowhere else.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Service {
    pub key: ServiceKey,
    /// Empty in a hand-written manifest.
    pub uid: Box<str>,
    /// In Unix seconds. A Service without one counts as the newest.
    pub created: Option<i64>,
    pub kind: ServiceType,
    pub skip: Option<Skip>,
    /// By [`family::index`].
    pub cluster_ips: [Option<IpAddr>; 2],
    pub ports: Box<[ServicePort]>,
    pub external_ips: Box<[IpAddr]>,
    pub balancer: Option<Box<Balancer>>,
    /// `externalTrafficPolicy: Local`, whether or not it counts; see [`Self::is_external_local`].
    pub external_local: bool,
    /// `internalTrafficPolicy: Local`.
    pub internal_local: bool,
    /// The timeout of `sessionAffinity: ClientIP`.
    pub affinity: Option<Duration>,
    pub health_check_node_port: Option<u16>,
    pub invalid: Box<[Invalid]>,
}

impl Service {
    /// A ClusterIP Service with no address or port yet.
    pub fn new(key: ServiceKey) -> Self {
        Self {
            key,
            uid: Box::default(),
            created: None,
            kind: ServiceType::ClusterIp,
            skip: None,
            cluster_ips: [None; 2],
            ports: Box::default(),
            external_ips: Box::default(),
            balancer: None,
            external_local: false,
            internal_local: false,
            affinity: None,
            health_check_node_port: None,
            invalid: Box::default(),
        }
    }

    pub fn cluster_ip(&self, family: u8) -> Option<IpAddr> {
        self.cluster_ips[family::index(family)]
    }

    /// Of two that claim the same, the one with the lesser wins.
    pub(super) fn seniority(&self) -> (i64, &str, &ServiceKey) {
        (self.created.unwrap_or(i64::MAX), &self.uid, &self.key)
    }

    pub fn is_external_local(&self) -> bool {
        self.external_local
            && (self.kind != ServiceType::ClusterIp || !self.external_ips.is_empty())
    }

    /// The health-check port, if the Service is of a kind that has one served.
    pub fn health_check_port(&self) -> Option<u16> {
        let served = self.kind == ServiceType::LoadBalancer && self.external_local;
        self.health_check_node_port.filter(|_| served)
    }

    pub fn ingress(&self) -> &[Ingress] {
        self.balancer.as_ref().map_or(&[], |balancer| &balancer.ingress)
    }

    pub fn source_ranges(&self) -> &[IpNet] {
        self.balancer.as_ref().map_or(&[], |balancer| &balancer.source_ranges)
    }

    /// The balancer addresses that weir serves in one family.
    pub fn vips(&self, wanted: u8) -> impl Iterator<Item = IpAddr> {
        let served = self.ingress().iter().filter(|ingress| ingress.mode == IpMode::Vip);
        served.filter_map(|ingress| ingress.ip).filter(move |ip| family::of(*ip) == wanted)
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ServiceType {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalName,
}

impl fmt::Display for ServiceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ClusterIp => "ClusterIP",
            Self::NodePort => "NodePort",
            Self::LoadBalancer => "LoadBalancer",
            Self::ExternalName => "ExternalName",
        })
    }
}

/// Why a Service is not served at all.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Skip {
    Headless,
    /// With the DNS name that it stands for.
    ExternalName(Box<str>),
    /// With the value of its `service-proxy-name` label.
    OtherProxy(Box<str>),
    NoClusterIp,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct ServicePort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

impl ServicePort {
    /// Stands for all of a Service's ranges of one protocol.
    pub(super) fn of_ranges(protocol: Protocol) -> Self {
        Self { name: "weir/port-ranges".into(), protocol, port: 0, node_port: None }
    }

    pub(crate) const fn is_of_ranges(&self) -> bool {
        self.port == 0
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[repr(u8)]
pub enum Protocol {
    Tcp = protocol::TCP,
    Udp = protocol::UDP,
    Sctp = protocol::SCTP,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub const fn number(self) -> u8 {
        self as u8
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.number() == number)
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The load balancer's side of a Service; boxed, since most Services have none.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Balancer {
    pub ingress: Box<[Ingress]>,
    /// With their host bits cleared.
    pub source_ranges: Box<[IpNet]>,
    pub class: Option<Box<str>>,
    /// Never programmed: kept to explain a status that disagrees.
    pub requested: Box<[RequestedAddress]>,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Ingress {
    pub ip: Option<IpAddr>,
    pub hostname: Option<Box<str>>,
    pub mode: IpMode,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum IpMode {
    Vip,
    Proxy,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct RequestedAddress {
    pub address: IpAddr,
    /// The field or annotation that asks for it.
    pub source: &'static str,
}
