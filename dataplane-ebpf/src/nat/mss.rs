//! Keeps a connection's segments small enough for the tunnel.

use weir_abi::{checksum, protocol};

use crate::{
    context::Hook,
    packet::{self, Packet, TCP_LENGTH, frame::Frame, tcp_flags},
};

const MAXIMUM_SEGMENT_SIZE: u8 = 2;

/// Lowers the segment size that a SYN offers to what fits `mtu`.
#[inline(always)]
pub fn clamp(hook: &Hook, packet: &Packet, mtu: u32) {
    if packet.key.protocol == protocol::TCP && packet.segment.flags & tcp_flags::SYN != 0 {
        let headers = packet::ip_header_length(packet.key.family) + TCP_LENGTH;
        lower(hook, packet, mtu.wrapping_sub(headers as u32));
    }
}

#[inline(never)]
fn lower(hook: &Hook, packet: &Packet, most: u32) -> Option<()> {
    let (at, [_, _, high, low]) = hook.tcp_option(packet, MAXIMUM_SEGMENT_SIZE)?;
    let offered = u16::from_be_bytes([high, low]);
    (u32::from(offered) > most).then_some(())?;
    let (old, new) = (offered.to_be(), (most as u16).to_be());
    hook.skb.pull(at + 4)?;
    hook.skb.header::<4>(at as usize)?.set::<u16, 2>(new);
    // At an odd offset, its bytes fall into the other halves of the summed words.
    let delta = checksum::delta(old.into(), new.into()).rotate_left((at & 1) * 8);
    let field = usize::from(packet.transport) + packet::checksum_offset(protocol::TCP);
    hook.skb.add_to_transport(field as u32, delta, false)
}
