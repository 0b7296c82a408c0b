//! The names of the maps and programs, in the object, in the kernel and among the pins.

/// Hash of [`FrontendKey`](crate::FrontendKey) to [`Frontend`](crate::Frontend).
pub const FRONTENDS: &str = "weir_frontends";
/// Hash of [`BackendKey`](crate::BackendKey) to [`Backend`](crate::Backend).
pub const BACKENDS: &str = "weir_backends";
/// Hash of [`BackendKey`](crate::BackendKey) to `Seeds`, for the sets that have weights or are hashed.
pub const SEEDS: &str = "weir_seeds";
/// Hash of [`MemberKey`](crate::MemberKey) to [`Member`](crate::Member).
pub const MEMBERS: &str = "weir_members";
/// Prefix trie of [`RangeKey`](crate::RangeKey) to a `u32` that is always 1.
pub const RANGES: &str = "weir_ranges";
/// Hash of a Service's ID (`u64`) to [`Service`](crate::Service). Only user space reads it.
pub const SERVICES: &str = "weir_services";
/// Array of [`PortUse`](crate::PortUse), by port number.
pub const PORTS: &str = "weir_ports";

/// Array of one [`Config`](crate::Config).
pub const CONFIG: &str = "weir_config";
/// Mappable array of one [`Runtime`](crate::Runtime).
pub const RUNTIME: &str = "weir_runtime";
/// Hash of a device's index (`u32`) to [`Device`](crate::Device).
pub const DEVICES: &str = "weir_devices";
/// Hash of [`Address`](crate::Address) to [`LocalAddress`](crate::LocalAddress).
pub const ADDRESSES: &str = "weir_addresses";
/// Prefix trie of [`RangeKey`](crate::RangeKey) to a `Prefix`: local prefixes, subnets and IPsec
/// policies.
pub const PREFIXES: &str = "weir_prefixes";
/// Array of one `tunnel::Settings`, which holds the keys.
pub const TUNNEL: &str = "weir_tunnel";
/// Hash of `tunnel::Peer` to a `u32` that is always 1.
pub const NODES: &str = "weir_nodes";

/// Hash of [`FlowKey`](crate::FlowKey) to [`Flow`](crate::Flow).
pub const FLOWS: &str = "weir_flows";
/// LRU hash of the same types: the flows that open while `weir_flows` is copied.
pub const PENDING: &str = "weir_pending";
/// Array of [`FlowKey`](crate::FlowKey): the flows to look at when one must be evicted.
pub const EVICTABLE: &str = "weir_evictable";
/// Mappable array of one [`PresenceFilter`](crate::PresenceFilter).
pub const HINTS: &str = "weir_hints";
/// Hash of [`AffinityKey`](crate::AffinityKey) to [`Affinity`](crate::Affinity).
pub const AFFINITY: &str = "weir_affinity";
/// LRU hash of [`SocketKey`](crate::SocketKey) to [`SocketPeer`](crate::SocketPeer).
pub const SOCKETS: &str = "weir_sockets";
/// Hash of `BackendId` to `health::Health`: the backends that have failed lately.
pub const HEALTH: &str = "weir_health";
/// Hash of [`FlowKey`](crate::FlowKey) to `health::Stall`.
pub const STALLS: &str = "weir_stalls";
/// Hash of `BackendId` to `Load`, for `round-robin` and `least-connections`.
pub const LOADS: &str = "weir_loads";

/// Per-CPU array of `u64`, by [`Reason`](crate::Reason).
pub const COUNTERS: &str = "weir_counters";
/// Per-CPU array of [`Traffic`](crate::Traffic), by a frontend's `traffic_slot`.
pub const TRAFFIC: &str = "weir_traffic";
/// Hash of `diagnosis::FaultKey` to `diagnosis::Fault`: each Service's drops and backends' failures.
pub const FAULTS: &str = "weir_faults";
/// LRU hash of `BackendId` to `diagnosis::Timing`.
pub const TIMINGS: &str = "weir_timings";
/// Array of one `diagnosis::AgentState`. Only user space reads it.
pub const AGENT: &str = "weir_agent";
/// Array of one [`TraceFilter`](crate::TraceFilter).
pub const TRACE_FILTER: &str = "weir_filter";
/// Ring buffer of [`TraceEvent`](crate::TraceEvent).
pub const TRACE: &str = "weir_trace";

/// Maps that only the programs use, and that must outlive them: the peers of connected sockets,
/// when each network namespace was first seen, foreign flows, and fragments on their way.
pub const PRIVATE: [&str; 5] =
    ["weir_peers", "weir_netns", "weir_foreign", "weir_fragments", "weir_early"];

/// Scratch space that belongs to one build of the programs, and is not pinned.
pub const SCRATCH: [&str; 2] = ["weir_work", "weir_answers"];

/// The maps that grow by further segments, each with the array in which the programs find those.
/// The arrays are not pinned.
#[doc(hidden)]
pub const GROWING: [(&str, &str); 6] = [
    (FLOWS, "more_flows"),
    (FRONTENDS, "more_frontends"),
    (SERVICES, "more_services"),
    (BACKENDS, "more_backends"),
    (SEEDS, "more_seeds"),
    (MEMBERS, "more_members"),
];

pub mod program {
    pub const XDP: &str = "weir_xdp";
    pub const INGRESS: &str = "weir_ingress";
    pub const EGRESS: &str = "weir_egress";
    /// For devices with no Ethernet header.
    pub const INGRESS_L3: &str = "weir_ingress_l3";
    pub const EGRESS_L3: &str = "weir_egress_l3";
    /// On a pod link's egress hook, it leaves the work of [`EGRESS`] to [`DEFERRED`] on a qdisc.
    #[doc(hidden)]
    pub const DEFER: &str = "weir_defer";
    #[doc(hidden)]
    pub const DEFERRED: &str = "weir_deferred";
    /// It does nothing, and holds a place on a tcx hook.
    #[doc(hidden)]
    pub const IDLE: &str = "weir_idle";
    /// Programs of type `cgroup_sock_addr`; each one's section names its hook.
    pub const SOCKET: [&str; 8] = [
        "weir_recvmsg4",
        "weir_recvmsg6",
        "weir_peername4",
        "weir_peername6",
        "weir_connect4",
        "weir_connect6",
        "weir_sendmsg4",
        "weir_sendmsg6",
    ];
}
