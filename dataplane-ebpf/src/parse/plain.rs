//! Parses what nearly every packet is: whole TCP or UDP, straight after a plain IP header.

use bytemuck::must_cast_mut;
use weir_abi::{Address, family, protocol};

use crate::packet::{
    IPV4_FRAGMENT_BITS, IPV4_LENGTH, IPV6_LENGTH, Packet, TCP_LENGTH, UDP_LENGTH, frame::Frame,
    shape, tcp_flags,
};

/// Fills in `packet`. `None` is for every other kind of packet.
#[inline(always)]
pub fn plain(
    frame: impl Frame,
    network: usize,
    family: u8,
    side: u8,
    packet: &mut Packet,
) -> Option<()> {
    let (protocol, source, destination, transport, end);
    if family == family::IPV4 {
        let ip = frame.header::<IPV4_LENGTH>(network)?;
        if ip.get::<u8, 0>() != 0x45 || ip.get::<u16, 6>() & IPV4_FRAGMENT_BITS.to_be() != 0 {
            return None;
        }
        protocol = ip.get::<u8, 9>();
        source = Address::from_ipv4_word(ip.get::<u32, 12>());
        destination = Address::from_ipv4_word(ip.get::<u32, 16>());
        transport = network + IPV4_LENGTH;
        end = network + usize::from(ip.number::<2>());
    } else {
        let ip = frame.header::<IPV6_LENGTH>(network)?;
        if ip.get::<u8, 0>() >> 4 != 6 {
            return None;
        }
        protocol = ip.get::<u8, 6>();
        (source, destination) = (ip.source(), ip.destination());
        transport = network + IPV6_LENGTH;
        end = transport + usize::from(ip.number::<4>());
    }
    let key: &mut [u64; 5] = must_cast_mut(&mut packet.key);
    [key[0], key[1]] = source.halves();
    [key[2], key[3]] = destination.halves();
    packet.transport = transport as u16;
    packet.end = end as u32;
    packet.shape = shape::WHOLE;

    let ports;
    if protocol == protocol::TCP && end >= transport + TCP_LENGTH {
        let tcp = frame.header::<TCP_LENGTH>(transport)?;
        ports = tcp.get::<u32, 0>();
        packet.segment.sequence = u32::from_be(tcp.get::<u32, 4>());
        packet.segment.acknowledgement = u32::from_be(tcp.get::<u32, 8>());
        let data = transport + usize::from(tcp.get::<u8, 12>() >> 4) * 4;
        packet.segment.end = packet.segment.sequence.wrapping_add(end.wrapping_sub(data) as u32);
        packet.segment.flags = tcp.get::<u8, 13>() & tcp_flags::ALL;
    } else if protocol == protocol::UDP && end >= transport + UDP_LENGTH {
        ports = frame.header::<UDP_LENGTH>(transport)?.get::<u32, 0>();
        packet.segment.flags = 0;
    } else {
        return None;
    }
    // One write, since the hash reads this word at once, and would stall on several.
    let rest = u32::from_le_bytes([protocol, family, side, 0]);
    key[4] = u64::from(u32::from_be(ports).rotate_left(16)) | u64::from(rest) << 32;
    Some(())
}
