//! Parses the packets that are not plain: options, extension headers, fragments, SCTP, ICMP
//! errors, and headers that lie outside the buffer's first part.

use bytemuck::must_cast;
use weir_abi::{Address, FlowKey, family, protocol};

use super::sctp;
use crate::{
    context::{Hook, Skb},
    packet::{
        FRAGMENT, ICMP, ICMPV6, IPV4_FRAGMENT_BITS, IPV4_LENGTH, IPV6_LENGTH, Layer, Layers,
        Packet, TCP_LENGTH, UDP_LENGTH, frame::LAST_OFFSET, shape, tcp_flags,
    },
};

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const DESTINATION_OPTIONS: u8 = 60;
/// Twice what RFC 8200 lets a packet use of the kinds above.
const MOST_EXTENSION_HEADERS: usize = 10;

impl Layer {
    #[inline(always)]
    fn set_fragment(&mut self, id: u32, offset: u16, more: bool) {
        (self.fragment_id, self.fragment_offset, self.more_fragments) = (id, offset, more);
        self.fragment_start = self.transport;
        self.shape = match (offset, more) {
            (0, false) => shape::WHOLE,
            (0, true) => shape::FIRST_FRAGMENT,
            _ => shape::LATER_FRAGMENT,
        };
    }

    /// A length of zero stands for a segment of more than 64 KiB (BIG TCP).
    #[inline(always)]
    fn set_end(&mut self, skb: Skb, start: u32, length: u16) {
        let oversized = length == 0 && skb.segment_size() != 0;
        self.end = if oversized { skb.length() } else { start + u32::from(length) };
    }

    #[inline(never)]
    fn read(&mut self, skb: Skb, start: u32, family: u8) -> bool {
        self.key.family = family;
        let read = if family == family::IPV4 {
            self.read_ipv4(skb, start)
        } else {
            self.read_ipv6(skb, start)
        };
        read.is_some() && self.transport as usize + TCP_LENGTH <= LAST_OFFSET
    }

    #[inline(always)]
    fn read_ipv4(&mut self, skb: Skb, start: u32) -> Option<()> {
        let mut words = [0_u32; IPV4_LENGTH / 4];
        skb.load(start, &mut words)?;
        let [first, second, third] = [words[0], words[1], words[2]].map(u32::from_be);
        let header_length = (first >> 24 & 0xf) * 4;
        if first >> 28 != 4 || header_length < IPV4_LENGTH as u32 {
            return None;
        }
        self.key.protocol = (third >> 16) as u8;
        self.key.source = Address::from_ipv4_word(words[3]);
        self.key.destination = Address::from_ipv4_word(words[4]);
        self.transport = start + header_length;
        self.set_end(skb, start, first as u16);
        let fragment = second as u16 & IPV4_FRAGMENT_BITS;
        self.set_fragment(second >> 16, fragment & 0x1fff, fragment & 0x2000 != 0);
        self.fragment_id_at = start + 4;
        Some(())
    }

    #[inline(always)]
    fn read_ipv6(&mut self, skb: Skb, start: u32) -> Option<()> {
        let mut header = [0_u8; 8];
        skb.load(start, &mut header)?;
        skb.load(start + 8, &mut self.key.source)?;
        skb.load(start + 24, &mut self.key.destination)?;
        if header[0] >> 4 != 6 {
            return None;
        }
        self.key.protocol = header[6];
        self.transport = start + IPV6_LENGTH as u32;
        self.set_end(skb, self.transport, u16::from_be_bytes([header[4], header[5]]));
        self.shape = shape::WHOLE;
        for _ in 0..MOST_EXTENSION_HEADERS {
            let extension =
                matches!(self.key.protocol, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS);
            if !extension || self.shape == shape::LATER_FRAGMENT {
                return Some(());
            }
            self.skip_extension(skb).then_some(())?;
        }
        None
    }

    #[inline(never)]
    fn skip_extension(&mut self, skb: Skb) -> bool {
        let mut words = [0_u32; 2];
        if skb.load(self.transport, &mut words).is_none() {
            return false;
        }
        let [next, length, third, fourth] = words[0].to_ne_bytes();
        let kind = core::mem::replace(&mut self.key.protocol, next);
        if kind == FRAGMENT {
            let field = u16::from_be_bytes([third, fourth]);
            let first_of_its_kind = self.shape == shape::WHOLE;
            self.fragment_id_at = self.transport + 4;
            self.transport += 8;
            self.set_fragment(words[1], field >> 3, field & 1 != 0);
            return first_of_its_kind;
        }
        self.transport += 8 + 8 * u32::from(length);
        // With segments left, the destination is only a waypoint.
        kind != ROUTING || fourth == 0
    }

