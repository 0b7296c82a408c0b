/// The size of `weir_counters`, with room for reasons to come.
pub const COUNTER_SLOTS: u32 = 64;
/// The slot that counts the pairs of flow entries stored, by which the agent grows the table.
#[doc(hidden)]
pub const STORED_SLOT: u32 = COUNTER_SLOTS - 1;

macro_rules! reasons {
    ($($variant:ident = $index:literal, $name:literal, $meaning:literal;)*) => {
        /// What became of a packet, or what happened on its way. The numbers are stored state.
        #[repr(u8)]
        #[non_exhaustive]
        #[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        pub enum Reason {
            $(#[doc = $meaning] $variant = $index,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name in metrics and JSON.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// What it means and, for a failure, what to do about it.
            pub const fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }
        }
    };
}

reasons! {
    Stack = 0, "stack", "Translated at tc and passed on to the kernel's stack.";
    Redirected = 1, "redirected", "Translated and sent on at tc.";
    Xdp = 2, "xdp", "Translated and sent on by XDP.";
    Socket = 3, "socket", "A connection or datagram was translated in its socket.";
    Offloaded = 4, "offloaded", "Translated at tc, and sent where the stack had sent the last.";
    Encapsulated = 5, "encapsulated", "Sent into the tunnel, at tc or by XDP.";
    Decapsulated = 6, "decapsulated", "Taken out of the tunnel, and sent on to its backend or client.";

    FlowOpened = 8, "flow_opened", "A new flow was given a backend.";
    FlowMoved = 9, "flow_moved", "A UDP flow lost its backend, frontend or source address.";
    FlowRenumbered = 10, "flow_renumbered", "A flow got another source port to stay distinct.";
    FlowTableFull = 11, "flow_table_full",
        "A new flow found the table full, and needed another's room. Raise --max-flows.";
    AnswerSuppressed = 12, "answer_suppressed", "An RST or ICMP error was over the rate limit.";
    FragmentReplayed = 13, "fragment_replayed", "A fragment that came before its first was sent on.";
    EvictedFinished = 14, "evicted_finished",
        "A closed or reset flow made room for a new one before its timeout.";
    EvictedUnanswered = 15, "evicted_unanswered",
        "A flow with no answer or no complete handshake made room for a new one. Look for a flood, or raise --max-flows.";
    EvictedAnsweredOnce = 16, "evicted_answered_once",
        "A UDP flow of one request and its answer made room for a new one. Raise --max-flows.";
    AffinityFull = 17, "affinity_full",
        "A client could not be remembered, and keeps its backend only while the set stays as it is. Raise --max-affinity.";
    FragmentHeld = 18, "fragment_held", "A fragment came before its first, and waits for it.";
    TunnelUnavailable = 19, "tunnel_unavailable",
        "A new flow was masqueraded, though its Service asks for the tunnel. `weir explain` says why.";
    FlowSought = 20, "flow_sought", "A packet of no known flow was offered to a backend's node.";
    FlowClaimed = 21, "flow_claimed", "A backend's node claimed a flow, and it got an entry here.";
    PacketSplit = 22, "packet_split", "A packet was cut into fragments, to fit the tunnel.";
    EvictedIdleTunnel = 23, "evicted_idle_tunnel",
        "The entry of an idle flow in the tunnel made room for a new flow. Its next packet finds its backend again.";
    FlowFailedOver = 24, "flow_failed_over",
        "A flow that its backend had not answered was given another. `weir status` names the backend.";

    NoEndpoints = 32, "no_endpoints",
        "Refused: the Service has no ready endpoint. Check its pods and its selector.";
    NoLocalEndpoints = 33, "no_local_endpoints",
        "The traffic policy is Local and this node has no endpoint. Point the balancer at the health-check port.";
    SourceRange = 34, "source_range",
        "The client is outside loadBalancerSourceRanges. Add its network if it should get in.";
    UnknownPort = 35, "unknown_port",
        "Refused: the ClusterIP's Service has no such port. Check the client's port and protocol.";
    UnallocatedAddress = 36, "unallocated_address",
        "No Service has this address of the Service range. The client may hold a stale address.";
    UnknownFlow = 37, "unknown_flow",
        "Reset: the segment belongs to no flow. The connection was idle too long, or moved here from another node.";
    NoRoute = 38, "no_route",
        "The node has no route to the backend or the client. Check the CNI's routes and IP forwarding.";
    NoSourceAddress = 39, "no_source_address",
        "The node has no address of this family to masquerade with. Give the outgoing device one.";
    PortsExhausted = 40, "ports_exhausted",
        "Every source port towards one backend is in use. Add backends, or widen --snat-ports if it is set.";
    TooBig = 41, "too_big",
        "The packet exceeds the next hop's MTU, and its sender was told. If this persists, ICMP is being blocked.";
    TtlExceeded = 42, "ttl_exceeded", "The packet ran out of hops. Look for a routing loop.";
    OrphanFragment = 43, "orphan_fragment",
        "The fragment's datagram has no flow. See why its first fragment was dropped.";
    FragmentedSctp = 44, "fragmented_sctp",
        "A fragmented SCTP packet's length, which its checksum needs, is unknown. Lower the sender's MTU.";
    BackendMissing = 45, "backend_missing",
        "A frontend points at a backend that is not in the map. Run `weir verify`.";
    FlowNotStored = 46, "flow_not_stored",
        "A new flow found no room, and no flow that may be evicted. Raise --max-flows, or the pod's memory limit.";
    RewriteFailed = 47, "rewrite_failed",
        "The kernel could not make the packet writable. Check the node for memory pressure.";
    Unencrypted = 48, "unencrypted",
        "Masquerading would put the packet under an IPsec policy that the kernel has already passed over. Let the policy cover the client's address too, or have netfilter masquerade it.";
    PortInUse = 49, "port_in_use",
        "The backend knows a new flow's source port from another connection, so the flow gets another with its next SYN. Add backends.";
    FragmentEvicted = 50, "fragment_evicted",
        "A fragment waited for its first until later ones took its room. Look for a flood of fragments.";
    TunnelRejected = 51, "tunnel_rejected",
        "A tunnel packet came from a pod, or its tag fits no key. Check that all nodes have the same key.";
    Unclaimed = 52, "unclaimed",
        "No backend's node knows this flow, or its Service. The connection has ended, or its backend is gone.";
    TunnelBlocked = 53, "tunnel_blocked",
        "The node's routing is no longer plain, so an open flow cannot use the tunnel. `weir status` says why.";
    BackendFailed = 54, "backend_failed",
        "A backend's refusal was held back, so that the client's next SYN can go to another. `weir status` names the backend.";
    BackendGone = 55, "backend_gone",
        "Reset: the connection's backend has left the Service, and no longer acknowledges.";
}

impl Reason {
    pub fn from_index(index: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| *reason as u8 == index)
    }

    /// Whether this counts what was translated and sent on, by how.
    pub const fn is_forward(self) -> bool {
        (self as u8) < Self::FlowOpened as u8
    }

    /// Whether this is a reason to drop or refuse.
    pub const fn is_failure(self) -> bool {
        self as u8 >= Self::NoEndpoints as u8
    }
}
