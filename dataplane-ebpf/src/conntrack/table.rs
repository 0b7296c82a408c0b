//! The two flow tables: an LRU for pending flows, and a hash that evicts nothing for confirmed ones.

use aya_ebpf::bindings::BPF_NOEXIST;
use weir_abi::{Flow, FlowKey, Presence, state};

use super::presence;
use crate::{
    maps::{FLOWS, Lookup, PENDING},
    sys::{self, ALREADY_EXISTS},
};

/// An entry, and whether it is in the confirmed table.
#[inline(always)]
pub fn lookup<'run>(key: &FlowKey, presence: Presence) -> Option<(&'run mut Flow, bool)> {
    if presence.confirmed != 0
        && let Some(flow) = FLOWS.find(key)
    {
        return Some((flow, true));
    }
    if presence.pending == 0 {
        return None;
    }
    let flow = PENDING.find(key)?;
    if flow.state == state::MOVED {
        // It may have moved since the first lookup.
        return FLOWS.find(key).map(|flow| (flow, true));
    }
    Some((flow, false))
}

/// Whether what was just read from `entry` belongs to the key with this digest.
#[inline(always)]
pub fn was_not_reused(entry: &Flow, digest: u64) -> bool {
    sys::reread(&entry.check) == digest as u32
}

#[inline(never)]
pub fn find<'run>(key: &FlowKey) -> Option<&'run mut Flow> {
    lookup(key, presence::of(key.digest())).map(|(flow, _)| flow)
}

/// The other direction's entry, unless it is lost or now belongs to another flow.
#[inline(never)]
pub fn find_peer<'run>(key: &FlowKey, flow: &Flow) -> Option<&'run mut Flow> {
    let peer_key = flow.peer_key(key);
    let (peer, _) = lookup(&peer_key, presence::of(peer_key.digest()))?;
    let back = &peer.to;
    let points_back = back.source == key.destination
        && back.destination == key.source
        && back.source_port == key.destination_port
        && back.destination_port == key.source_port;
    points_back.then_some(peer)
}

/// Adds a pending entry. Returns the kernel's error, or zero.
#[inline(never)]
pub(super) fn insert(key: &FlowKey, flow: &Flow) -> i32 {
    presence::announce(key, flow, false);
    let mut result = PENDING.insert(key, flow, BPF_NOEXIST.into());
    if result == Err(ALREADY_EXISTS) && find(key).is_none() {
        // An earlier flow's tombstone.
        let _ = PENDING.remove(key);
        result = PENDING.insert(key, flow, BPF_NOEXIST.into());
    }
    // An LRU evicts first what was never looked up, which after a flood would be each new flow.
    PENDING.find(key);
    result.err().unwrap_or(0)
}

#[inline(always)]
fn delete(key: &FlowKey) {
    let presence = presence::of(key.digest());
    // Being absent from either table is no failure.
    if presence.confirmed != 0 {
        let _ = FLOWS.remove(key);
    }
    if presence.pending != 0 {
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

#[inline(never)]
fn remove_peer(key: &FlowKey, flow: &Flow) {
    delete(&flow.peer_key(key));
}

/// Copies a pending flow to where no flood can evict it. False if there is no room.
///
/// The pending entries become tombstones rather than being deleted: another CPU may be reading them,
/// and an LRU hands a deleted element out again at once.
#[inline(never)]
pub(super) fn confirm(key: &FlowKey, flow: &mut Flow, peer: &mut Flow) -> bool {
    let peer_key = flow.peer_key(key);
    if !copy_to_confirmed(&peer_key, peer) {
        return false;
    }
    if !copy_to_confirmed(key, flow) {
        let _ = FLOWS.remove(peer_key);
        return false;
    }
    // Looked up again, since `peer` is the confirmed entry if another CPU got here first.
    for key in [&peer_key, key] {
        if let Some(pending) = PENDING.find(key) {
            pending.state = state::MOVED;
        }
    }
    true
}

#[inline(always)]
fn copy_to_confirmed(key: &FlowKey, flow: &Flow) -> bool {
    presence::announce(key, flow, true);
    matches!(FLOWS.insert(key, flow, BPF_NOEXIST.into()), Ok(()) | Err(ALREADY_EXISTS))
}
