//! Cuts a packet into fragments, each of which then meets the hook as a packet of its own.

use aya_ebpf::bindings::BPF_F_INGRESS;
use weir_abi::{checksum, family, protocol};

use super::limits;
use crate::{
    context::Hook,
    packet::{
        FRAGMENT, FRAGMENT_LENGTH, IPV4_FRAGMENT_BITS, IPV4_LENGTH, IPV6_LENGTH, Packet, shape,
    },
    sys::{self, Step},
};

/// As much as the kernel removes from a packet at once.
const LONGEST_PIECE: u32 = 4088;
/// Enough for a jumbo frame in fragments of 576 bytes.
const MOST_PIECES: u32 = 32;

/// Whether the packet's sender lets it be cut, and its headers are plain.
///
/// In IPv6 only a sender makes fragments. But a bridge that calls netfilter joins a pod's fragments
/// and forgets their size, so a reply must be cut again whether it is whole or not.
#[inline(always)]
pub fn is_allowed(hook: &Hook, packet: &Packet) -> bool {
    let headers = usize::from(packet.transport) - hook.network;
    match (packet.key.family, packet.shape) {
        (family::IPV4, _) => headers == IPV4_LENGTH && limits::may_be_fragmented(hook, packet),
        (_, shape::WHOLE) => {
            headers == IPV6_LENGTH && packet.key.protocol == protocol::UDP && !hook.at_ingress()
        }
        _ => headers == IPV6_LENGTH + FRAGMENT_LENGTH,
    }
}

/// At egress each piece runs the hook before the next is cut, so nothing is kept in its scratch.
struct Cutting<'a> {
    hook: &'a Hook<'a>,
    /// The bytes of each piece after its headers.
    piece: u16,
    is_ipv4: bool,
    is_done: bool,
}

/// The last piece is the packet itself, and is redirected: had it been dropped, the stack would not
/// send the fragments that follow it.
#[inline(always)]
pub fn into_fragments(hook: &Hook, packet: &Packet, mtu: u32) -> bool {
    let is_ipv4 = packet.key.family == family::IPV4;
    if !is_ipv4 && packet.shape == shape::WHOLE && add_fragment_header(hook).is_none() {
        return false;
    }
    let headers = if is_ipv4 { IPV4_LENGTH } else { IPV6_LENGTH + FRAGMENT_LENGTH };
    let piece = (mtu.saturating_sub(headers as u32) & !7).min(LONGEST_PIECE) as u16;
    let mut cutting = Cutting { hook, piece, is_ipv4, is_done: false };
    sys::repeat(MOST_PIECES, &mut cutting, next_piece);
    cutting.is_done
}

#[inline(always)]
fn add_fragment_header(hook: &Hook) -> Option<()> {
    let (skb, network, mut fields) = (hook.skb, hook.network as u32, [0_u8; 4]);
    skb.load(network + 4, &mut fields)?;
    let [high, low, next, hops] = fields;
    let [high, low] = (u16::from_be_bytes([high, low]) + FRAGMENT_LENGTH as u16).to_be_bytes();
    skb.insert_after_network_header(FRAGMENT_LENGTH.cast_signed() as i32)?;
    skb.store(network + 4, &[high, low, FRAGMENT, hops])?;
    let header = [u32::from_ne_bytes([next, 0, 0, 0]), sys::random_below(u32::MAX)];
    skb.store(network + IPV6_LENGTH as u32, &header)
}

extern "C" fn next_piece(_: u32, cutting: &mut Cutting) -> Step {
    let Cutting { hook, piece, is_ipv4, .. } = *cutting;
    match if is_ipv4 { cut_ipv4(hook, piece) } else { cut_ipv6(hook, piece) } {
        Some(true) => Step::Continue,
        Some(false) => {
            sys::redirect(hook.skb.ifindex(), if hook.at_ingress() { BPF_F_INGRESS } else { 0 });
            cutting.is_done = true;
            Step::Break
        }
        None => Step::Break,
    }
}

/// The copy keeps the rest as padding, which the tunnel trims.
#[inline(always)]
fn send_and_remove(hook: &Hook, piece: u16) -> Option<()> {
    if hook.at_ingress() { hook.skb.receive_copy() } else { hook.skb.send_copy() }?;
    hook.skb.insert_after_network_header(-i32::from(piece))
}

/// Sends the first `piece` bytes, and leaves the rest as the packet. False if there is no more.
#[inline(always)]
fn cut_ipv4(hook: &Hook, piece: u16) -> Option<bool> {
    const MORE: u16 = 0x2000;
    let (skb, network, mut header) = (hook.skb, hook.network as u32, [0_u16; 6]);
    skb.load(network, &mut header)?;
    let (length, place) = (u16::from_be(header[1]), u16::from_be(header[3]) & IPV4_FRAGMENT_BITS);
    let first = piece + IPV4_LENGTH as u16;
    if length <= first {
        return Some(false);
    }
    let mut describe = |length: u16, place: u16| {
        let old = u64::from(header[1]) + u64::from(header[3]);
        (header[1], header[3]) = (length.to_be(), place.to_be());
        let delta = checksum::delta(old, u64::from(header[1]) + u64::from(header[3]));
        header[5] = checksum::adjust(header[5], delta.into());
        skb.store(network, &header)
    };
    describe(first, place | MORE)?;
    send_and_remove(hook, piece)?;
    describe(length - piece, place + piece / 8).map(|()| true)
}

#[inline(always)]
fn cut_ipv6(hook: &Hook, piece: u16) -> Option<bool> {
    const MORE: u16 = 1;
    let (skb, network) = (hook.skb, hook.network as u32);
    let (mut length, mut header) = (0_u16, [0_u16; 4]);
    skb.load(network + 4, &mut length)?;
    skb.load(network + IPV6_LENGTH as u32, &mut header)?;
    let (length, place) = (u16::from_be(length), u16::from_be(header[1]));
    let first = piece + FRAGMENT_LENGTH as u16;
    if length <= first {
        return Some(false);
    }
    let mut describe = |length: u16, place: u16| {
        header[1] = place.to_be();
        skb.store(network + 4, &length.to_be())?;
        skb.store(network + IPV6_LENGTH as u32, &header)
    };
    describe(first, place | MORE)?;
    send_and_remove(hook, piece)?;
    describe(length - piece, place + piece).map(|()| true)
}
