//! The redirects, and the link addresses that each needs. Each returns what became of the packet.

use aya_ebpf::bindings::BPF_F_INGRESS;
use bytemuck::must_cast;
use weir_abi::{NextHop, Reason, reach};

use super::route::Route;
use crate::{
    context::{Bypass, Hook},
    packet::{ETHERNET_LENGTH, frame::Frame},
    sys::{self, LOOPBACK},
};

#[inline(always)]
pub fn write_addresses(frame: impl Frame, hop: &NextHop) -> Option<()> {
    let [_, first, second, third, _, _]: [u32; 6] = must_cast(*hop);
    let ethernet = frame.header::<ETHERNET_LENGTH>(0)?;
    ethernet.set::<u32, 0>(first);
    ethernet.set::<u32, 4>(second);
    ethernet.set::<u32, 8>(third);
    Some(())
}

/// A packet that looked its route up goes by way of the kernel's neighbour code, which resolves the
/// link address, and probes it if it is stale: a packet that is merely redirected does neither.
/// If it `may_fail`, its sender is to hear of a dead neighbour.
#[inline(never)]
pub(super) fn to_next_hop(hook: &Hook, hop: &NextHop, route: &Route, may_fail: bool) -> Reason {
    if ensure_ethernet(hook).is_none() {
        return Reason::RewriteFailed;
    }
    hook.skb.set_bypass(Bypass::Egress);
    let has_gateway = route.is_by(hop.ifindex);
    if !has_gateway && matches!(hop.reach, reach::TC | reach::XDP) {
        sys::redirect(hop.ifindex, 0);
        return redirected(write_addresses(hook.skb, hop));
    }
    // With a route of its own, a packet that finds its neighbour dead draws an ICMP error.
    let may_be_dead = hook.at_ingress() && hop.reach == reach::UNRESOLVED && may_fail;
    if has_gateway && hop.reach != reach::TUNNEL && !may_be_dead {
        sys::redirect_via(hop.ifindex, route.gateway());
    } else {
        sys::redirect_by_route(hop.ifindex);
    }
    Reason::Redirected
}

#[inline(always)]
pub(super) fn to_ingress(hook: &Hook, hop: &NextHop) -> Reason {
    if ensure_ethernet(hook).is_none() {
        return Reason::RewriteFailed;
    }
    if hop.ifindex == LOOPBACK {
        // The stack takes a packet with a local source only if it has been routed already.
        hook.skb.set_bypass(Bypass::Egress);
        sys::redirect_by_route(LOOPBACK);
        return Reason::Redirected;
    }
    hook.skb.set_bypass(Bypass::Ingress);
    sys::redirect(hop.ifindex, BPF_F_INGRESS);
    redirected(write_addresses(hook.skb, hop))
}

/// Sends the packet back to where it came from.
#[inline(never)]
pub fn hairpin(hook: &Hook) -> Reason {
    if hook.is_loopback() {
        return Reason::Stack;
    }
    let (skb, at_ingress) = (hook.skb, hook.at_ingress());
    skb.set_bypass(if at_ingress { Bypass::Egress } else { Bypass::Ingress });
    if hook.network != 0 {
        let Some(ethernet) = skb.header::<ETHERNET_LENGTH>(0) else { return Reason::RewriteFailed };
        let destination = (ethernet.get::<u32, 0>(), ethernet.get::<u16, 4>());
        ethernet.set::<u32, 0>(ethernet.get::<u32, 6>());
        ethernet.set::<u16, 4>(ethernet.get::<u16, 10>());
        ethernet.set::<u32, 6>(destination.0);
        ethernet.set::<u16, 10>(destination.1);
    } else if at_ingress {
        sys::redirect_by_route(skb.ifindex());
        return redirected(ensure_ethernet(hook));
    }
    sys::redirect(skb.ifindex(), if at_ingress { 0 } else { BPF_F_INGRESS });
    Reason::Redirected
}

#[inline(always)]
fn redirected(written: Option<()>) -> Reason {
    written.map_or(Reason::RewriteFailed, |()| Reason::Redirected)
}

/// Gives a packet from a device without one an Ethernet header, as a redirect expects.
#[inline(always)]
fn ensure_ethernet(hook: &Hook) -> Option<()> {
    if hook.network == 0 {
        hook.skb.prepend(ETHERNET_LENGTH as u32)?;
        hook.skb.header::<ETHERNET_LENGTH>(0)?.set::<u16, 12>(hook.skb.ethertype());
    }
    Some(())
}
