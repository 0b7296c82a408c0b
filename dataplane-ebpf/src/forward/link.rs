//! The redirects, and the link addresses that each needs. False means that the frame could not be
//! written.

use aya_ebpf::bindings::BPF_F_INGRESS;
use bytemuck::must_cast;
use weir_abi::{NextHop, reach};

use super::route::Route;
use crate::{
    context::{Bypass, Hook},
    packet::{ETHERNET_LENGTH, frame::Frame},
    sys,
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
#[inline(never)]
pub(super) fn to_next_hop(hook: &Hook, hop: &NextHop, route: &Route) -> bool {
    if ensure_ethernet(hook).is_none() {
        return false;
    }
    hook.skb.set_bypass(Bypass::Egress);
    let gateway = route.gateway(hop.ifindex);
    if gateway.is_none() && matches!(hop.reach, reach::TC | reach::XDP) {
        sys::redirect(hop.ifindex, 0);
        return write_addresses(hook.skb, hop).is_some();
    }
    match gateway {
        Some(gateway) if hop.reach != reach::TUNNEL => sys::redirect_via(hop.ifindex, gateway),
        _ => sys::redirect_by_route(hop.ifindex),
    }
    true
}

#[inline(always)]
pub(super) fn to_ingress(hook: &Hook, hop: &NextHop) -> bool {
    hook.skb.set_bypass(Bypass::Ingress);
    sys::redirect(hop.ifindex, BPF_F_INGRESS);
    ensure_ethernet(hook).and_then(|()| write_addresses(hook.skb, hop)).is_some()
}

/// Sends the packet back to where it came from.
#[inline(never)]
pub(super) fn hairpin(hook: &Hook) -> bool {
    let (skb, at_ingress) = (hook.skb, hook.at_ingress());
    skb.set_bypass(if at_ingress { Bypass::Egress } else { Bypass::Ingress });
    if hook.network != 0 {
        let Some(ethernet) = skb.header::<ETHERNET_LENGTH>(0) else { return false };
        let destination = (ethernet.get::<u32, 0>(), ethernet.get::<u16, 4>());
        ethernet.set::<u32, 0>(ethernet.get::<u32, 6>());
        ethernet.set::<u16, 4>(ethernet.get::<u16, 10>());
        ethernet.set::<u32, 6>(destination.0);
        ethernet.set::<u16, 10>(destination.1);
    } else if at_ingress {
        sys::redirect_by_route(skb.ifindex());
        return ensure_ethernet(hook).is_some();
    }
    sys::redirect(skb.ifindex(), if at_ingress { 0 } else { BPF_F_INGRESS });
    true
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
