//! weir's conntrack entries.
//!
//! A flow is a pair of entries, one for each direction. An entry says: a packet with this tuple,
//! on this side of a device, is rewritten to that tuple and sent on this way.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Forwarding, checksum};

/// Values of [`FlowKey::side`].
pub mod side {
    pub const INGRESS: u8 = 0;
    pub const EGRESS: u8 = 1;

    pub const fn opposite(side: u8) -> u8 {
        side ^ 1
    }
}

/// Values of [`Flow::state`].
pub mod state {
    /// No reply yet.
    pub const OPENING: u8 = 0;
    /// The backend has answered, but the client has not shown that it heard.
    pub const REPLIED: u8 = 1;
    pub const ESTABLISHED: u8 = 2;
    pub const HALF_CLOSED: u8 = 3;
    pub const CLOSED: u8 = 4;
    pub const RESET: u8 = 5;
    /// Only layout 1 writes it, in `weir_pending`: a tombstone of a flow that is in `weir_flows`.
    pub const MOVED: u8 = 6;
}

/// Values of [`Flow::kind`].
pub mod flow_kind {
    /// Turns a frontend into a backend.
    pub const SERVICE: u8 = 0;
    /// Gives a Service flow that went through the stack its source, on the way out.
    pub const MASQUERADE: u8 = 1;
    /// Not a Service's: a null binding, which reserves another owner's tuple.
    pub const FOREIGN: u8 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
pub struct FlowKey {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u8,
    pub family: u8,
    pub side: u8,
    pub reserved: u8,
}

impl FlowKey {
    /// The key of the reply to this packet, when it is met on `side`.
    #[inline]
    pub const fn reversed(&self, side: u8) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            side,
            ..*self
        }
    }
}

/// The tuple that a packet is given, and what that adds to its checksums.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Rewrite {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    /// Apart from the ports', because only addresses are in the pseudo-header.
    pub address_delta: u16,
    pub port_delta: u16,
}

impl Rewrite {
    #[inline]
    pub fn between(from: &FlowKey, to: &FlowKey) -> Self {
        let addresses = |key: &FlowKey| checksum::sum(key.source) + checksum::sum(key.destination);
        let ports = |key: &FlowKey| {
            u64::from(key.source_port.to_be()) + u64::from(key.destination_port.to_be())
        };
        Self {
            source: to.source,
            destination: to.destination,
            source_port: to.source_port,
            destination_port: to.destination_port,
            address_delta: checksum::delta(addresses(from), addresses(to)),
            port_delta: checksum::delta(ports(from), ports(to)),
        }
    }

    /// What the whole rewrite adds to the sum of a TCP or UDP packet.
    #[inline]
    pub const fn delta(&self) -> u64 {
        self.address_delta as u64 + self.port_delta as u64
    }

    /// What becomes of `key`.
    #[inline]
    pub const fn applied_to(&self, key: &FlowKey) -> FlowKey {
        FlowKey {
            source: self.source,
            destination: self.destination,
            source_port: self.source_port,
            destination_port: self.destination_port,
            ..*key
        }
    }
}

/// Values of [`NextHop::reach`].
pub mod reach {
    /// The link addresses are not known; the kernel must resolve the neighbour.
    pub const UNRESOLVED: u8 = 0;
    pub const TC: u8 = 1;
    pub const XDP: u8 = 2;
    /// The device has no link addresses, and may need the route itself.
    pub const TUNNEL: u8 = 3;
    /// For a flow through the stack: this is where the stack sends it, so it is offloaded.
    pub const LEARNED: u8 = 4;
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct NextHop {
    /// For a reply through the stack: the uplink that the request came in on, or zero. For one that
    /// is redirected to ingress: at first, the device that the request was leaving by.
    pub ifindex: u32,
    pub destination_link_address: [u8; 6],
    pub source_link_address: [u8; 6],
    pub mtu: u32,
    pub reach: u8,
    pub reserved: [u8; 3],
}

#[doc(hidden)]
impl NextHop {
    /// Whether it may be used only for as long as route lookups can be trusted.
    #[inline]
    pub const fn needs_plain_routing(&self) -> bool {
        self.reserved[0] & 1 != 0
    }

    #[inline]
    pub const fn set_needs_plain_routing(&mut self) {
        self.reserved[0] = 1;
    }

    /// The last two bytes of the link address that the flow's frames arrive for; once it is
    /// learned, of the index of the device that they arrive on.
    #[inline]
    pub const fn arrival_suffix(&self) -> u16 {
        u16::from_ne_bytes([self.reserved[1], self.reserved[2]])
    }

    #[inline]
    pub const fn set_arrival_suffix(&mut self, suffix: u16) {
        [self.reserved[1], self.reserved[2]] = suffix.to_ne_bytes();
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Flow {
    /// The low half of the key's digest. It shows whether the element was reused during a read.
    pub check: u32,
    /// [`Runtime::generation`](crate::Runtime::generation) when the entry was last checked.
    pub generation: u32,
    /// The tick of a recent packet in this direction, at most a second behind.
    pub seen: u32,
    pub traffic_slot: u16,
    pub state: u8,
    /// How the packet goes on: one of [`path`](crate::path).
    pub path: u8,
    pub to: Rewrite,
    pub next_hop: NextHop,
    /// The key into `weir_services`; zero for a foreign flow.
    pub service: u64,
    pub created: u32,
    /// The other direction's first sequence number, and then the highest that this direction has
    /// acknowledged. In the request entry of a UDP flow that was moved at a pod link: that link's
    /// index.
    pub handshake: u32,
    pub kind: u8,
    /// 1 in the entry for the backend's packets.
    pub reply: u8,
    /// The lowest bit is set once this direction has sent its FIN.
    pub finished: u8,
    /// 1 if a flow of kind [`flow_kind::MASQUERADE`] is to follow this one, at egress.
    pub masquerade: u8,
    /// For TCP, the sequence number that this direction sends next; zero if that is not known.
    pub reserved: u32,
}

impl Flow {
    #[doc(hidden)]
    #[inline]
    pub const fn forwarding(&self) -> Forwarding {
        Forwarding::from_path(self.path)
    }

    #[doc(hidden)]
    #[inline]
    pub const fn set_forwarding(&mut self, way: Forwarding) {
        self.path = way as u8;
    }

    /// Whether the client has shown that it hears the backend, or the flow has ended.
    #[doc(hidden)]
    #[inline]
    pub const fn is_confirmed(&self) -> bool {
        self.state > state::REPLIED
    }

    /// The key of the other direction's entry.
    #[inline]
    pub const fn peer_key(&self, key: &FlowKey) -> FlowKey {
        self.to.applied_to(key).reversed(self.forwarding().peer_side(key.side))
    }

    /// For the reply entry of a flow that is still to be masqueraded: the key that its requests
    /// have at egress. That key must stay in the presence filter while this entry lives, though
    /// it may have no entry of its own.
    #[inline]
    pub const fn masquerade_key(&self, key: &FlowKey) -> Option<FlowKey> {
        if self.reply != 0 && self.masquerade != 0 {
            Some(key.reversed(side::EGRESS))
        } else {
            None
        }
    }

    /// Makes this entry rewrite `key` to `to`.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "the check is the low half")]
    pub fn set_nat(&mut self, key: &FlowKey, to: &FlowKey) {
        self.check = key.digest() as u32;
        self.to = Rewrite::between(key, to);
    }
}
