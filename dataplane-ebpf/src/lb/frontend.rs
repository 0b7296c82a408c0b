//! Finds the frontend at an address and port.

use bytemuck::must_cast_ref;
use weir_abi::{
    Address, FlowKey, Frontend, FrontendKey, Member, MemberKey, RangeKey, Reason, family,
    frontend_kind, port_range,
};

use crate::{
    maps, packet,
    sys::{self, non_null, non_null_mut},
};

/// Fills in the frontend that `tuple` is addressed to.
#[inline(always)]
pub fn find(tuple: &FlowKey, frontend: &mut Frontend) -> bool {
    find_at(&tuple.destination, tuple.destination_port, tuple, frontend)
}

/// The same for a packet that entered the cluster elsewhere, and may name that node's NodePort.
#[inline(always)]
pub fn find_of_any_node(tuple: &FlowKey, frontend: &mut Frontend) -> bool {
    weir_find_frontend(&tuple.destination, tuple.destination_port.into(), tuple, frontend, 1) != 0
}

/// Fills in the frontend that `tuple` comes from.
#[inline(always)]
pub fn find_source(tuple: &FlowKey, frontend: &mut Frontend) -> bool {
    find_at(&tuple.source, tuple.source_port, tuple, frontend)
}

#[inline(never)]
pub(super) fn reload(frontend: &mut Frontend) -> bool {
    let key = frontend.key;
    load(&key, frontend)
}

/// Fills in the frontend at an address and port, of `tuple`'s protocol and family: the address's own,
/// or else the NodePort of a local address, or else a range.
#[inline(always)]
pub fn find_at(address: &Address, port: u16, tuple: &FlowKey, frontend: &mut Frontend) -> bool {
    weir_find_frontend(address, port.into(), tuple, frontend, 0) != 0
}

/// Global, so that the verifier checks it once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_find_frontend(
    address: &Address,
    port: u32,
    tuple: &FlowKey,
    frontend: &mut Frontend,
    of_any_node: u32,
) -> u32 {
    let (Some(address), Some(tuple)) = (non_null(address), non_null(tuple)) else { return 0 };
    let Some(frontend) = non_null_mut(frontend) else { return 0 };
    let mut key = FrontendKey::new(*address, port as u16, tuple.protocol, tuple.family);
    let port_use = maps::port_use(key.port);
    // The unspecified address would be taken for a NodePort's key.
    if port_use.frontend == 0 || key.address == Address::ANY || !load(&key, frontend) {
        if port_use.node_port != 0 && (of_any_node != 0 || has_node_ports(&key.address, key.family))
        {
            key.address = Address::ANY;
            if load(&key, frontend) {
                return 1;
            }
            key.address = *address;
        }
        let levels = maps::range_levels(&key.address);
        if levels == 0 || weir_find_range(&mut key, levels) == 0 || !load(&key, frontend) {
            return 0;
        }
    }
    // NodeLocal DNSCache takes over a ClusterIP by putting it on a device.
    (frontend.kind != frontend_kind::CLUSTER_IP || !is_owned(&key.address, key.family)).into()
}

#[inline(always)]
fn has_node_ports(address: &Address, family: u8) -> bool {
    if means_loopback(address, family) {
        maps::family_config(family).loopback_node_ports != 0
    } else {
        maps::local_address(address, family).is_some_and(|local| local.node_ports != 0)
    }
}

/// Makes `key` that of the range which holds its port.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_find_range(key: &mut FrontendKey, levels: u32) -> u32 {
    let Some(key) = non_null_mut(key) else { return 0 };
    let mut level = 0;
    while sys::afresh(level) < port_range::LEVELS {
        if sys::afresh(levels >> level) & 1 != 0 {
            let candidate = key.at_level(key.port, level);
            if maps::frontend(&candidate).is_some_and(|range| range.ports().contains(&key.port)) {
                (key.port, key.reserved) = (candidate.port, candidate.reserved);
                return 1;
            }
        }
        level = sys::afresh(level + 1);
    }
    0
}

#[inline(never)]
pub(super) fn member<'run>(
    frontend: &Frontend,
    address: &Address,
    port: u16,
) -> Option<&'run Member> {
    let port = if frontend.key.is_range() { 0 } else { port };
    maps::member(&MemberKey::new(frontend.service_port, *address, port))
}

/// A socket reaches loopback by IPv4's unspecified address too.
#[inline(always)]
pub fn means_loopback(address: &Address, family: u8) -> bool {
    packet::is_loopback(address, family) || family == family::IPV4 && address.words()[3] == 0
}

/// Why a new flow to an address of the Service range, but to no frontend, is turned away. Fills in
/// the Service that has the address, or zero.
#[inline(never)]
pub fn guard_service_ranges(tuple: &FlowKey, service: &mut u64) -> Option<Reason> {
    let FlowKey { destination, family, .. } = *tuple;
    *service = 0;
    let reason = if let Some(mark) = maps::frontend(&FrontendKey::new(destination, 0, 0, family)) {
        *service = mark.service;
        Reason::UnknownPort
    } else if maps::in_ranges(RangeKey::SERVICE_RANGES, destination, family) {
        Reason::UnallocatedAddress
    } else {
        return None;
    };
    (!is_owned(&tuple.destination, family)).then_some(reason)
}

#[inline(always)]
fn is_owned(address: &Address, family: u8) -> bool {
    maps::local_address(address, family).is_some_and(|local| local.owned != 0)
}

/// Copies a frontend, and again if its element was reused during the copy.
#[inline(never)]
fn load(key: &FrontendKey, frontend: &mut Frontend) -> bool {
    for _ in 0..3 {
        let Some(stored) = maps::frontend(key) else { return false };
        sys::copy(frontend, stored);
        sys::barrier();
        if same_key(&frontend.key, key) && same_key(&stored.key, key) {
            return true;
        }
    }
    false
}

/// Reads `seen` afresh, a word at a time.
#[inline(always)]
fn same_key(seen: &FrontendKey, wanted: &FrontendKey) -> bool {
    let (seen, wanted): (&[u64; 3], &[u64; 3]) = (must_cast_ref(seen), must_cast_ref(wanted));
    let differs = |word: usize| sys::read_once(&seen[word]) ^ wanted[word];
    differs(0) | differs(1) | differs(2) == 0
}
