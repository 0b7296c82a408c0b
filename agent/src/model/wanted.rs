use std::time::Duration;

use ipnet::IpNet;
use weir_abi::{Backend, FrontendKey, Member, MemberKey, family};

use super::{Basis, FrontendKind, Problem, ServiceKey, ServicePort};

/// All that one Service should have in the maps.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct WantedService {
    pub key: ServiceKey,
    /// The key into `weir_services`.
    pub id: u64,
    /// The value in `weir_services`, which is also the health check's answer.
    pub record: weir_abi::Service,
    /// In nftables mode, the keys that mark its ClusterIPs as live.
    pub markers: Vec<FrontendKey>,
    pub ports: Vec<WantedPort>,
    pub problems: Vec<Problem>,
}

/// One port of a Service in one family.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct WantedPort {
    /// [`weir_abi::Frontend::service_port`].
    pub id: u64,
    pub port: ServicePort,
    pub family: u8,
    /// Sorted.
    pub cluster: Vec<Backend>,
    pub cluster_basis: Basis,
    /// Sorted; empty unless one of the Service's traffic policies is `Local`.
    pub local: Vec<Backend>,
    pub local_basis: Basis,
    /// Sorted by key; empty unless the port is UDP, has affinity, or tunnels.
    pub members: Vec<(MemberKey, Member)>,
    /// Some node has an endpoint that may take new connections.
    pub has_endpoints: bool,
    pub affinity: Option<Duration>,
    /// Only those whose claim it holds.
    pub frontends: Vec<WantedFrontend>,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct WantedFrontend {
    pub key: FrontendKey,
    pub kind: FrontendKind,
    /// The traffic policy that governs this kind of frontend is `Local`.
    pub local_policy: bool,
    /// Sorted. Empty admits every client.
    pub source_ranges: Vec<IpNet>,
}

pub const fn family_name(family: u8) -> &'static str {
    if family == family::IPV6 { "IPv6" } else { "IPv4" }
}