    #[inline(always)]
    fn read_ports(&mut self, skb: Skb) -> Option<()> {
        let mut ports = [0_u16; 2];
        skb.load(self.transport, &mut ports)?;
        self.key.source_port = u16::from_be(ports[0]);
        self.key.destination_port = u16::from_be(ports[1]);
        Some(())
    }

    #[inline(always)]
    fn has_ports(&self) -> bool {
        matches!(self.key.protocol, protocol::TCP | protocol::UDP | protocol::SCTP)
    }
}

/// Fills in `packet`. False for a packet that is truncated, or that no Service could own.
#[inline(never)]
pub fn general(hook: &Hook, family: u8, packet: &mut Packet, layers: &mut Layers) -> bool {
    let (skb, outer) = (hook.skb, &mut layers.outer);
    if !outer.read(skb, hook.network as u32, family)
        || outer.end > skb.length()
        || outer.transport > outer.end
    {
        return false;
    }
    packet.transport = outer.transport as u16;
    packet.end = outer.end;
    packet.shape = outer.shape;
    packet.segment.flags = 0;
    packet.key = FlowKey { side: hook.side(), ..outer.key };
    let icmp = if family == family::IPV4 { ICMP } else { ICMPV6 };
    if outer.key.protocol == icmp {
        return outer.shape == shape::WHOLE && read_icmp_error(skb, packet, layers).is_some();
    }
    outer.has_ports()
        && (outer.shape == shape::LATER_FRAGMENT || read_transport(skb, packet).is_some())
}

#[inline(always)]
fn read_transport(skb: Skb, packet: &mut Packet) -> Option<()> {
    let start = u32::from(packet.transport);
    let length = match packet.key.protocol {
        protocol::TCP => TCP_LENGTH,
        protocol::UDP => UDP_LENGTH,
        _ => sctp::SHORTEST,
    };
    if start + length as u32 > packet.end {
        return None;
    }
    let mut words = [0_u32; TCP_LENGTH / 4];
    skb.load_part(start, &mut words, (packet.end - start).min(TCP_LENGTH as u32) as usize)?;
    let [source, destination]: [u16; 2] = must_cast(words[0]);
    packet.key.source_port = u16::from_be(source);
    packet.key.destination_port = u16::from_be(destination);
    if packet.key.protocol == protocol::TCP {
        packet.segment.sequence = u32::from_be(words[1]);
        packet.segment.acknowledgement = u32::from_be(words[2]);
        let data = start + u32::from(words[3].to_ne_bytes()[0] >> 4) * 4;
        packet.segment.end = packet.segment.sequence.wrapping_add(packet.end.wrapping_sub(data));
        packet.segment.flags = words[3].to_ne_bytes()[1] & tcp_flags::ALL;
    } else if packet.key.protocol == protocol::SCTP {
        sctp::read_flags(&words, packet);
    }
    Some(())
}

#[inline(always)]
fn read_icmp_error(skb: Skb, packet: &mut Packet, layers: &mut Layers) -> Option<()> {
    let Layers { outer, quoted } = layers;
    let mut kind = 0_u8;
    skb.load(outer.transport, &mut kind)?;
    // Unreachable, too big, time exceeded and parameter problem; never a redirect.
    let is_error = if outer.key.family == family::IPV4 {
        matches!(kind, 3 | 11 | 12)
    } else {
        matches!(kind, 1..=4)
    };
    let usable = is_error
            && quoted.read(skb, outer.transport + UDP_LENGTH as u32, outer.key.family)
            && quoted.has_ports()
            && quoted.shape != shape::LATER_FRAGMENT
            && quoted.transport + UDP_LENGTH as u32 <= outer.end
            // An error goes to the sender of what it quotes; any other is forged.
            && quoted.key.source == outer.key.destination;
    usable.then_some(())?;
    quoted.read_ports(skb)?;
    packet.key = quoted.key.reversed(packet.key.side);
    packet.shape = shape::ICMP_ERROR;
    Some(())
}
