//! The XDP program is a fast path only: it forwards the steady packets of direct flows, and what
//! belongs in the tunnel. It leaves all else to tc untouched.

mod exit;
mod tunnel;

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS},
        xdp_md,
    },
    macros::xdp,
    programs::XdpContext,
};
use weir_abi::{Flow, Forwarding, NextHop, Reason, Rewrite, family, protocol, reach, side};

use self::exit::{send, trace};
use crate::{
    clock,
    conntrack::{presence, state, table},
    forward::{limits, link},
    maps::{self, Only, RUNTIME},
    nat::headers,
    packet::{
        self, ETHERNET_LENGTH, Packet,
        frame::{Bounds, Context, Frame},
    },
    parse, report, sys,
};

#[xdp(frags)]
fn weir_xdp(frame: XdpContext) -> u32 {
    match weir_xdp_direct(frame.ctx) {
        TUNNEL => tunnel::weir_xdp_tunnel(frame.ctx),
        action => action,
    }
}

/// In place of an action: the frame may belong in the tunnel.
const TUNNEL: u32 = 100;

/// Global, like the tunnel's part, so that each starts with an empty stack.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_xdp_direct(context: *mut xdp_md) -> u32 {
    let (frame, packet) = (XdpContext::new(context), &mut Packet::default());
    // A copy for each family, in which every offset is a constant.
    let ethernet = (&frame).bounds().header::<ETHERNET_LENGTH>(0);
    let finished = match ethernet.and_then(|ethernet| packet::family_of(ethernet.get::<u16, 12>()))
    {
        Some(family::IPV4) => translate(&frame, packet, family::IPV4),
        Some(_) => translate(&frame, packet, family::IPV6),
        None => Err(XDP_PASS),
    };
    let (flow, ifindex) = match finished {
        Ok(found) => found,
        Err(action) => return action,
    };
    state::track(flow, packet);
    report::count(Reason::Xdp);
    report::count_packet(flow.traffic_slot, packet.end - ETHERNET_LENGTH as u32);
    if report::is_tracing() {
        trace(&frame, packet, flow, Reason::Xdp, false);
    }
    send(&frame, ifindex)
}

/// Returns the flow and the device to send the frame by, or what to do instead.
#[inline(always)]
fn translate<'run>(
    frame: &XdpContext,
    packet: &mut Packet,
    family: u8,
) -> Result<(&'run mut Flow, u32), u32> {
    let bytes = frame.bounds();
    parse::plain(bytes, ETHERNET_LENGTH, family, side::INGRESS, packet).ok_or(XDP_PASS)?;
    let digest = packet.key.digest();
    let Some(flow) = table::lookup(&packet.key, presence::of(digest)) else {
        return Err(if maps::may_be_tunnelled(&packet.key) { TUNNEL } else { XDP_PASS });
    };
    let hop = &flow.next_hop;
    let has_a_way = match flow.forwarding() {
        Forwarding::Direct => hop.reach == reach::XDP,
        Forwarding::IntoTunnel => return Err(TUNNEL),
        Forwarding::Stack
        | Forwarding::Hairpin
        | Forwarding::RedirectToIngress
        | Forwarding::FromTunnel => false,
    };
    let can_finish = has_a_way
        // Another host's frame, on a bridge or a promiscuous link, is for tc to judge.
        && bytes.header::<6>(0).is_some_and(|it| it.get::<u16, 4>() == hop.arrival_suffix())
        && state::is_steady(flow, packet)
        && state::is_fresh(flow, RUNTIME.only().generation, clock::now())
        && packet.end - ETHERNET_LENGTH as u32 <= hop.mtu
        && packet.end as usize <= sys::opaque(frame.data_end() - frame.data())
        && limits::has_hops_left(bytes, ETHERNET_LENGTH, family);
    can_finish.then_some(()).ok_or(XDP_PASS)?;
    let (written, ifindex) = (write(bytes, packet, family, &flow.to, hop), hop.ifindex);
    // If the flow has just been removed, the frame may have been given another's addresses.
    if written.is_none() || !table::was_not_reused(flow, digest) {
        report::count(Reason::RewriteFailed);
        return Err(XDP_DROP);
    }
    Ok((flow, ifindex))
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
