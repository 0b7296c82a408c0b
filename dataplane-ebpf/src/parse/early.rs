//! Holds the fragments that come before their first, in a ring that later ones overwrite.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use bytemuck::{Pod, Zeroable};
use weir_abi::Reason;

use crate::{
    context::Hook,
    maps::Only,
    report,
    sys::{self, Step},
};

#[btf_map(name = "weir_early")]
static EARLY: Array<Ring, 1> = Array::new();

const RING_BYTES: u32 = 1 << 21;
/// Enough for the largest datagram in fragments of 576 bytes.
const MOST_REPLAYED: u32 = 128;

/// Names a held fragment: where its record starts, counting on past the ring's end. It is odd.
pub type Ticket = u32;
pub const NO_TICKET: Ticket = 0;

#[repr(C, align(8))]
struct Ring {
    /// Where the next record starts.
    cursor: u32,
    _padding: u32,
    /// A record that starts near the end runs on past it.
    words: [u64; (RING_BYTES as usize + size_of::<Record>()) / 8],
}

/// Only its first `length` bytes of `packet` are its own.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    /// The same datagram's fragment that was held before this one.
    previous: Ticket,
    length: u32,
    packet: JumboPacket,
}

#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct JumboPacket([u8; 9216]);

#[inline(always)]
fn record<'run>(ticket: Ticket) -> &'run mut Record {
    let start = sys::opaque(ticket as usize) & (RING_BYTES as usize - 8);
    // SAFETY: `start` is aligned, the ring has room for a record after it, and any bytes are one.
    unsafe { &mut *EARLY.only().words.as_mut_ptr().byte_add(start).cast() }
}

#[inline(always)]
fn is_intact(ticket: Ticket) -> bool {
    sys::reread(&EARLY.only().cursor).wrapping_sub(ticket) < RING_BYTES
}

/// Copies `length` bytes, from the IP header on, into the ring. [`NO_TICKET`] if it is too large.
#[inline(never)]
pub fn hold(hook: &Hook, length: u32) -> Ticket {
    let ticket = sys::fetch_add(&mut EARLY.only().cursor, (length + 8 + 7) & !7) | 1;
    let record = record(ticket);
    record.length = length;
    let copied = hook.skb.load_part(hook.network as u32, &mut record.packet, length as usize);
    copied.map_or(NO_TICKET, |()| ticket)
}

#[inline(always)]
pub fn set_previous(ticket: Ticket, previous: Ticket) {
    record(ticket).previous = previous;
}

struct Replay<'a> {
    hook: &'a Hook<'a>,
    next: Ticket,
}

/// Has the fragments from `last` back received again, after the packet in hand, whose buffer makes
/// the copies. False if that packet could not be put back.
#[inline(always)]
pub fn replay(hook: &Hook, last: Ticket) -> bool {
    let own = hold(hook, hook.skb.length() - hook.network as u32);
    if own == NO_TICKET {
        report::count(Reason::FragmentEvicted);
        return true;
    }
    sys::repeat(MOST_REPLAYED, &mut Replay { hook, next: last }, replay_one);
    restore(hook, own)
}

extern "C" fn replay_one(_: u32, replay: &mut Replay) -> Step {
    let ticket = replay.next;
    replay.next = record(ticket).previous;
    if !restore(replay.hook, ticket) || replay.hook.skb.receive_copy().is_none() {
        report::count(Reason::FragmentEvicted);
        return Step::Break;
    }
    report::count(Reason::FragmentReplayed);
    if replay.next == NO_TICKET { Step::Break } else { Step::Continue }
}

/// Makes the packet in hand a held one.
#[inline(never)]
fn restore(hook: &Hook, ticket: Ticket) -> bool {
    let (record, network) = (record(ticket), hook.network as u32);
    let length = record.length;
    is_intact(ticket)
        && hook.skb.resize(network + length).is_some()
        && hook.skb.store_part(network, &record.packet, length as usize).is_some()
        && is_intact(ticket)
}
