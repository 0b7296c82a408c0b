//! Finds the frontend at an address and port.

use bytemuck::must_cast_ref;
use weir_abi::{Address, FlowKey, Frontend, FrontendKey, RangeKey, Reason, family, frontend_kind};

use crate::{maps, packet, sys};

/// Fills in the frontend that `tuple` is addressed to.
#[inline(always)]
pub fn find(tuple: &FlowKey, frontend: &mut Frontend) -> bool {
    find_at(&tuple.destination, tuple.destination_port, tuple, frontend)
}

/// The same for a packet that entered the cluster elsewhere, and may name that node's NodePort.
#[inline(never)]
pub fn find_of_any_node(tuple: &FlowKey, frontend: &mut Frontend) -> bool {
    let FlowKey { destination, destination_port, protocol, family, .. } = *tuple;
    let mut key = FrontendKey::new(destination, destination_port, protocol, family);
    if load(&key, frontend) {
        return true;
    }
    key.address = Address::ANY;
    load(&key, frontend)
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
/// or else the NodePort of a local address.
#[inline(never)]
pub fn find_at(address: &Address, port: u16, tuple: &FlowKey, frontend: &mut Frontend) -> bool {
    let (port_use, family) = (maps::port_use(port), tuple.family);
    let mut key = FrontendKey::new(*address, port, tuple.protocol, family);
    // The unspecified address would be taken for a NodePort's key.
    if port_use.frontend != 0 && key.address != Address::ANY && load(&key, frontend) {
        // NodeLocal DNSCache takes over a ClusterIP by putting it on a device.
        return frontend.kind != frontend_kind::CLUSTER_IP || !is_owned(&key.address, family);
    }
    let has_node_ports = port_use.node_port != 0
        && if means_loopback(&key.address, family) {
            maps::family_config(family).loopback_node_ports != 0
        } else {
            maps::local_address(&key.address, family).is_some_and(|local| local.node_ports != 0)
        };
    key.address = Address::ANY;
    has_node_ports && load(&key, frontend)
}

/// A socket reaches loopback by IPv4's unspecified address too.
#[inline(always)]
pub fn means_loopback(address: &Address, family: u8) -> bool {
    packet::is_loopback(address, family) || family == family::IPV4 && address.words()[3] == 0
}

/// Why a new flow to an address of the Service range, but to no frontend, is turned away.
#[inline(never)]
pub fn guard_service_ranges(tuple: &FlowKey) -> Option<Reason> {
    let FlowKey { destination, family, .. } = *tuple;
    let reason = if maps::frontend(&FrontendKey::new(destination, 0, 0, family)).is_some() {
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
