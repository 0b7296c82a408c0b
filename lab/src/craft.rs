//! Builds whole IP packets, and frames around them.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6FragmentHeader,
    Ipv6Header, PacketBuilder, PacketBuilderStep, TcpHeader,
};

const HOPS: u8 = 64;

fn ip(from: SocketAddr, to: SocketAddr) -> PacketBuilderStep<IpHeaders> {
    match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), HOPS),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), HOPS),
        _ => panic!("{from} and {to} are of different families"),
    }
}

pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    ip(from, to).udp(from.port(), to.port()).write(&mut packet, payload).unwrap();
    packet
}

/// A segment with the flags that `set` gives it.
pub fn tcp(
    from: SocketAddr,
    to: SocketAddr,
    payload: &[u8],
    set: impl FnOnce(&mut TcpHeader),
) -> Vec<u8> {
    let mut header = TcpHeader::new(from.port(), to.port(), 1000, 8192);
    set(&mut header);
    let mut packet = Vec::new();
    ip(from, to).tcp_header(header).write(&mut packet, payload).unwrap();
    packet
}

pub fn syn(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    tcp(from, to, payload, |tcp| tcp.syn = true)
}

pub fn is_ipv4(packet: &[u8]) -> bool {
    packet[0] >> 4 == 4
}

/// An Ethernet frame. `ipv4` is given, since a damaged packet may not say what it is.
pub fn frame(from: [u8; 6], to: [u8; 6], ipv4: bool, packet: &[u8]) -> Vec<u8> {
    let ether_type = if ipv4 { EtherType::IPV4 } else { EtherType::IPV6 };
    [&Ethernet2Header { source: from, destination: to, ether_type }.to_bytes(), packet].concat()
}

/// Cuts a packet from [`udp`] into fragments of 1,200 bytes, in order.
pub fn fragments(packet: &[u8], id: u16) -> Vec<Vec<u8>> {
    const PIECE: usize = 1200;
    let is_v4 = is_ipv4(packet);
    let (header, body) = packet.split_at(if is_v4 { Ipv4Header::MIN_LEN } else { Ipv6Header::LEN });
    let fragment = |(index, piece): (usize, &[u8])| {
        let offset = IpFragOffset::try_new((index * PIECE / 8).try_into().unwrap()).unwrap();
        let more = (index + 1) * PIECE < body.len();
        let mut bytes = Vec::new();
        if is_v4 {
            let mut ip = Ipv4Header::from_slice(header).unwrap().0;
            (ip.identification, ip.fragment_offset) = (id, offset);
            (ip.dont_fragment, ip.more_fragments) = (false, more);
            ip.set_payload_len(piece.len()).unwrap();
            ip.write(&mut bytes).unwrap();
        } else {
            let mut ip = Ipv6Header::from_slice(header).unwrap().0;
            ip.next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
            ip.set_payload_length(Ipv6FragmentHeader::LEN + piece.len()).unwrap();
            ip.write(&mut bytes).unwrap();
            bytes.extend([IpNumber::UDP.0, 0]);
            bytes.extend((offset.value() << 3 | u16::from(more)).to_be_bytes());
            bytes.extend(u32::from(id).to_be_bytes());
        }
        bytes.extend(piece);
        bytes
    };
    body.chunks(PIECE).enumerate().map(fragment).collect()
}
