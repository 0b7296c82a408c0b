//! The source address that masquerading gives a flow.

use weir_abi::{Address, Device, Flow, Reason, StackUse, family, prefix_list};

use super::route::Route;
use crate::{
    context::Hook,
    maps::{self, DEVICES, Lookup},
    packet::Packet,
};

/// Gives the flow the node's address on the device `ifindex`, as the kernel would pick it.
#[inline(never)]
pub fn masquerade(
    hook: &Hook,
    packet: &Packet,
    flow: &mut Flow,
    route: &mut Route,
    ifindex: u32,
) -> Result<(), Reason> {
    let family = packet.key.family;
    let device: &Device = DEVICES.find(&ifindex).ok_or(Reason::NoSourceAddress)?;
    let mut source = &device.source[family::index(family)].octets;
    if device.has_several_subnets() {
        let subnets = prefix_list::subnets(ifindex);
        let mut subnet = maps::prefix(subnets, &flow.to.destination, family);
        if subnet.is_none()
            && let Some(gateway) = route.neighbour_towards(hook, packet, flow, ifindex)
        {
            subnet = maps::prefix(subnets, &gateway, family);
        }
        source = subnet.map_or(source, |subnet| &subnet.source);
    }
    flow.to.source.octets = *source;
    if flow.to.source == Address::ANY { Err(Reason::NoSourceAddress) } else { Ok(()) }
}

/// weir masquerades after the kernel has applied its IPsec policies. A packet that only its new
/// source puts under one would leave in clear text.
#[inline(always)]
pub fn check_encryption(packet: &Packet, flow: &Flow) -> Result<(), Reason> {
    let escapes = flow.reply == 0
        && maps::family_config(packet.key.family).stack_use() == StackUse::Routing
        && flow.to.source != packet.key.source
        && is_protected(packet, flow);
    if escapes { Err(Reason::Unencrypted) } else { Ok(()) }
}

/// The narrowest policy decides.
#[inline(never)]
fn is_protected(packet: &Packet, flow: &Flow) -> bool {
    let (key, to) = (&packet.key, &flow.to);
    let policy = |protocol, port| {
        maps::prefix(ipsec_list(&to.source, protocol, port), &to.destination, key.family)
    };
    (policy(key.protocol, to.destination_port).or_else(|| policy(key.protocol, 0)))
        .or_else(|| policy(0, 0))
        .is_some_and(|policy| policy.protected != 0)
}

#[inline(never)]
fn ipsec_list(source: &Address, protocol: u8, port: u16) -> u64 {
    prefix_list::ipsec(*source, protocol, port)
}
