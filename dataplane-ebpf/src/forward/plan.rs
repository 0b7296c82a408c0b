//! Decides, once for each flow, how its packets go on and which source address they get.

use bytemuck::Zeroable;
use weir_abi::{
    Address, Counter, Device, Flow, Forwarding, NextHop, device_role, family, policy::Client,
    protocol,
};

use super::route::Route;
use crate::{
    context::Hook,
    maps::{ADDRESSES, CONFIG, DEVICES, Lookup, Only},
    packet::{Packet, shape},
};

/// What load balancing found, beside the backend's address.
#[derive(Clone, Copy)]
pub struct Request {
    pub client: Client,
    pub masquerade: bool,
    pub backend_is_local: bool,
}

/// What a plan asks of conntrack.
#[derive(Clone, Copy)]
pub struct Plan {
    /// Whether the flow got another source address, and so needs a port of weir's.
    pub snat: bool,
    /// The device that the replies should leave by, or zero.
    pub reply_ifindex: u32,
}

const SOURCE_KEPT: Plan = Plan { snat: false, reply_ifindex: 0 };
const SNAT: Plan = Plan { snat: true, reply_ifindex: 0 };

/// Completes a flow through the stack whose destination is already its backend.
#[inline(always)]
pub fn service(
    hook: &Hook,
    packet: &Packet,
    request: Request,
    flow: &mut Flow,
    route: &mut Route,
) -> Result<Plan, Counter> {
    if hook.at_ingress() {
        at_ingress(hook, packet, request, flow, route)
    } else {
        at_egress(hook, packet, request, flow, route)
    }
}

/// Gives a flow the source that masquerading picks on the device `ifindex`.
#[inline(always)]
pub fn masquerade(packet: &Packet, flow: &mut Flow, ifindex: u32) -> Result<Plan, Counter> {
    let found = take_source(&mut flow.to.source, packet.key.family, ifindex);
    if found { Ok(SNAT) } else { Err(Counter::NoSourceAddress) }
}

#[inline(always)]
fn at_ingress(
    hook: &Hook,
    packet: &Packet,
    request: Request,
    flow: &mut Flow,
    route: &mut Route,
) -> Result<Plan, Counter> {
    let (ifindex, mut plan) = (hook.skb.ifindex(), SOURCE_KEPT);
    match DEVICES.find(&ifindex) {
        Some(device) if device.role != device_role::POD_LINK => {
            let remote = request.masquerade && !request.backend_is_local;
            if remote && can_go_direct(hook, packet, device, flow, route) {
                flow.set_forwarding(Forwarding::Direct);
                return masquerade(packet, flow, flow.next_hop.ifindex);
            }
            flow.next_hop = NextHop::zeroed();
            plan.reply_ifindex = ifindex;
        }
        Some(_) if flow.to.source == flow.to.destination => return Ok(hairpin(packet, flow)),
        _ => {}
    }
    flow.masquerade = request.masquerade.into();
    Ok(plan)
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
        || link_local
        || !route.towards_destination(hook, packet, flow)
    {
        return false;
    }
    // Only the stack can cut an IPv4 datagram into smaller fragments.
    let may_need_fragments = key.family == family::IPV4
        && key.protocol != protocol::TCP
        && flow.next_hop.mtu != arrival.mtu;
    !may_need_fragments && is_uplink(&flow.next_hop.ifindex)
}

/// For the node's own packets, and those of links that have no hook.
#[inline(always)]
fn at_egress(
    hook: &Hook,
    packet: &Packet,
    request: Request,
    flow: &mut Flow,
    route: &mut Route,
) -> Result<Plan, Counter> {
    if ADDRESSES.find(&flow.to.destination).is_some() {
        return Ok(hairpin(packet, flow));
    }
    if !route.towards_destination(hook, packet, flow) {
        return Err(Counter::NoRoute);
    }
    if packet.key.family == family::IPV4
        && packet.shape == shape::FIRST_FRAGMENT
        && hook.ip_length(packet) > flow.next_hop.mtu
    {
        // Cut for a wider link than the backend's; the stack will cut it again.
        flow.masquerade = 1;
        return Ok(hairpin(packet, flow));
    }
    flow.set_forwarding(Forwarding::Direct);
    // An overlay masquerades the node's packets into its tunnel, so that the replies return by it.
    // These packets are past netfilter, and must be given that source here.
    let snat = request.masquerade
        || request.client == Client::Node
            && flow.next_hop.ifindex != hook.skb.ifindex()
            && is_uplink(&flow.next_hop.ifindex);
    if snat { masquerade(packet, flow, flow.next_hop.ifindex) } else { Ok(SOURCE_KEPT) }
}

/// The frontend's address is the one source whose replies are sure to come back this way.
#[inline(always)]
fn hairpin(packet: &Packet, flow: &mut Flow) -> Plan {
    flow.set_forwarding(Forwarding::Hairpin);
    flow.to.source = packet.key.destination;
    SNAT
}

#[inline(always)]
fn is_uplink(ifindex: &u32) -> bool {
    DEVICES.find(ifindex).is_some_and(|device| device.role == device_role::UPLINK)
}

#[inline(never)]
fn take_source(source: &mut Address, family: u8, ifindex: u32) -> bool {
    *source = match DEVICES.find(&ifindex) {
        Some(device) if family == family::IPV4 => device.source[0],
        Some(device) => device.source[1],
        None => Address::ANY,
    };
    *source != Address::ANY
}
