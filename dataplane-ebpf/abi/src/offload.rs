//! What an entry of a flow through the stack has learned of its way there, in its next hop.

use bytemuck::{Pod, Zeroable};

use crate::{Flow, FlowKey, Forwarding, NextHop, flow_kind, reach, tick};

/// A direction is first probed at so many packets, and again each time that the count has doubled.
pub const LEAST_PACKETS: u32 = 32;
/// How long a probe's verdict stands.
pub const LIFETIME: u32 = tick::SECOND / 2;

/// Ring buffer of [`Permit`]: the connections that wait for one.
pub const REQUESTS: &str = "offload_asks";
/// LRU hash of [`Permit`] to a `u32` that is always 1.
pub const PERMITS: &str = "offload_permits";

/// Says that the kernel's conntrack will not mind missing some of a TCP connection's segments.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Permit {
    /// A request, as the stack sees it.
    pub tuple: FlowKey,
    /// Tells the connection from others on its ports.
    pub created: u64,
}

// In `NextHop::reserved[0]`, whose lowest bit is a direct flow's.
const ROUTED: u8 = 1 << 1;
const PERMITTED: u8 = 1 << 2;
/// `ifindex` was the request's uplink before it was learned.
const BOUND: u8 = 1 << 3;
/// The highest bits of the sequence number when the permit was last asked for.
const LAP: u8 = 0b111 << 5;

#[doc(hidden)]
impl Flow {
    #[inline]
    pub const fn may_be_offloaded(&self) -> bool {
        matches!(self.forwarding(), Forwarding::Stack) && self.kind != flow_kind::FOREIGN
    }

    /// Whether it goes through the stack, and this entry does all of its direction's translation. A
    /// flow that is masqueraded there has one entry at ingress and another at egress.
    #[inline]
    pub const fn is_translated_once(&self) -> bool {
        matches!(self.forwarding(), Forwarding::Stack)
            && self.kind == flow_kind::SERVICE
            && self.masquerade == 0
    }

    /// Whether it has sent up to 512 MiB since the agent last saw to the kernel's conntrack, which
    /// would find a true RST invalid after 2 GiB that it has missed.
    #[inline]
    pub const fn has_lapped(&self) -> bool {
        (self.sent().to_be_bytes()[0] ^ self.next_hop.reserved[0]) & LAP != 0
    }

    #[inline]
    pub const fn start_lap(&mut self) {
        let lap = self.sent().to_be_bytes()[0] & LAP;
        self.next_hop.reserved[0] = self.next_hop.reserved[0] & !LAP | lap;
    }
}

/// `mtu` is the longest packet that the stack has let through or, until then, a count of packets.
#[doc(hidden)]
impl NextHop {
    #[inline]
    pub const fn is_learned(&self) -> bool {
        self.reach == reach::LEARNED
    }

    #[inline]
    pub const fn is_worth_a_probe(&self) -> bool {
        self.is_learned() || self.mtu >= LEAST_PACKETS
    }

    /// Counts a packet that takes the stack, and says whether it is to be a probe.
    #[inline]
    pub const fn count_packet(&mut self) -> bool {
        let count = self.mtu.wrapping_add(1);
        self.mtu = count;
        count >= LEAST_PACKETS && count & count.wrapping_sub(1) == 0
    }

    /// For a reply through the stack: the uplink that its request came in on, or zero.
    #[inline]
    pub const fn request_uplink(&self) -> u32 {
        if self.is_learned() && self.reserved[0] & BOUND == 0 { 0 } else { self.ifindex }
    }

    /// 1 if the stack routes the packets, and 0 if it bridges them.
    #[inline]
    pub const fn hops(&self) -> u8 {
        (self.reserved[0] & ROUTED != 0) as u8
    }

    #[inline]
    pub const fn is_permitted(&self) -> bool {
        self.reserved[0] & PERMITTED != 0
    }

    #[inline]
    pub const fn set_permitted(&mut self) {
        self.reserved[0] |= PERMITTED;
    }

    /// Records all but the link addresses and `reach`, which comes last.
    #[inline]
    pub const fn learn(&mut self, arrival: u16, ifindex: u32, routed: bool, length: u32) {
        let bound = if self.request_uplink() == 0 { 0 } else { BOUND };
        let routed = if routed { ROUTED } else { 0 };
        self.reserved[0] = self.reserved[0] & !(BOUND | ROUTED) | bound | routed;
        self.set_arrival_suffix(arrival);
        (self.ifindex, self.mtu) = (ifindex, length);
    }

    /// The packets take the stack again, and the next check of the flow is a probe.
    #[inline]
    pub const fn unlearn(&mut self) {
        if self.is_learned() {
            let ifindex = self.request_uplink();
            (self.reach, self.ifindex, self.mtu) = (reach::UNRESOLVED, ifindex, LEAST_PACKETS);
        }
    }

    /// The same, as for a connection that has yet to send a packet.
    #[inline]
    pub const fn start_afresh(&mut self) {
        self.unlearn();
        (self.mtu, self.reserved[0]) = (0, 0);
    }
}
