//! The things that are measured. Their IDs are the keys of the JSON output.

use serde::Serialize;

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
pub struct Measure {
    pub id: &'static str,
    pub title: &'static str,
    pub unit: &'static str,
}

macro_rules! measures {
    ($($name:ident = $id:literal, $title:literal, $unit:literal;)*) => {
        $(pub const $name: Measure = Measure { id: $id, title: $title, unit: $unit };)*
    };
}

measures! {
    PACKET = "packet", "Balancer address to a remote pod", "ns";
    LOCAL_PACKET = "local_packet", "Balancer address to a local pod", "ns";
    POD_PACKET = "pod_packet", "Pod to pod through a ClusterIP", "ns";
    TUNNEL_PACKET = "tunnel_packet", "Balancer address into the tunnel", "ns";
    DSR_PACKET = "dsr_packet", "Balancer address into the tunnel, with direct return", "ns";
    FOREIGN_PACKET = "foreign_packet", "Traffic that is no Service's", "ns";
    FIRST_PACKET = "first_packet", "First packet of a flow", "ns";
    NEW_FLOWS = "new_flows", "New flows on one core", "k/s";
    TWO_CORES = "two_cores", "Packet rate on two cores", "times one core";

    CONNECTIONS = "connections", "ClusterIP connections from a pod", "% of direct";
    ROUND_TRIPS = "round_trips", "ClusterIP round trips from a pod", "% of direct";
    BULK_POD_LOCAL = "bulk_pod_local", "Bulk TCP, pod to local pod", "Gbit/s";
    BULK_POD_REMOTE = "bulk_pod_remote", "Bulk TCP, pod to remote pod", "Gbit/s";
    BULK_NODE = "bulk_node", "Bulk TCP, node to local pod", "Gbit/s";
    BULK_OUTSIDE_LOCAL = "bulk_outside_local", "Bulk TCP, outside to local pod", "Gbit/s";
    BULK_OUTSIDE_REMOTE = "bulk_outside_remote", "Bulk TCP, outside to remote pod", "Gbit/s";

    XDP_V4 = "xdp_ipv4", "XDP program on an established flow, IPv4", "ns";
    XDP_V6 = "xdp_ipv6", "XDP program on an established flow, IPv6", "ns";

    COLD_START = "cold_start", "Cold start", "s";
    LONE_CHANGE = "lone_change", "Lone endpoint change to first answer", "ms";
    RAPID_CHANGE = "rapid_change", "Back-to-back change to first answer", "ms";
    CHANGE_CPU = "change_cpu", "CPU per change", "ms";
    IDLE_CPU = "idle_cpu", "Idle CPU", "ms/s";
    PEAK_MEMORY = "peak_memory", "Peak resident memory", "MiB";
    TOTAL_MEMORY = "total_memory", "Peak memory, with maps", "MiB";
    START_REQUESTS = "start_requests", "API requests to start", "requests";
    START_BYTES = "start_bytes", "API traffic to start", "KiB";
    CHANGE_BYTES = "change_bytes", "API traffic per change", "bytes";
    CLUSTER_FIRST_PACKET = "cluster_first_packet", "First packet of a flow", "ns";

    GROWN_START = "grown_start", "Cold start from manifests", "s";
    GROWN_RESTART = "grown_restart", "Restart over pinned maps", "s";
    GROWN_MEMORY = "grown_memory", "Peak resident memory with manifests", "MiB";
    MAP_MEMORY = "map_memory", "Kernel memory of the maps", "MiB";
    GROWN_FIRST_PACKET = "grown_first_packet", "First packet of a flow", "ns";
    GROWN_PACKET = "grown_packet", "Later packet of a flow", "ns";

    FIRST_RANDOM = "first_packet_random", "First packet, random", "ns";
    FIRST_WEIGHTED = "first_packet_weighted", "First packet, random with weights", "ns";
    FIRST_ROUND_ROBIN = "first_packet_round_robin", "First packet, round-robin", "ns";
    FIRST_LEAST = "first_packet_least_connections", "First packet, least-connections", "ns";
    FIRST_MAGLEV = "first_packet_maglev", "First packet, maglev", "ns";
    FIRST_SOURCE_HASH = "first_packet_source_hash", "First packet, source-hash", "ns";

    HASHING_MEMORY = "hashing_memory", "Peak memory of 2,000 Services, with maps", "MiB";
    HASHING_CHANGE = "hashing_change", "Planning and writing a change of 10 endpoints", "µs";
    HASHING_LARGE_CHANGE = "hashing_large_change", "The same of 1,000 endpoints", "µs";

    QUIET_CHANGE = "quiet_change", "Change on a quiet node", "ms";
    CHANGE_AFTER_ENDPOINTS = "change_after_endpoints", "Change behind a roll of 5,000 endpoints", "ms";
    CHANGE_AFTER_PORTS = "change_after_ports", "Change behind a roll of 1,000 ports", "ms";
    CHANGE_IN_GC = "change_in_sweep", "Change during garbage collection of a crowded flow table", "ms";
    GC_PASS = "sweep", "One collection of that table", "ms";
}
