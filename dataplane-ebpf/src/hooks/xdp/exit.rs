//! How a frame leaves the XDP program.

use aya_ebpf::{
    bindings::xdp_action::{XDP_REDIRECT, XDP_TX},
    programs::XdpContext,
};
use weir_abi::{Flow, Reason, hook};

use crate::{
    packet::{ETHERNET_LENGTH, Packet},
    report::{self, Decision},
    sys,
};

#[inline(always)]
pub fn send(frame: &XdpContext, ifindex: u32) -> u32 {
    if ifindex == frame.ingress_ifindex() as u32 {
        return XDP_TX;
    }
    sys::redirect(ifindex, 0);
    XDP_REDIRECT
}

#[inline(never)]
pub fn trace(frame: &XdpContext, packet: &Packet, flow: &Flow, outcome: Reason, new_flow: bool) {
    let decision = Decision {
        service: flow.service,
        ifindex: frame.ingress_ifindex() as u32,
        length: packet.end - ETHERNET_LENGTH as u32,
        hook: hook::XDP,
        outcome,
        new_flow,
        reply: flow.reply != 0,
        tcp_flags: packet.segment.flags,
    };
    report::trace(&packet.key, &flow.to, &decision);
}
