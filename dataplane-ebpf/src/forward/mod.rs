//! The last stage: decides how a flow's packets go on, and sends them that way, or rejects them.

pub mod limits;
pub mod link;
pub mod offload;
pub mod plan;
pub mod reject;
pub mod route;
pub mod source;
pub mod split;
pub mod tunnel;

use weir_abi::{Flow, Forwarding, Reason, family, tick};

use self::route::Route;
use crate::{
    clock,
    context::{Bypass, Hook},
    maps::{DEVICES, Lookup},
    packet::Packet,
};

/// Sends a translated packet on, and returns what to count.
#[inline(always)]
pub fn send(hook: &Hook, packet: &Packet, flow: &mut Flow, route: &mut Route) -> Reason {
    match flow.forwarding() {
        Forwarding::Stack if hook.at_ingress() => Reason::Stack,
        Forwarding::Stack if !must_leave_elsewhere(hook, packet, flow, route) => {
            hook.skb.set_bypass(Bypass::Egress);
            Reason::Stack
        }
        Forwarding::Stack | Forwarding::Direct => {
            // An error takes a second lookup, which in IPv6 may choose another of equal paths.
            // So there, only a request that has gone unanswered for a while risks it.
            let may_fail = packet.opens()
                && (packet.key.family == family::IPV4
                    || tick::since(flow.created, clock::now()) >= tick::SECOND / 2);
            link::to_next_hop(hook, &flow.next_hop, route, may_fail)
        }
        Forwarding::Hairpin => link::hairpin(hook),
        Forwarding::RedirectToIngress => link::to_ingress(hook, &flow.next_hop),
        // These have steps of their own.
        Forwarding::IntoTunnel | Forwarding::FromTunnel => Reason::NoRoute,
    }
}

/// A reply was routed with its backend's address. Where a CNI routes by source, the frontend's
/// address may belong on another device. A mark or a tunnel shows that the kernel had other reasons.
#[inline(always)]
fn must_leave_elsewhere(hook: &Hook, packet: &Packet, flow: &mut Flow, route: &mut Route) -> bool {
    let (arrival, here) = (flow.next_hop.request_uplink(), hook.skb.ifindex());
    arrival != 0
        && arrival != here
        && hook.skb.mark() == 0
        && DEVICES.find(&here).is_some_and(|device| !device.encapsulates())
        && route.towards_destination(hook, packet, flow)
        && flow.next_hop.ifindex != here
        && limits::fits(hook, packet, &flow.next_hop)
}
