//! Turns a packet that cannot be served into the RST or ICMP error that says so.

use aya_ebpf::helpers::generated::bpf_csum_diff;
use bytemuck::{Pod, Zeroable};
use weir_abi::{FlowKey, Reason, checksum, family, protocol};

use super::link;
use crate::{
    allowance,
    context::{Hook, Skb},
    maps::{Only, RUNTIME},
    packet::{
        self, DONT_FRAGMENT, ICMP, ICMPV6, IPV4_LENGTH, IPV6_LENGTH, Packet, TCP_LENGTH,
        UDP_LENGTH, frame::Frame, tcp_flags,
    },
    report,
};

const HOP_LIMIT: u8 = 64;

/// Room for the headers that an error quotes; a packet with longer ones is dropped in silence.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Quote([u8; 256]);

/// Turns the packet into a reject if `reason` calls for one, and returns how that goes back. `mtu` is
/// the one that the packet exceeds, if that is the reason.
#[inline(never)]
pub fn send(
    hook: &Hook,
    packet: &Packet,
    reason: Reason,
    mtu: u32,
    quote: &mut Quote,
) -> Option<Reason> {
    let ipv4 = packet.key.family == family::IPV4;
    let pick = |v4: [u8; 2], v6: [u8; 2]| if ipv4 { v4 } else { v6 };
    // ICMP's type and code.
    let error = match reason {
        Reason::UnknownFlow if RUNTIME.only().holding != 0 => return None,
        Reason::NoEndpoints | Reason::UnknownPort | Reason::UnknownFlow | Reason::BackendGone => {
            pick([3, 3], [1, 4])
        }
        Reason::TooBig => pick([3, 4], [2, 0]),
        Reason::TtlExceeded => pick([11, 0], [3, 0]),
        _ => return None,
    };
    if !packet.has_transport_header() || packet.segment.flags & tcp_flags::RST != 0 {
        return None;
    }
    if !allowance::take_answer() {
        report::count(Reason::AnswerSuppressed);
        return None;
    }
    // A `CHECKSUM_PARTIAL` checksum is tied to its place, so the header must not move.
    let plain =
        hook.network + packet::ip_header_length(packet.key.family) == packet.transport.into();
    let refusal = !matches!(reason, Reason::TooBig | Reason::TtlExceeded);
    let built = if refusal && plain && packet.key.protocol == protocol::TCP {
        become_reset(hook, packet)
    } else {
        let mtu = if reason == Reason::TooBig { mtu } else { 0 };
        become_error(hook, packet, u16::from_ne_bytes(error), mtu, quote)
    };
    built.then(|| link::hairpin(hook))
}

#[inline(never)]
fn become_reset(hook: &Hook, packet: &Packet) -> bool {
    let transport = u32::from(packet.transport);
    let (sequence, acknowledgement, flags) = if packet.segment.flags & tcp_flags::ACK == 0 {
        let data = (packet.end - transport).saturating_sub(hook.tcp_header_length(packet));
        let syn_and_fin =
            u32::from(packet.segment.flags >> 1 & 1) + u32::from(packet.segment.flags & 1);
        (
            0,
            packet.segment.sequence.wrapping_add(data + syn_and_fin),
            tcp_flags::RST | tcp_flags::ACK,
        )
    } else {
        (packet.segment.acknowledgement, 0, tcp_flags::RST)
    };
    let ports = u32::from(packet.key.destination_port) << 16 | u32::from(packet.key.source_port);
    let words =
        [ports, sequence, acknowledgement, 5 << 28 | u32::from(flags) << 16].map(u32::to_be);
    let build = || {
        hook.skb.resize(transport + TCP_LENGTH as u32)?;
        let pseudo_header = write_ip_header(hook, &packet.key, protocol::TCP, TCP_LENGTH as u16)?;
        let tcp = hook.skb.header::<TCP_LENGTH>(transport as usize)?;
        tcp.set::<u32, 0>(words[0]);
        tcp.set::<u32, 4>(words[1]);
        tcp.set::<u32, 8>(words[2]);
        tcp.set::<u32, 12>(words[3]);
        tcp.set::<u32, 16>(0);
        // Added to a zero field, these give the right one, full or partial.
        let field = transport + packet::checksum_offset(protocol::TCP) as u32;
        hook.skb.add_to_pseudo_header(field, pseudo_header, false)?;
        hook.skb.add_to_transport(
            field,
            checksum::fold(words.into_iter().map(u64::from).sum()),
            false,
        )
    };
    build().is_some()
}

