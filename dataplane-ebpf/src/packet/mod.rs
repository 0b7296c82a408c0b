//! A packet as the stages see it.

pub mod frame;

pub use weir_abi::tcp::flags as tcp_flags;
use weir_abi::{Address, FlowKey, family, protocol, tcp::Segment};

pub const ETHERNET_LENGTH: usize = 14;
pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;
pub const IPV4_LENGTH: usize = 20;
pub const IPV6_LENGTH: usize = 40;
pub const TCP_LENGTH: usize = 20;
/// Of UDP's header and of ICMP's; also as much of a transport header as an ICMP error must quote.
pub const UDP_LENGTH: usize = 8;
pub const DONT_FRAGMENT: u16 = 0x4000;
/// The offset and the more-fragments flag of an IPv4 header.
pub const IPV4_FRAGMENT_BITS: u16 = 0x3fff;
/// IPv6's fragment header.
pub const FRAGMENT: u8 = 44;
pub const FRAGMENT_LENGTH: usize = 8;
pub const ICMP: u8 = 1;
pub const ICMPV6: u8 = 58;

pub mod shape {
    pub const WHOLE: u8 = 0;
    pub const FIRST_FRAGMENT: u8 = 1;
    /// Has no transport header.
    pub const LATER_FRAGMENT: u8 = 2;
    /// The key is that of a reply to the quoted packet, so the error travels as one would.
    pub const ICMP_ERROR: u8 = 3;
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Packet {
    pub key: FlowKey,
    /// Where the transport header starts, counted from the start of the frame.
    pub transport: u16,
    pub shape: u8,
    /// Only its flags, which are zero, hold for a datagram.
    pub segment: Segment,
    /// Where the IP packet ends.
    pub end: u32,
}

impl Packet {
    #[inline(always)]
    pub fn has_transport_header(&self) -> bool {
        self.shape <= shape::FIRST_FRAGMENT
    }

    /// Changes the key's side, in one write, since a hash would stall on a narrower one.
    #[inline(always)]
    pub fn cross_to_other_side(&mut self) {
        bytemuck::must_cast_mut::<_, [u64; 5]>(&mut self.key)[4] ^= 1 << 48;
    }

    /// Whether a flow may start with this packet: a datagram, a bare SYN or an INIT.
    #[inline(always)]
    pub fn opens(&self) -> bool {
        self.has_transport_header()
            && (self.key.protocol == protocol::UDP || self.segment.flags == tcp_flags::SYN)
    }
}

/// An IP header with its extensions.
#[repr(C)]
pub struct Layer {
    pub key: FlowKey,
    pub transport: u32,
    pub end: u32,
    pub fragment_id: u32,
    /// Where the fragments' ID is.
    pub fragment_id_at: u32,
    /// Where the bytes that were cut into fragments start.
    pub fragment_start: u32,
    /// In units of eight bytes.
    pub fragment_offset: u16,
    pub more_fragments: bool,
    pub shape: u8,
}

/// The IP headers of a packet that is not plain.
#[repr(C)]
pub struct Layers {
    pub outer: Layer,
    /// Of the packet that an ICMP error quotes.
    pub quoted: Layer,
}

/// From an Ethernet type in network order.
#[inline(always)]
pub fn family_of(ethertype: u16) -> Option<u8> {
    if ethertype == ETHERTYPE_IPV4.to_be() {
        Some(family::IPV4)
    } else if ethertype == ETHERTYPE_IPV6.to_be() {
        Some(family::IPV6)
    } else {
        None
    }
}

#[inline(always)]
pub fn ip_header_length(family: u8) -> usize {
    if family == family::IPV4 { IPV4_LENGTH } else { IPV6_LENGTH }
}

/// Where TCP or UDP keeps its checksum.
#[inline(always)]
pub fn checksum_offset(protocol: u8) -> usize {
    if protocol == protocol::TCP { 16 } else { 6 }
}

#[inline(always)]
pub fn is_loopback(address: &Address, family: u8) -> bool {
    if family == family::IPV4 {
        address.octets[12] == 127
    } else {
        address.halves()[0] == 0 && u64::from_be(address.halves()[1]) == 1
    }
}

/// Between machines, no Service's packet has another kind of address: it is not multicast,
/// unspecified, mapped or loopback.
#[inline(always)]
pub fn is_routable(address: &Address, family: u8) -> bool {
    if family == family::IPV4 {
        !matches!(address.octets[12], 0 | 127 | 224..=239)
    } else {
        address.octets[0] != 0xff && address.halves()[0] != 0
    }
}
