//! The XDP program is a fast path only: it forwards the steady packets of direct flows, and leaves
//! all else to tc untouched.

use aya_ebpf::{
    bindings::xdp_action::{XDP_ABORTED, XDP_PASS, XDP_REDIRECT, XDP_TX},
    macros::xdp,
    programs::XdpContext,
};
use weir_abi::{
    Flow, FlowKey, Forwarding, NextHop, Reason, Rewrite, family, hook, protocol, reach, side,
};

use crate::{
    clock,
    conntrack::{presence, state, table},
    forward::{limits, link},
    maps::{Only, RUNTIME},
    nat::headers,
    packet::{
        self, ETHERNET_LENGTH, Packet,
        frame::{Bounds, Context, Frame},
    },
    parse,
    report::{self, Decision},
    sys,
};

#[xdp(frags)]
fn weir_xdp(frame: XdpContext) -> u32 {
    // A copy for each family, in which every offset is a constant.
    let ethernet = (&frame).bounds().header::<ETHERNET_LENGTH>(0);
    match ethernet.and_then(|ethernet| packet::family_of(ethernet.get::<u16, 12>())) {
        Some(family::IPV4) => forward(&frame, family::IPV4),
        Some(_) => forward(&frame, family::IPV6),
        None => None,
    }
    .unwrap_or(XDP_PASS)
}

#[inline(always)]
fn forward(frame: &XdpContext, family: u8) -> Option<u32> {
    let (mut packet, bytes) = (Packet::default(), frame.bounds());
    parse::plain(bytes, ETHERNET_LENGTH, family, side::INGRESS, &mut packet)?;
    let digest = packet.key.digest();
    let flow = table::lookup(&packet.key, presence::of(digest))?;
    let length = packet.end - ETHERNET_LENGTH as u32;
    let (to, hop) = (flow.to, flow.next_hop);
    let has_a_way = match flow.forwarding() {
        Forwarding::Direct => hop.reach == reach::XDP,
        Forwarding::Stack | Forwarding::Hairpin | Forwarding::RedirectToIngress => false,
    };
    let can_finish = has_a_way
        // Another host's frame, on a bridge or a promiscuous link, is for tc to judge.
        && bytes.header::<6>(0)?.get::<u16, 4>() == hop.arrival_suffix()
        && state::is_steady(flow, &packet)
        && state::is_fresh(flow, RUNTIME.only().generation, clock::now())
        && length <= hop.mtu
        && packet.end as usize <= sys::opaque(frame.data_end() - frame.data())
        && limits::has_hops_left(bytes, ETHERNET_LENGTH, family)
        && table::was_not_reused(flow, digest);
    if !can_finish {
        return None;
    }
    // The parser has seen these headers, so this cannot fail half way.
    if write(bytes, &packet, family, &to, &hop).is_none() {
        return Some(XDP_ABORTED);
    }

    state::track(flow, &packet);
    report::count(Reason::Xdp);
    report::count_packet(flow.traffic_slot, length);
    let ifindex = frame.ingress_ifindex() as u32;
    if report::is_tracing() {
        trace(&packet.key, flow, ifindex, length);
    }
    if hop.ifindex == ifindex {
        return Some(XDP_TX);
    }
    sys::redirect(hop.ifindex, 0);
    Some(XDP_REDIRECT)
}

#[inline(always)]
fn write(frame: Bounds, packet: &Packet, family: u8, to: &Rewrite, hop: &NextHop) -> Option<()> {
    let transport = ETHERNET_LENGTH + packet::ip_header_length(family);
    let checksum = transport + packet::checksum_offset(packet.key.protocol);
    headers::full_checksum(frame, checksum, packet.key.protocol == protocol::UDP, to.delta())?;
    headers::ports(frame, transport, to)?;
    headers::addresses(frame, ETHERNET_LENGTH, family, to, 1)?;
    link::write_addresses(frame, hop)
}

#[inline(never)]
fn trace(key: &FlowKey, flow: &Flow, ifindex: u32, length: u32) {
    let decision = Decision {
        service: flow.service,
        ifindex,
        length,
        hook: hook::XDP,
        outcome: Reason::Xdp,
        new_flow: false,
        reply: flow.reply != 0,
    };
    report::trace(key, &flow.to, &decision);
}
