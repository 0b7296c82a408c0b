//! What the agent knows of its node and its own settings.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Timeouts};

/// Values of [`FamilyConfig::detector`]: how a pod's traffic is told from the rest.
pub mod detector {
    pub const NONE: u8 = 0;
    /// By its source, which is in `pod_network`.
    pub const CIDR: u8 = 1;
    /// By the device that it came in on: see [`Device::pod_traffic`](super::Device::pod_traffic).
    pub const INTERFACE: u8 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct FamilyConfig {
    pub pod_network: Address,
    /// Over all 128 bits, so an IPv4 mask starts with 96 ones.
    pub pod_mask: Address,
    /// The source that the node's unbound sockets are taken to have.
    pub node_address: Address,
    pub detector: u8,
    /// 1 if the node has no default route, so that its own UDP may never reach a device.
    pub unrouted: u8,
    /// 1 if NodePorts answer the node's own sockets on loopback addresses.
    pub loopback_node_ports: u8,
    pub reserved: [u8; 5],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Config {
    /// By [`family::index`](crate::family::index).
    pub families: [FamilyConfig; 2],
    /// `SO_NETNS_COOKIE` of the node's own network namespace.
    pub host_netns: u64,
    pub timeouts: Timeouts,
    /// How many RSTs and ICMP errors one CPU may send in a tick.
    pub answers_per_tick: u32,
    /// The ports that source translation uses.
    pub snat_first_port: u16,
    pub snat_port_count: u16,
    pub masquerade_all: u8,
    /// 1 for `--forward=direct`.
    pub forward_direct: u8,
    /// 1 for `--socket-lb=all`.
    pub pod_sockets: u8,
    /// 1 to refuse a ClusterIP's other ports and drop the unallocated addresses of the
    /// ServiceCIDRs, as kube-proxy's nftables mode does.
    pub guard_service_ranges: u8,
    pub reserved: [u8; 8],
}

#[doc(hidden)]
impl Config {
    /// Whether source translation takes any unprivileged port once its own range runs short.
    #[inline]
    pub const fn snat_spills(&self) -> bool {
        self.reserved[0] != 0
    }

    pub const fn set_snat_spills(&mut self, spills: bool) {
        self.reserved[0] = spills as u8;
    }

    /// Whether established flows may skip the stack now.
    #[inline]
    pub const fn offloads(&self) -> bool {
        self.reserved[1] != 0
    }

    pub const fn set_offloads(&mut self, offloads: bool) {
        self.reserved[1] = offloads as u8;
    }

    /// `--offload`, which only user space reads.
    pub const fn offload_mode(&self) -> u8 {
        self.reserved[2]
    }

    pub const fn set_offload_mode(&mut self, mode: u8) {
        self.reserved[2] = mode;
    }

    #[inline]
    pub const fn is_snat_port(&self, port: u16) -> bool {
        port.wrapping_sub(self.snat_first_port) < self.snat_port_count
    }
}

/// How much of the kernel's stack this node's packets must pass.
#[doc(hidden)]
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum StackUse {
    /// A plain node: weir knows what the stack would do, and may skip it.
    #[default]
    Optional = 0,
    /// Netfilter may change a packet, or send it elsewhere.
    Netfilter = 1,
    /// One route lookup does not tell where a packet goes, or in what form.
    Routing = 2,
}

#[doc(hidden)]
impl FamilyConfig {
    #[inline]
    pub const fn stack_use(&self) -> StackUse {
        match self.reserved[0] {
            0 => StackUse::Optional,
            1 => StackUse::Netfilter,
            _ => StackUse::Routing,
        }
    }

    pub const fn set_stack_use(&mut self, stack_use: StackUse) {
        self.reserved[0] = stack_use as u8;
    }

    /// Whether [`prefix_list::LOCAL`](crate::prefix_list::LOCAL) has an entry of this family.
    #[inline]
    pub const fn has_local_prefixes(&self) -> bool {
        self.reserved[1] != 0
    }

    pub const fn set_has_local_prefixes(&mut self, has: bool) {
        self.reserved[1] = has as u8;
    }

    /// The device of the default route; zero if there is none, or its index is over 24 bits.
    #[inline]
    pub const fn default_ifindex(&self) -> u32 {
        u32::from_le_bytes([self.reserved[2], self.reserved[3], self.reserved[4], 0])
    }

    pub const fn set_default_ifindex(&mut self, ifindex: u32) {
        let [a, b, c, high] = ifindex.to_le_bytes();
        [self.reserved[2], self.reserved[3], self.reserved[4]] =
            if high == 0 { [a, b, c] } else { [0; 3] };
    }
}

/// Words that several writers change on their own, each atomically through a memory mapping.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Runtime {
    /// Bumped after a route, neighbour, address, or a UDP frontend or member has changed. Each flow
    /// then checks its next hop and backend on its next packet.
    pub generation: u32,
    /// What new flows write to their [`Presence`](crate::Presence): 1 to 255, advanced by the
    /// garbage collector.
    pub epoch: u32,
    /// The tick at which the agent last had every pod link hooked.
    pub heartbeat: u32,
    /// The tick at which tracing stops by itself; zero when off.
    pub trace_until: u32,
    /// Not zero while new flows are left to kube-proxy: 1 to drain, 2 once the agent is to let go
    /// of the node, and 3 while a first start attaches its hooks.
    pub draining: u32,
    /// The tick at which the maps were last known to match the cluster; zero for never.
    pub synced: u32,
    /// 1 if the node was last seen being deleted, which fails `/healthz`.
    pub node_ineligible: u32,
    /// Trace events that found the ring buffer full.
    pub trace_lost: u32,
    /// Only layout 1's programs use it.
    pub early_confirmations: u32,
    /// 1 while the agent must leave the health and metrics ports to kube-proxy.
    pub ports_released: u32,
    /// 1 while the flows are copied to another table. New ones go to `weir_pending` meanwhile, and
    /// a segment of no known flow is dropped rather than reset.
    pub holding: u32,
    pub reserved: [u32; 3],
    /// The programs' own: the last tick that they read, above the low half of its jiffy.
    pub clock: u64,
}

#[doc(hidden)]
impl Runtime {
    /// The word of `reserved` that holds the last heartbeat from before the oldest pod link whose
    /// hooks wait for its CNI; zero if none waits.
    pub const WAITING_SINCE: usize = 0;
    /// The word that holds the tick at which `weir_affinity` last had no room; zero for never.
    pub const AFFINITY_FULL_AT: usize = 1;
    /// The word that holds the tick at which `weir_health` or `weir_stalls` last got an entry.
    pub const TROUBLE_AT: usize = 2;
}

/// Values of [`Device::role`].
pub mod device_role {
    /// No hooks: a pod bridge, a port of a bond or an uplink bridge, or an excluded device.
    pub const UNHOOKED: u8 = 0;
    /// A way to other machines: a NIC, bond, VLAN or tunnel.
    pub const UPLINK: u8 = 1;
    pub const POD_LINK: u8 = 2;
}

/// Every device of the node has an entry, written before the device is hooked.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Device {
    /// The address that masquerading picks for packets that leave here, by
    /// [`family::index`](crate::family::index); [`Address::ANY`] if the node has none.
    pub source: [Address; 2],
    pub mtu: u32,
    /// For a pod link, the ID of its peer's network namespace; -1 for none.
    pub peer_netns: i32,
    pub link_address: [u8; 6],
    pub role: u8,
    /// 1 if its frames have an Ethernet header.
    pub ethernet: u8,
    /// 1 if it runs weir's XDP program and can send frames from XDP.
    pub xdp_target: u8,
    /// 1 if an interface detector counts what comes in here as a pod's.
    pub pod_traffic: u8,
    pub reserved: [u8; 6],
}

