//! What the agent derives from Services and EndpointSlices.

use core::net::IpAddr;

use bytemuck::{Pod, Zeroable};

use crate::{Address, family};

/// A NodePort has the address [`Address::ANY`].
///
/// With port and protocol zero, the key marks a live ClusterIP for
/// [`Config::guard_service_ranges`](crate::Config::guard_service_ranges).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct FrontendKey {
    pub address: Address,
    pub port: u16,
    pub protocol: u8,
    pub family: u8,
    pub reserved: u32,
}

impl FrontendKey {
    pub const fn new(address: Address, port: u16, protocol: u8, family: u8) -> Self {
        Self { address, port, protocol, family, reserved: 0 }
    }
}

/// Values of [`Frontend::kind`].
pub mod frontend_kind {
    pub const CLUSTER_IP: u8 = 1;
    pub const NODE_PORT: u8 = 2;
    pub const LOAD_BALANCER: u8 = 3;
    pub const EXTERNAL_IP: u8 = 4;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Frontend {
    /// Repeats the key: a hash map may reuse a replaced element while a program still reads it.
    pub key: FrontendKey,
    /// The key into `weir_services`.
    pub service: u64,
    /// Names the Service's port in this family, for affinity and membership.
    pub service_port: u64,
    pub cluster_set: u64,
    pub local_set: u64,
    /// The list in `weir_ranges` that a client must be in; zero admits all.
    pub source_ranges: u64,
    pub cluster_count: u32,
    pub local_count: u32,
    /// In ticks; zero for no affinity.
    pub affinity_timeout: u32,
    /// The index into `weir_traffic`; zero for uncounted.
    pub traffic_slot: u16,
    pub kind: u8,
    /// 1 if the traffic policy that governs this kind of frontend is `Local`.
    pub local_policy: u8,
    /// 1 if any node has a usable endpoint. An empty set drops if so, and refuses if not.
    pub has_endpoints: u8,
    pub reserved: [u8; 7],
}

/// A set is immutable, and its slots count from zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct BackendKey {
    pub set: u64,
    pub slot: u32,
    pub reserved: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct Backend {
    pub address: Address,
    pub port: u16,
    /// 1 if the endpoint is on this node.
    pub local: u8,
    pub reserved: [u8; 5],
}

/// Present for the endpoints of UDP ports and of ports with affinity, and for the local ones of ports
/// that tunnel. The programs ask it whether a backend that was chosen earlier, or elsewhere, may be
/// used.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct MemberKey {
    pub service_port: u64,
    pub address: Address,
    pub port: u16,
    pub reserved: [u8; 6],
}

impl MemberKey {
    pub const fn new(service_port: u64, address: Address, port: u16) -> Self {
        Self { service_port, address, port, reserved: [0; 6] }
    }
}

/// An endpoint that is serving or in a set; its UDP flows stay while it has an entry.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Member {
    pub in_cluster_set: u8,
    pub in_local_set: u8,
    pub reserved: [u8; 2],
}

/// One prefix of an immutable list.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct RangeKey {
    /// In bits, over all of the fields below.
    pub prefix_length: u32,
    pub family: u32,
    pub list: u64,
    pub address: Address,
}

impl RangeKey {
    /// The list that holds the cluster's ServiceCIDRs; the only one that changes in place.
    pub const SERVICE_RANGES: u64 = 0;
    const FULL_LENGTH: u32 = 32 + 64 + 128;

    /// The key that looks `address` up in `list`.
    pub const fn host(list: u64, address: Address, family: u8) -> Self {
        Self { prefix_length: Self::FULL_LENGTH, family: family as u32, list, address }
    }

    /// `length` counts within the address's own family, as in CIDR notation.
    pub fn prefix(list: u64, network: IpAddr, length: u8) -> Self {
        let width = if network.is_ipv4() { 32 } else { 128 };
        Self {
            prefix_length: Self::FULL_LENGTH - width + u32::from(length),
            ..Self::host(list, network.into(), family::of(network))
        }
    }

    /// The network and length that [`Self::prefix`] was given.
    pub fn cidr(&self) -> (IpAddr, u8) {
        let network = IpAddr::from(self.address);
        let width = if network.is_ipv4() { 32 } else { 128 };
        let length = (self.prefix_length + width).saturating_sub(Self::FULL_LENGTH);
        (network, u8::try_from(length).unwrap_or(u8::MAX))
    }
}

/// What the commands and the health checks need to know of a Service while the API is away.
#[repr(C)]
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
pub struct Service {
    /// Padded with zeroes.
    pub namespace: [u8; 64],
    pub name: [u8; 64],
    /// Ready endpoints on this node, by [`family::index`].
    pub local_endpoints: [u32; 2],
    /// Zero for none.
    pub health_check_node_port: u16,
    /// 1 where the Service has a ClusterIP, by [`family::index`].
    pub families: [u8; 2],
    pub reserved: u32,
}

/// Lets traffic to other ports skip the frontend lookups. Set before a frontend is added; a flag
/// that outlives its frontends costs only the lookup.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct PortUse {
    /// 1 if a frontend with an address may use this port.
    pub frontend: u8,
    pub node_port: u8,
    pub reserved: [u8; 6],
}

#[doc(hidden)]
impl PortUse {
    /// For a frontend that is no range.
    pub fn add_port(&mut self, frontend: &Frontend) {
        let is_node_port = frontend.key.address == Address::ANY;
        *if is_node_port { &mut self.node_port } else { &mut self.frontend } = 1;
        if frontend.balancing().tunnels() {
            self.set_tunnelled();
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct AffinityKey {
    pub service_port: u64,
    /// A pod that is served in its socket is known by its network namespace's cookie instead.
    pub client: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Affinity {
    pub backend: Backend,
    /// The tick of the client's last new flow.
    pub used: u32,
    /// The Service's timeout at that time, in ticks.
    pub reserved: u32,
}

#[doc(hidden)]
impl Affinity {
    #[inline]
    pub const fn has_expired(&self, now: u32) -> bool {
        crate::tick::since(self.used, now) > self.reserved
    }
}

/// A Service's totals, over both directions.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
    pub flows: u64,
}
