//! Decides, once for each flow, how its packets go on and which source address they get.
//!
//! A flow skips the stack only where a route lookup is known to tell what the stack would do.

use bytemuck::{Zeroable, must_cast};
use weir_abi::{
    Address, Device, Flow, Forwarding, NextHop, Reason, StackUse, device_role, family,
    policy::Client, protocol,
};

use super::{route::Route, source};
use crate::{
    context::Hook,
    maps::{self, CONFIG, DEVICES, Lookup, Only},
    packet::{Packet, shape},
};

/// Sources that are nobody's and that a default route leads to: IPv4's dummy address (RFC 7600), and
/// one of IPv6's discard prefix (RFC 6666). They never leave the node.
const DUMMY_IPV4: Address = Address::from_ipv4_word(u32::from_ne_bytes([192, 0, 0, 8]));
const DUMMY_IPV6: Address = must_cast((0x0100_u128 << 112 | 8).to_be_bytes());

/// What load balancing found, beside the backend's address.
#[derive(Clone, Copy)]
pub struct Request {
    pub client: Client,
    pub masquerade: bool,
    pub backend_is_local: bool,
    /// Whether the packet is addressed to what its socket was given, and not to the frontend.
    pub from_socket: bool,
}

/// What a plan asks of conntrack.
#[derive(Clone, Copy)]
pub struct Plan {
    /// Whether the flow got another source address, and so needs a port of weir's.
    pub snat: bool,
    /// The device that the replies should go by, or zero.
    pub reply_ifindex: u32,
}

pub const SNAT: Plan = Plan { snat: true, reply_ifindex: 0 };

/// Completes a flow through the stack whose destination is already its backend.
#[inline(always)]
pub fn service(
    hook: &Hook,
    packet: &Packet,
    request: Request,
    flow: &mut Flow,
    route: &mut Route,
) -> Result<Plan, Reason> {
    if hook.at_ingress() {
        at_ingress(hook, packet, request, flow, route)
    } else {
        at_egress(hook, packet, request, flow, route)
    }
}

/// Whether a direct flow was planned on a route lookup that can no longer be trusted.
#[inline(always)]
pub fn is_outdated(packet: &Packet, flow: &Flow) -> bool {
    flow.next_hop.needs_plain_routing() && stack_use(packet) == StackUse::Routing
}

#[inline(always)]
fn at_ingress(
    hook: &Hook,
    packet: &Packet,
    request: Request,
    flow: &mut Flow,
    route: &mut Route,
) -> Result<Plan, Reason> {
    let (ifindex, mut reply_ifindex) = (hook.skb.ifindex(), 0);
    match DEVICES.find(&ifindex) {
        Some(device) if device.role != device_role::POD_LINK => {
            let remote = request.masquerade && !request.backend_is_local;
            if remote && can_go_direct(hook, packet, device, flow, route) {
                flow.set_forwarding(Forwarding::Direct);
                source::masquerade(hook, packet, flow, route, flow.next_hop.ifindex)?;
                return Ok(SNAT);
            }
            flow.next_hop = NextHop::zeroed();
            if stack_use(packet) == StackUse::Routing {
                // A rule may route the replies by their source, which changes after routing.
                reply_ifindex = ifindex;
            }
        }
        Some(device) if flow.to.source == flow.to.destination && !device.shares_ingress() => {
            return Ok(hairpin(packet, flow));
        }
        _ => {}
    }
    flow.masquerade = request.masquerade.into();
    Ok(Plan { snat: false, reply_ifindex })
}

