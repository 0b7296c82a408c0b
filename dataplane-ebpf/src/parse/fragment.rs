//! Gives later fragments the ports of their first.
//!
//! A fragment that comes before its first waits for it, whoever's it is. Were it passed on and then
//! proved to be weir's, it would sit in a reassembly queue, and crowd out other flows' datagrams.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_NOEXIST},
    btf_maps::LruHashMap,
    macros::btf_map,
};
use bytemuck::must_cast;
use weir_abi::{FlowKey, Reason, tick};

use super::early::{self, NO_TICKET, Ticket};
use crate::{
    context::Hook,
    maps::Lookup,
    packet::{Layer, Packet, shape},
    report, sys,
};

#[btf_map(name = "weir_fragments")]
static FRAGMENTS: LruHashMap<DatagramKey, Datagram, 16384> = LruHashMap::new();

/// Short, since IPv4 IDs repeat.
const LIFETIME: u32 = 5 * tick::SECOND;
/// In place of a ticket, once the ports are known.
const FIRST_HAS_COME: Ticket = 2;

/// A flow key with the fragments' ID in place of the ports.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct DatagramKey(FlowKey);

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Datagram {
    /// A bit for each fragment that has gone on, by its offset, so that a duplicate counts once.
    passed: u64,
    /// The last fragment that was held.
    waiting: Ticket,
    seen: u32,
    /// The bytes that have gone on, less the datagram's length once the last fragment has.
    balance: u32,
    ports: [u16; 2],
}

/// What becomes of a fragment.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    /// It has its ports.
    Known,
    /// It goes on as it is.
    Unknown,
    /// Its buffer is no longer needed.
    Held,
}

#[inline(always)]
fn datagram_key(packet: &Packet, layer: &Layer) -> DatagramKey {
    let [source_port, destination_port] = must_cast(layer.fragment_id);
    DatagramKey(FlowKey { source_port, destination_port, ..packet.key })
}

#[inline(always)]
pub fn follow(hook: &Hook, packet: &mut Packet, layer: &Layer) -> Fate {
    let Some(datagram) = datagram_of(packet, layer) else { return Fate::Unknown };
    if packet.shape == shape::FIRST_FRAGMENT {
        datagram.ports = [packet.key.source_port, packet.key.destination_port];
        let waiting = sys::exchange(&mut datagram.waiting, FIRST_HAS_COME);
        let any = hook.at_ingress() && waiting & 1 != 0;
        if any && !early::replay(hook, waiting) {
            report::count(Reason::FragmentEvicted);
            return Fate::Held;
        }
    } else {
        let fate = wait_for_first(hook, packet, datagram);
        if fate != Fate::Known {
            return fate;
        }
        [packet.key.source_port, packet.key.destination_port] = sys::reread(&datagram.ports);
    }
    note_passed(packet, layer, datagram);
    Fate::Known
}

#[inline(never)]
fn datagram_of<'run>(packet: &Packet, layer: &Layer) -> Option<&'run mut Datagram> {
    let (key, now) = (datagram_key(packet, layer), sys::now());
    let mut flags = BPF_NOEXIST;
    if let Some(datagram) = FRAGMENTS.find(&key) {
        let is_another = packet.shape == shape::FIRST_FRAGMENT
            && datagram.waiting == FIRST_HAS_COME
            && datagram.ports != [packet.key.source_port, packet.key.destination_port];
        if !is_another && tick::since(datagram.seen, now) <= LIFETIME {
            return Some(datagram);
        }
        flags = BPF_ANY;
    }
    // Another CPU may have got here first, and an LRU makes room.
    let _ = FRAGMENTS.insert(key, Datagram { seen: now, ..Datagram::default() }, flags.into());
    FRAGMENTS.find(&key)
}

#[inline(always)]
fn wait_for_first(hook: &Hook, packet: &Packet, datagram: &mut Datagram) -> Fate {
    let mut waiting = sys::read_once(&datagram.waiting);
    if waiting == FIRST_HAS_COME {
        return Fate::Known;
    }
    // What reaches egress has been put in order at ingress, or was made in order.
    let ticket =
        if hook.at_ingress() { early::hold(hook, hook.ip_length(packet)) } else { NO_TICKET };
    if ticket == NO_TICKET {
        return Fate::Unknown;
    }
    for _ in 0..3 {
        early::set_previous(ticket, waiting);
        let found = sys::compare_exchange(&mut datagram.waiting, waiting, ticket);
        if found == waiting {
            report::count(Reason::FragmentHeld);
            return Fate::Held;
        }
        if found == FIRST_HAS_COME {
            return Fate::Known;
        }
        waiting = found;
    }
    Fate::Unknown
}

/// Forgets a datagram once all of it has gone on, so that the next with its ID is not taken for it.
/// A miscount only leaves it to expire.
#[inline(never)]
fn note_passed(packet: &Packet, layer: &Layer, datagram: &mut Datagram) {
    // A prime, so that fragments of one size get different bits.
    let bit = 1 << (layer.fragment_offset % 61);
    if datagram.passed & bit == 0 {
        datagram.passed |= bit;
        datagram.balance = if layer.more_fragments {
            datagram.balance.wrapping_add(layer.end - layer.fragment_start)
        } else {
            datagram.balance.wrapping_sub(u32::from(layer.fragment_offset) * 8)
        };
        if datagram.balance == 0 {
            let _ = FRAGMENTS.remove(datagram_key(packet, layer));
        }
    }
    sys::clear_return_register();
}
