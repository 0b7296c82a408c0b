//! The ways into the tunnel and out of it.

use weir_abi::{
    Address, Flow, FlowKey, NextHop, Reason, StackUse, device_role, family, tunnel::overhead,
};

use super::{limits, link, route::Route};
use crate::{
    context::Hook,
    maps,
    packet::{Packet, frame::Context},
};

/// Whether a route lookup tells where this node's wrapped packets belong, and in what form.
#[inline(always)]
pub fn is_usable(family: u8) -> bool {
    maps::family_config(family).stack_use() != StackUse::Routing
}

/// Sets `hop` to the way to the tunnel's other end, with the MTU that the tunnel leaves. Returns the
/// source to send from.
#[inline(always)]
pub fn find_way<'run>(
    context: impl Context,
    arrival: u32,
    inner: &FlowKey,
    end: &Address,
    hop: &mut NextHop,
    route: &mut Route,
) -> Result<&'run Address, Reason> {
    is_usable(inner.family).then_some(()).ok_or(Reason::TunnelBlocked)?;
    let device = route.towards_tunnel_end(context, arrival, inner, end, hop);
    let device = device.filter(|it| it.role == device_role::UPLINK).ok_or(Reason::NoRoute)?;
    hop.mtu = hop.mtu.saturating_sub(overhead(inner.family));
    let source = &device.source[family::index(inner.family)];
    if *source == Address::ANY { Err(Reason::NoSourceAddress) } else { Ok(source) }
}

#[inline(always)]
pub fn send_wrapped(hook: &Hook, hop: &NextHop, route: &Route) -> Reason {
    match link::to_next_hop(hook, hop, route, false) {
        Reason::Redirected => Reason::Encapsulated,
        failure => failure,
    }
}

/// Hands a translated request to the stack, as if it had come straight from its client. The reverse
/// path filter and the firewall then judge it as they would that.
#[inline(always)]
pub fn to_stack(hook: &Hook, packet: &Packet, flow: &mut Flow, route: &mut Route) -> Reason {
    if route.towards_source(hook, packet, flow) && flow.next_hop.ifindex != hook.skb.ifindex() {
        link::to_ingress(hook, &flow.next_hop)
    } else {
        Reason::Stack
    }
}

/// Sends a reply on that has come back through the tunnel. `flow` changes nothing.
#[inline(always)]
pub fn to_client(hook: &Hook, packet: &Packet, flow: &mut Flow, route: &mut Route) -> Reason {
    if !is_usable(packet.key.family) {
        Reason::TunnelBlocked
    } else if !route.towards_destination(hook, packet, flow) {
        Reason::NoRoute
    } else if limits::fits(hook, packet, &flow.next_hop) {
        link::to_next_hop(hook, &flow.next_hop, route, false)
    } else {
        Reason::TooBig
    }
}