#[inline(never)]
fn can_go_direct(
    hook: &Hook,
    packet: &Packet,
    arrival: &Device,
    flow: &mut Flow,
    route: &mut Route,
) -> bool {
    let key = &packet.key;
    // The reply to a link-local client cannot be routed without its link.
    let link_local = key.family == family::IPV6 && key.source.octets[0] == 0xfe;
    if CONFIG.only().forward_direct == 0
        || stack_use(packet) != StackUse::Optional
        || link_local
        || !route.towards_destination(hook, packet, flow)
    {
        return false;
    }
    // Only the stack can cut an IPv4 datagram into smaller fragments.
    let may_need_fragments = key.family == family::IPV4
        && key.protocol != protocol::TCP
        && flow.next_hop.mtu != arrival.mtu;
    !may_need_fragments && leaves_by_uplink(&mut flow.next_hop)
}

/// For the node's own packets, and those of links that have no hook.
#[inline(always)]
fn at_egress(
    hook: &Hook,
    packet: &Packet,
    request: Request,
    flow: &mut Flow,
    route: &mut Route,
) -> Result<Plan, Reason> {
    let (family, here) = (packet.key.family, hook.skb.ifindex());
    if maps::local_address(&flow.to.destination, family).is_some() {
        return Ok(hairpin(packet, flow));
    }
    let routed =
        stack_use(packet) != StackUse::Routing && route.towards_destination(hook, packet, flow);
    // The stack cuts again what was cut for a wider link than the backend's.
    let too_wide = family == family::IPV4
        && (packet.shape == shape::FIRST_FRAGMENT || hook.is_loopback())
        && hook.ip_length(packet) > flow.next_hop.mtu;
    if !routed || too_wide {
        return reenter_stack(hook, packet, request, flow, route);
    }

    flow.set_forwarding(Forwarding::Direct);
    // An overlay masquerades the node's packets into its tunnel, so that the replies return by it.
    // These packets are past netfilter, and must be given that source here.
    let elsewhere = leaves_by_uplink(&mut flow.next_hop) && flow.next_hop.ifindex != here;
    let snat =
        request.masquerade || hook.is_loopback() || request.client == Client::Node && elsewhere;
    if snat {
        source::masquerade(hook, packet, flow, route, flow.next_hop.ifindex)?;
    }
    Ok(Plan { snat, reply_ifindex: here })
}

/// Has the stack forward the packet, as if another host had sent it, and masquerade it on its way out.
#[inline(always)]
fn reenter_stack(
    hook: &Hook,
    packet: &Packet,
    request: Request,
    flow: &mut Flow,
    route: &mut Route,
) -> Result<Plan, Reason> {
    flow.masquerade = 1;
    flow.next_hop = NextHop::zeroed();
    if !hook.is_loopback() && !request.from_socket {
        return Ok(hairpin(packet, flow));
    }
    // The packet's destination is the node's own, or another host's, and cannot be its source.
    flow.set_forwarding(Forwarding::RedirectToIngress);
    flow.to.source = if packet.key.family == family::IPV4 { DUMMY_IPV4 } else { DUMMY_IPV6 };
    // Should the lookup fail, the device that routes to everything else will do.
    flow.next_hop.ifindex = maps::family_config(packet.key.family).default_ifindex();
    if !route.renew(hook, packet, flow) {
        return Err(Reason::NoRoute);
    }
    Ok(Plan { snat: true, reply_ifindex: hook.skb.ifindex() })
}

/// The frontend's address is the one source whose replies are sure to come back this way.
#[inline(always)]
fn hairpin(packet: &Packet, flow: &mut Flow) -> Plan {
    flow.set_forwarding(Forwarding::Hairpin);
    flow.to.source = packet.key.destination;
    SNAT
}

#[inline(always)]
fn stack_use(packet: &Packet) -> StackUse {
    maps::family_config(packet.key.family).stack_use()
}

/// Also notes whether the packets would leave the node with no further look from the stack.
#[inline(always)]
fn leaves_by_uplink(hop: &mut NextHop) -> bool {
    let Some(device) = DEVICES.find(&hop.ifindex) else { return false };
    let uplink = device.role == device_role::UPLINK;
    if uplink && !device.encapsulates() {
        hop.set_needs_plain_routing();
    }
    uplink
}
