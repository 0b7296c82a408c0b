//! The flow table: a hash that evicts nothing by itself, in segments that the agent adds.

use aya_ebpf::bindings::{BPF_EXIST, BPF_NOEXIST};
use weir_abi::{Flow, FlowKey, Presence, protocol, state, tcp};

use super::presence::{self, Place};
use crate::{
    clock,
    maps::{CONFIG, FLOWS, Lookup, MORE_FLOW_SEGMENTS, MORE_FLOWS, Only, PENDING, RUNTIME, Sparse},
    sys::{self, ALREADY_EXISTS, FULL},
};

#[inline(always)]
fn later_segments() -> impl Iterator<Item = &'static Sparse<FlowKey, Flow>> {
    (0..MORE_FLOW_SEGMENTS as u32).map_while(|slot| MORE_FLOWS.get(slot))
}

#[inline(always)]
pub fn lookup<'run>(key: &FlowKey, presence: Presence) -> Option<&'run mut Flow> {
    if presence.confirmed != 0
        && let Some(flow) = FLOWS.find(key)
    {
        return Some(flow);
    }
    if presence.pending == 0 { None } else { lookup_elsewhere(key) }
}

#[inline(always)]
fn lookup_elsewhere<'run>(key: &FlowKey) -> Option<&'run mut Flow> {
    for segment in later_segments() {
        if let Some(flow) = segment.find(key) {
            return Some(flow);
        }
    }
    let flow = PENDING.find(key)?;
    // During an upgrade, layout 1's programs may have moved it since the first lookup.
    if flow.state == state::MOVED { FLOWS.find(key) } else { Some(flow) }
}

/// Whether what was just read from `entry` belongs to the key with this digest.
#[inline(always)]
pub fn was_not_reused(entry: &Flow, digest: u64) -> bool {
    sys::reread(&entry.check) == digest as u32
}

#[inline(never)]
pub fn find<'run>(key: &FlowKey) -> Option<&'run mut Flow> {
    lookup(key, presence::of(key.digest()))
}

/// The other direction's entry, unless it is lost or now belongs to another flow.
#[inline(never)]
pub fn find_peer<'run>(key: &FlowKey, flow: &Flow) -> Option<&'run mut Flow> {
    let peer_key = flow.peer_key(key);
    let peer = lookup(&peer_key, presence::of(peer_key.digest()))?;
    let back = &peer.to;
    let points_back = back.source == key.destination
        && back.destination == key.source
        && back.source_port == key.destination_port
        && back.destination_port == key.source_port;
    points_back.then_some(peer)
}

/// Adds an entry for a key that was just found to have none. Returns the kernel's error, or zero.
#[inline(never)]
pub(super) fn insert(key: &FlowKey, flow: &Flow) -> i32 {
    if RUNTIME.only().holding != 0 {
        presence::announce(key, flow, Place::Elsewhere);
        return PENDING.insert(key, flow, BPF_NOEXIST.into()).err().unwrap_or(0);
    }
    // Another CPU may add the same key to another segment at this moment. Whoever sees that yields.
    let may_be_elsewhere = presence::announce(key, flow, Place::FirstSegment);
    match FLOWS.insert(key, flow, BPF_NOEXIST.into()) {
        Ok(()) if may_be_elsewhere && later_segments().any(|it| it.find(key).is_some()) => {
            let _ = FLOWS.remove(key);
            ALREADY_EXISTS
        }
        Ok(()) => 0,
        Err(FULL) => insert_later(key, flow),
        Err(error) => error,
    }
}

#[inline(always)]
fn insert_later(key: &FlowKey, flow: &Flow) -> i32 {
    presence::announce(key, flow, Place::Elsewhere);
    for segment in later_segments() {
        match segment.insert(key, flow, BPF_NOEXIST.into()) {
            Ok(()) if FLOWS.find(key).is_some() => {
                let _ = segment.remove(key);
                return ALREADY_EXISTS;
            }
            Ok(()) => return 0,
            Err(FULL) => {}
            Err(error) => return error,
        }
    }
    FULL
}

/// Replaces an entry in one step.
#[inline(never)]
pub(super) fn replace(key: &FlowKey, flow: &Flow) -> bool {
    presence::announce(key, flow, Place::FirstSegment);
    FLOWS.insert(key, flow, BPF_EXIST.into()).is_ok()
        || later_segments().any(|segment| segment.insert(key, flow, BPF_EXIST.into()).is_ok())
        || PENDING.insert(key, flow, BPF_EXIST.into()).is_ok()
}

#[inline(always)]
fn delete(key: &FlowKey) {
    let presence = presence::of(key.digest());
    // Being absent from any of them is no failure.
    if presence.confirmed != 0 {
        let _ = FLOWS.remove(key);
    }
    if presence.pending != 0 {
        for segment in later_segments() {
            let _ = segment.remove(key);
        }
        let _ = PENDING.remove(key);
    }
}

#[inline(never)]
pub fn remove_entry(key: &FlowKey) {
    delete(key);
}

/// Removes both directions.
#[inline(always)]
pub fn remove(key: &FlowKey, flow: &Flow) {
    if find_peer(key, flow).is_some() {
        remove_peer(key, flow);
    }
    remove_entry(key);
}

/// Removes a flow whose client has begun another. If it held a source port, its reply entry stays:
/// the backend may be in TIME-WAIT there.
#[inline(always)]
pub fn retire(key: &FlowKey, flow: &Flow) {
    let holds_port = key.protocol == protocol::TCP
        && flow.state == state::CLOSED
        && flow.reply == 0
        && flow.to.source_port != key.source_port;
    if !holds_port && find_peer(key, flow).is_some() {
        remove_peer(key, flow);
    }
    remove_entry(key);
}

/// Removes a flow that moves to another backend. With `holds`, its reply entry stays for as long as a
/// reset flow would, and turns a late answer away.
#[inline(always)]
pub fn abandon(key: &FlowKey, flow: &Flow, holds: bool) {
    match find_peer(key, flow) {
        Some(reply) if holds => {
            let timeouts = &CONFIG.only().timeouts;
            tcp::abandon(reply);
            reply.seen = clock::now().wrapping_sub(timeouts.closed.saturating_sub(timeouts.reset));
        }
        Some(_) => remove_peer(key, flow),
        None => {}
    }
    remove_entry(key);
}

#[inline(never)]
fn remove_peer(key: &FlowKey, flow: &Flow) {
    delete(&flow.peer_key(key));
}
