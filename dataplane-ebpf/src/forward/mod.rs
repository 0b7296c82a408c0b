//! The last stage: decides how a flow's packets go on, and sends them that way, or rejects them.

pub mod limits;
pub mod link;
pub mod plan;
pub mod reject;
pub mod route;

use weir_abi::{Counter, Flow, Forwarding};

use self::route::Route;
use crate::{
    context::{Bypass, Hook},
    packet::Packet,
};

/// Sends a translated packet on, and returns what to count.
#[inline(always)]
pub fn send(hook: &Hook, packet: &Packet, flow: &mut Flow, route: &mut Route) -> Counter {
    let sent = match flow.forwarding() {
        Forwarding::Stack if hook.at_ingress() => return Counter::Stack,
        Forwarding::Stack if !must_leave_elsewhere(hook, packet, flow, route) => {
            hook.skb.set_bypass(Bypass::Egress);
            return Counter::Stack;
        }
        Forwarding::Stack | Forwarding::Direct => link::to_next_hop(hook, &flow.next_hop, route),
        Forwarding::Hairpin => link::hairpin(hook),
        Forwarding::RedirectToIngress => link::to_ingress(hook, &flow.next_hop),
    };
    if sent { Counter::Redirected } else { Counter::RewriteFailed }
}

/// A reply was routed with its backend's address. Where a CNI routes by source, the frontend's
/// address may belong on another device.
#[inline(always)]
fn must_leave_elsewhere(hook: &Hook, packet: &Packet, flow: &mut Flow, route: &mut Route) -> bool {
    let (arrival, here) = (flow.next_hop.ifindex, hook.skb.ifindex());
    arrival != 0
        && arrival != here
        && route.towards_destination(hook, packet, flow)
        && flow.next_hop.ifindex != here
        && limits::fits(hook, packet, &flow.next_hop)
}
