//! What a router checks before it forwards: the hop limit and the MTU.

use weir_abi::{Flow, Forwarding, NextHop, Reason, family, protocol};

use crate::{
    context::{Hook, Skb},
    maps::{DEVICES, Lookup},
    packet::{DONT_FRAGMENT, Packet, UDP_LENGTH, frame::Frame},
};

/// How many hops (0 or 1) to take off the packet, or why it cannot go on.
#[inline(always)]
pub fn check(hook: &Hook, packet: &Packet, flow: &Flow) -> Result<u8, Reason> {
    match flow.forwarding() {
        Forwarding::Stack
        | Forwarding::Hairpin
        | Forwarding::RedirectToIngress
        | Forwarding::IntoTunnel
        | Forwarding::FromTunnel => Ok(0),
        Forwarding::Direct => {
            // The node's own packets make their first hop here.
            let hops = u8::from(hook.at_ingress());
            if hops != 0 && !has_hops_left(hook.skb, hook.network, packet.key.family) {
                Err(Reason::TtlExceeded)
            } else if fits(hook, packet, &flow.next_hop) {
                Ok(hops)
            } else {
                Err(Reason::TooBig)
            }
        }
    }
}

/// Whether the packet may take one more hop.
#[inline(always)]
pub fn has_hops_left(frame: impl Frame, network: usize, family: u8) -> bool {
    hop_limit(frame, network, family).is_some_and(|hops| hops > 1)
}

/// Whether a packet that is leaving could not pass a router and this node again, as in a loop.
#[inline(always)]
pub fn is_about_to_expire(hook: &Hook, packet: &Packet) -> bool {
    hop_limit(hook.skb, hook.network, packet.key.family).is_some_and(|hops| hops <= 2)
}

#[inline(always)]
pub(super) fn hop_limit(frame: impl Frame, network: usize, family: u8) -> Option<u8> {
    let ip = frame.header::<9>(network)?;
    Some(if family == family::IPV4 { ip.get::<u8, 8>() } else { ip.get::<u8, 7>() })
}

/// The length of a plain packet or, if it is to be segmented, of its longest segment.
#[inline(always)]
pub fn wire_length(skb: Skb, packet: &Packet, network: usize) -> u32 {
    let (length, segment) = (packet.end - network as u32, skb.segment_size());
    if segment == 0 {
        length
    } else if packet.key.protocol == protocol::TCP {
        length - packet.segment.end.wrapping_sub(packet.segment.sequence) + segment
    } else {
        u32::from(packet.transport) - network as u32 + UDP_LENGTH as u32 + segment
    }
}

/// Whether the packet, or each of its segments, fits the next hop's MTU.
#[inline(always)]
pub(super) fn fits(hook: &Hook, packet: &Packet, hop: &NextHop) -> bool {
    hook.ip_length(packet) <= hop.mtu || fits_after_all(hook, packet, hop)
}

/// The length of a packet of any shape, or of its longest segment.
#[inline(always)]
pub fn segment_length(hook: &Hook, packet: &Packet) -> u32 {
    let segment = hook.skb.segment_size();
    let headers = u32::from(packet.transport) - hook.network as u32;
    match packet.key.protocol {
        _ if segment == 0 => hook.ip_length(packet),
        protocol::TCP => headers + hook.tcp_header_length(packet) + segment,
        protocol::UDP => headers + UDP_LENGTH as u32 + segment,
        // SCTP's segments were each cut to size by their sender.
        _ => 0,
    }
}

#[inline(never)]
fn fits_after_all(hook: &Hook, packet: &Packet, hop: &NextHop) -> bool {
    let length = segment_length(hook, packet);
    // Where only the route is too narrow, a router further on can make the fragments.
    length <= hop.mtu
        || may_be_fragmented(hook, packet)
            && DEVICES.find(&hop.ifindex).is_some_and(|device| length <= device.mtu)
}

#[inline(always)]
pub(super) fn may_be_fragmented(hook: &Hook, packet: &Packet) -> bool {
    let mut flags = 0_u16;
    packet.key.family == family::IPV4
        && hook.skb.load(hook.network as u32 + 6, &mut flags).is_some()
        && flags & DONT_FRAGMENT.to_be() == 0
}