#[doc(hidden)]
impl Device {
    /// Whether its source depends on the next hop, by
    /// [`prefix_list::subnets`](crate::prefix_list::subnets).
    #[inline]
    pub const fn has_several_subnets(&self) -> bool {
        self.reserved[0] != 0
    }

    pub const fn set_has_several_subnets(&mut self, has: bool) {
        self.reserved[0] = has as u8;
    }

    /// Whether it is a tunnel, whose outer packets pass the stack in any case.
    #[inline]
    pub const fn encapsulates(&self) -> bool {
        self.reserved[1] != 0
    }

    pub const fn set_encapsulates(&mut self, encapsulates: bool) {
        self.reserved[1] = encapsulates as u8;
    }

    /// Whether another owner has a program or filter on its ingress, which a redirect would skip.
    #[inline]
    pub const fn shares_ingress(&self) -> bool {
        self.reserved[2] != 0
    }

    pub const fn set_shares_ingress(&mut self, shares: bool) {
        self.reserved[2] = shares as u8;
    }

    /// Whether it is a port of a switch, or of a bridge with a program, filter or qdisc of its own.
    #[inline]
    pub const fn has_busy_master(&self) -> bool {
        self.reserved[3] != 0
    }

    pub const fn set_has_busy_master(&mut self, has: bool) {
        self.reserved[3] = has as u8;
    }
}

/// An address that the kernel delivers locally. Loopback and link-local addresses have no entry.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct LocalAddress {
    /// 1 if NodePorts answer on it.
    pub node_ports: u8,
    /// 0 if only `kube-ipvs0` holds it. An owned ClusterIP is not translated.
    pub owned: u8,
    pub reserved: [u8; 2],
}
