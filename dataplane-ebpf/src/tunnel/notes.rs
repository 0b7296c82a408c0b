//! What an entry node remembers without a flow entry. All of it may be lost or overwritten, which
//! costs a packet a detour.

use aya_ebpf::{
    bindings::BPF_ANY,
    btf_maps::{Array, LruHashMap},
    macros::btf_map,
};
use weir_abi::{Backend, Flow, Frontend, digest, protocol, tick};

use crate::{maps::Lookup, packet::Packet};

#[btf_map(name = "tunnel_firsts")]
static FIRSTS: Array<First, { 1 << FIRST_BITS }> = Array::new();
#[btf_map(name = "tunnel_sets")]
static SETS: LruHashMap<u64, SeenSet, 1024> = LruHashMap::new();

const FIRST_BITS: u32 = 13;
const HANDSHAKE: u32 = 30 * tick::SECOND;
/// A datagram that follows a note is checked against no frontend here.
const EXCHANGE: u32 = 3 * tick::SECOND;
const UNSETTLED: u32 = 300 * tick::SECOND;

/// Where a flow's first packet went. The next follow it, whatever has become of the Service.
#[repr(C)]
pub struct First {
    digest: u64,
    pub service: u64,
    pub backend: Backend,
    tick: u32,
    sequence: u32,
    pub returns: bool,
    pub may_move: bool,
    pub keeps_port: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct SeenSet {
    set: u64,
    since: u64,
}

#[inline(always)]
fn slot<'run>(digest: u64) -> Option<&'run mut First> {
    // All of these keys are on one side, so their lowest bits say nothing.
    FIRSTS.find(&((digest::index(digest, FIRST_BITS + 2) >> 2) as u32))
}

#[inline(always)]
pub fn note(packet: &Packet, digest: u64, flow: &Flow) {
    if let Some(first) = slot(digest) {
        (first.backend.address, first.backend.port) =
            (flow.to.destination, flow.to.destination_port);
        first.backend.set_node(flow.backend_node());
        (first.service, first.returns) = (flow.service, flow.replies_return());
        (first.may_move, first.keeps_port) = (flow.may_move(), flow.keeps_port());
        (first.digest, first.tick, first.sequence) =
            (digest, flow.created, packet.segment.sequence);
    }
}

/// Of SYNs, only the one that was noted follows its note.
#[inline(always)]
pub fn recall<'run>(packet: &Packet, digest: u64, now: u32) -> Option<&'run First> {
    let first = slot(digest).filter(|first| first.digest == digest)?;
    let age = tick::since(first.tick, now);
    let holds = if packet.key.protocol == protocol::UDP {
        age <= EXCHANGE
    } else if packet.opens() {
        age <= HANDSHAKE && packet.segment.sequence == first.sequence
    } else {
        age <= HANDSHAKE
    };
    holds.then_some(first)
}

#[inline(always)]
pub fn forget(digest: u64) {
    if let Some(first) = slot(digest).filter(|first| first.digest == digest) {
        first.digest = 0;
    }
}

/// Whether this node first met the frontend's set a short while ago. A datagram of no flow may then
/// belong to one that began under another set, at another node.
#[inline(never)]
pub fn is_unsettled(frontend: &Frontend, now: u32) -> bool {
    let (port, set) = (&frontend.service_port, frontend.cluster_set);
    if let Some(seen) = SETS.find(port).filter(|seen| seen.set == set) {
        return tick::since(seen.since as u32, now) < UNSETTLED;
    }
    // An LRU makes room.
    let _ = SETS.insert(port, SeenSet { set, since: now.into() }, BPF_ANY.into());
    true
}