#[inline(never)]
fn become_error(
    hook: &Hook,
    packet: &Packet,
    type_and_code: u16,
    mtu: u32,
    quote: &mut Quote,
) -> bool {
    let (network, family) = (hook.network as u32, packet.key.family);
    let end = packet.end.min(u32::from(packet.transport) + TCP_LENGTH as u32);
    let mut build = || {
        hook.skb.resize(end)?;
        settle_quoted_checksum(hook, packet, end, quote)?;
        let quoted = sum(hook.skb, network, end, quote)?;
        let ip_length = packet::ip_header_length(family);
        hook.skb.insert_before_network_header((ip_length + UDP_LENGTH).cast_signed() as i32)?;
        hook.skb.pull(network + (ip_length + UDP_LENGTH) as u32)?;
        let icmp = if family == family::IPV4 { ICMP } else { ICMPV6 };
        let pseudo_header =
            write_ip_header(hook, &packet.key, icmp, (UDP_LENGTH as u32 + end - network) as u16)?;
        let mut sum = u64::from(quoted) + u64::from(type_and_code) + u64::from(mtu.to_be());
        if family == family::IPV6 {
            sum += u64::from(pseudo_header);
        }
        let header = hook.skb.header::<UDP_LENGTH>(hook.network + ip_length)?;
        header.set::<u16, 0>(type_and_code);
        header.set::<u16, 2>(!checksum::fold(sum));
        header.set::<u32, 4>(mtu.to_be());
        Some(())
    };
    build().is_some()
}

/// If the packet's checksum is `CHECKSUM_PARTIAL`, the NIC will still write it, inside the quote,
/// and so spoil the error's own. Nobody checks a quoted checksum, so it is set to the one value
/// that the NIC would leave as it is: half of the complement of the other words' sum.
#[inline(always)]
fn settle_quoted_checksum(hook: &Hook, packet: &Packet, end: u32, quote: &mut Quote) -> Option<()> {
    if packet.key.protocol == protocol::SCTP {
        return Some(());
    }
    let transport = u32::from(packet.transport);
    let field = transport + packet::checksum_offset(packet.key.protocol) as u32;
    hook.skb.store(field, &0_u16)?;
    let others = sum(hook.skb, transport, end, quote)?;
    hook.skb.store(field, &(!others).rotate_right(1))
}

#[inline(always)]
fn sum(skb: Skb, start: u32, end: u32, quote: &mut Quote) -> Option<u16> {
    u16::try_from(sum_or_negative(skb, start, end, quote)).ok()
}

#[inline(never)]
fn sum_or_negative(skb: Skb, start: u32, end: u32, quote: &mut Quote) -> i64 {
    *quote = Quote::zeroed();
    if skb.load_part(start, quote, (end - start) as usize).is_none() {
        return -1;
    }
    let (bytes, size) = (quote.0.as_mut_ptr().cast(), size_of::<Quote>() as u32);
    // SAFETY: `bytes` points at `size` bytes.
    let sum = unsafe { bpf_csum_diff(core::ptr::null_mut(), 0, bytes, size, 0) };
    u64::try_from(sum).map_or(-1, |sum| checksum::fold(sum).into())
}

/// Writes a plain header from the packet's destination to its source, and returns the sum of
/// its pseudo-header.
#[inline(always)]
fn write_ip_header(hook: &Hook, key: &FlowKey, protocol: u8, payload: u16) -> Option<u16> {
    let addresses = if key.family == family::IPV4 {
        let (source, destination) = (key.destination.words()[3], key.source.words()[3]);
        let first = (0x4500 << 16 | (u32::from(payload) + IPV4_LENGTH as u32)).to_be();
        let second = u32::from(DONT_FRAGMENT).to_be();
        let third = u16::from_ne_bytes([HOP_LIMIT, protocol]);
        let addresses = u64::from(source) + u64::from(destination);
        let sum = u64::from(first) + u64::from(second) + u64::from(third) + addresses;
        let ip = hook.skb.header::<IPV4_LENGTH>(hook.network)?;
        ip.set::<u32, 0>(first);
        ip.set::<u32, 4>(second);
        ip.set::<u16, 8>(third);
        ip.set::<u16, 10>(!checksum::fold(sum));
        ip.set::<u32, 12>(source);
        ip.set::<u32, 16>(destination);
        addresses
    } else {
        let ip = hook.skb.header::<IPV6_LENGTH>(hook.network)?;
        ip.set::<u32, 0>((6_u32 << 28).to_be());
        ip.set::<u16, 4>(payload.to_be());
        ip.set::<u16, 6>(u16::from_ne_bytes([protocol, HOP_LIMIT]));
        ip.set_addresses(&key.destination, &key.source);
        checksum::sum(key.source) + checksum::sum(key.destination)
    };
    Some(checksum::fold(
        addresses + u64::from(u16::from(protocol).to_be()) + u64::from(payload.to_be()),
    ))
}
