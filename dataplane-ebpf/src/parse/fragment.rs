//! Gives later fragments the ports of their first.
//!
//! A fragment that comes before its first goes on unchanged, since it may not be weir's, but leaves
//! a copy. If the first turns out to be weir's, it and the copies are received again in order.

use aya_ebpf::{
    bindings::BPF_ANY,
    btf_maps::{Array, LruHashMap},
    macros::btf_map,
};
use bytemuck::{Pod, Zeroable, must_cast};
use weir_abi::{FlowKey, Reason, tick};

use crate::{
    context::Hook,
    maps::Lookup,
    packet::{Packet, shape},
    report,
    sys::{self, Step},
};

#[btf_map(name = "weir_fragments")]
static FRAGMENTS: LruHashMap<DatagramKey, Datagram, 16384> = LruHashMap::new();
#[btf_map(name = "weir_early")]
static EARLY: Array<EarlyFragment, EARLY_SLOTS> = Array::new();

const EARLY_SLOTS: usize = 256;
/// Enough for the largest datagram over the smallest IPv6 MTU.
const MOST_EARLY: u8 = 64;
const PORTS_UNKNOWN: u8 = u8::MAX;
/// Short, since IPv4 IDs repeat.
const LIFETIME: u32 = 5 * tick::SECOND;

/// A flow key with the fragments' ID in place of the ports.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct DatagramKey(FlowKey);

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Datagram {
    seen: u32,
    source_port: u16,
    destination_port: u16,
    /// The offset of the last copy, which a routing loop would bring back again and again.
    last_early: u16,
    early_count: u8,
    has_ports: u8,
}

#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct JumboPacket([u8; 9216]);

#[repr(C)]
struct EarlyFragment {
    /// The digest of the datagram's key; zero while the slot is written.
    owner: u64,
    length: u32,
    packet: JumboPacket,
}

/// A datagram's copies lie side by side in a ring that other datagrams overwrite.
#[inline(always)]
fn early_slot<'run>(owner: u64, index: u32) -> Option<&'run mut EarlyFragment> {
    EARLY.find(&(((owner >> 48) as u32 + index) % EARLY_SLOTS as u32))
}

#[inline(always)]
fn datagram_key(packet: &Packet) -> DatagramKey {
    let [source_port, destination_port] = must_cast(packet.fragment_id);
    DatagramKey(FlowKey { source_port, destination_port, ..packet.key })
}

#[inline(never)]
fn owner_of(packet: &Packet) -> u64 {
    datagram_key(packet).0.digest()
}

/// Gives the fragment its ports, and returns how many copies were waiting for it. `None` if its
/// first has not come yet.
#[inline(always)]
pub fn follow(hook: &Hook, packet: &mut Packet) -> Option<u8> {
    Some(record(hook, packet)).filter(|early_count| *early_count != PORTS_UNKNOWN)
}

#[inline(never)]
fn record(hook: &Hook, packet: &mut Packet) -> u8 {
    let (key, now) = (datagram_key(packet), sys::now());
    let stored = FRAGMENTS.find(&key).filter(|stored| tick::since(stored.seen, now) <= LIFETIME);
    let mut datagram = stored.map_or_else(Datagram::default, |stored| *stored);
    if packet.shape == shape::LATER_FRAGMENT && datagram.has_ports != 0 {
        packet.key.source_port = datagram.source_port;
        packet.key.destination_port = datagram.destination_port;
        return 0;
    }

    let (first, early_count) = (packet.shape == shape::FIRST_FRAGMENT, datagram.early_count);
    datagram.seen = now;
    if first {
        datagram.source_port = packet.key.source_port;
        datagram.destination_port = packet.key.destination_port;
        (datagram.has_ports, datagram.early_count) = (1, 0);
    } else if !hook.at_ingress() || !keep_copy(hook, packet, &mut datagram) {
        return PORTS_UNKNOWN;
    }
    // An LRU makes room; should it fail, the later fragments pass untranslated.
    let _ = FRAGMENTS.insert(key, datagram, BPF_ANY.into());
    if first { early_count } else { PORTS_UNKNOWN }
}

#[inline(always)]
fn keep_copy(hook: &Hook, packet: &Packet, datagram: &mut Datagram) -> bool {
    let offset = packet.fragment_offset;
    if datagram.early_count >= MOST_EARLY || datagram.last_early == offset {
        return false;
    }
    let (owner, length) = (owner_of(packet), hook.ip_length(packet));
    let Some(slot) = early_slot(owner, datagram.early_count.into()) else { return false };
    (slot.owner, slot.length) = (0, length);
    if hook.skb.load_part(hook.network as u32, &mut slot.packet, length as usize).is_none() {
        return false;
    }
    slot.owner = owner;
    datagram.early_count += 1;
    datagram.last_early = offset;
    true
}

struct Replay<'a> {
    hook: &'a Hook<'a>,
    owner: u64,
}

/// Receives this first fragment again, and then the copies, for which its buffer is used up.
#[inline(never)]
pub fn replay(hook: &Hook, first: &Packet, early_count: u8) -> bool {
    let owner = owner_of(first);
    if hook.skb.receive_copy().is_none() {
        return false;
    }
    sys::repeat(early_count.into(), &mut Replay { hook, owner }, replay_one);
    true
}

extern "C" fn replay_one(index: u32, replay: &mut Replay) -> Step {
    let (skb, owner, network) = (replay.hook.skb, replay.owner, replay.hook.network as u32);
    if let Some(slot) = early_slot(owner, index)
        && slot.owner == owner
        && skb.resize(network + slot.length).is_some()
        && skb.store_part(network, &slot.packet, slot.length as usize).is_some()
        && sys::reread(&slot.owner) == owner
        && skb.receive_copy().is_some()
    {
        report::count(Reason::FragmentReplayed);
    }
    Step::Continue
}
