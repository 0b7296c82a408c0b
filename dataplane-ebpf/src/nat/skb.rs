//! Writes a translation into a socket buffer, whose checksum may be full or `CHECKSUM_PARTIAL`.
//!
//! A NIC may also have summed the whole packet (`CHECKSUM_COMPLETE`). That sum is updated once, by
//! [`addresses`].

use weir_abi::{Rewrite, checksum, family, protocol};

use super::headers;
use crate::{
    context::Skb,
    packet::{self, Packet, frame::Frame},
};

/// Writes the addresses, and takes `hops` (0 or 1) off the hop limit. `owed` is what earlier writes
/// have added to the packet's sum without telling the kernel.
#[inline(always)]
pub fn addresses(
    skb: Skb,
    frame: impl Frame,
    network: usize,
    family: u8,
    to: &Rewrite,
    hops: u8,
    owed: u16,
) -> Option<()> {
    headers::addresses(frame, network, family, to, hops)?;
    if family == family::IPV6 {
        // IPv4's header checksum cancels such changes out of the packet's sum; IPv6 has none.
        let hop_limit_delta = !u16::from_ne_bytes([0, hops]);
        let delta = u32::from(to.address_delta) + u32::from(hop_limit_delta);
        skb.add_to_packet_sum(delta + u32::from(owed));
    } else if owed != 0 {
        skb.add_to_packet_sum(owed.into());
    }
    Some(())
}

/// Updates the checksum of the TCP or UDP header at `start` for new addresses and ports. Returns
/// what the packet's sum is owed once those ports are written. Earlier views of the packet are void.
#[inline(always)]
pub fn checksum<F: Frame>(
    skb: Skb,
    view: impl Fn() -> F,
    packet: &Packet,
    start: usize,
    to: &Rewrite,
) -> Option<u16> {
    let udp = packet.key.protocol == protocol::UDP;
    let offset = start + packet::checksum_offset(packet.key.protocol);
    let field = || Some(view().header::<2>(offset)?.get::<u16, 0>());
    let before = field()?;
    if udp && before == 0 {
        return Some(to.port_delta);
    }
    if is_surely_full(skb, packet, start, before) {
        headers::full_checksum(view(), offset, udp, to.delta())?;
        return Some(!to.address_delta);
    }

    skb.add_to_pseudo_header(offset as u32, to.address_delta, udp)?;
    // The helper subtracts from a full checksum and adds to a partial one, which needs nothing
    // for the ports. Seeing which it did saves a second call.
    let full = checksum::adjust(before, to.address_delta.into());
    let tells = !matches!(to.address_delta, 0 | 0xffff) && full != 0;
    if !tells {
        skb.add_to_transport(offset as u32, to.port_delta, udp)?;
    } else if field()? == full {
        headers::full_checksum(view(), offset, udp, to.port_delta.into())?;
    }
    Some(0)
}

/// Whether nothing is left for a NIC to write into a packet that has its transport header.
#[inline(always)]
pub fn is_summed(skb: Skb, packet: &Packet) -> bool {
    let (start, mut field) = (packet.transport.into(), 0_u16);
    let offset = start + packet::checksum_offset(packet.key.protocol);
    packet.key.protocol != protocol::SCTP
        && skb.load(offset as u32, &mut field).is_some()
        && is_surely_full(skb, packet, start, field)
}

/// A checksum that equals the pseudo-header's sum may be `CHECKSUM_PARTIAL`, so it needs the helper.
/// So does a GSO packet's, since senders disagree on that sum.
#[inline(always)]
fn is_surely_full(skb: Skb, packet: &Packet, start: usize, field: u16) -> bool {
    let (key, length) = (&packet.key, packet.end as usize - start);
    // The prefix of a mapped IPv4 address sums to nothing.
    let pseudo_header = checksum::sum(key.source)
        + checksum::sum(key.destination)
        + u64::from((u32::from(key.protocol) + length as u32).to_be());
    skb.segment_size() == 0 && checksum::fold(pseudo_header + u64::from(!field)) != 0xffff
}
