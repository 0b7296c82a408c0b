//! Builds packets from scratch, so that every checksum is computed apart from the programs'.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpNumber, Ipv4Header, Ipv6Header, TcpHeader, TcpOptionElement, UdpHeader};
use weir_abi::protocol::{SCTP, TCP, UDP};

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;
/// The first sequence numbers of both ends; SCTP uses them as its tags.
pub const CLIENT_START: u32 = 0x1000_0000;
pub const BACKEND_START: u32 = 0x7000_0000;

/// The network layer of a packet.
#[derive(Clone, Debug)]
pub struct Ip {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub hop_limit: u8,
    /// Adds IPv4 options, or two IPv6 extension headers.
    pub options: bool,
    /// Of its fragments.
    pub id: u16,
}

/// A TCP, UDP or SCTP packet.
#[derive(Clone, Debug)]
pub struct Packet {
    pub ip: Ip,
    pub ports: (u16, u16),
    pub protocol: u8,
    /// TCP's; for SCTP they choose the chunk.
    pub flags: u8,
    pub sequence: u32,
    pub acknowledgement: u32,
    /// Of TCP's timestamp option.
    pub timestamp: Option<u32>,
    pub payload: Vec<u8>,
    pub has_checksum: bool,
}

fn length<T: TryFrom<usize>>(length: usize) -> T {
    T::try_from(length).ok().expect("the length fits its field")
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

/// The Internet checksum of `bytes`; zero if they hold a correct one.
pub fn checksum(bytes: &[u8]) -> u16 {
    Sum16BitWords::new().add_slice(bytes).ones_complement().to_be()
}

/// The checksum of a transport header and payload, with its pseudo-header.
pub fn transport_checksum(source: IpAddr, destination: IpAddr, protocol: u8, bytes: &[u8]) -> u16 {
    let size = length::<u16>(bytes.len()).to_be_bytes();
    checksum(&[&octets(source)[..], &octets(destination), &[0, protocol], &size, bytes].concat())
}

pub fn crc32c(bytes: &[u8]) -> u32 {
    let bit = |crc: u32, _| if crc & 1 == 0 { crc >> 1 } else { crc >> 1 ^ 0x82f6_3b78 };
    !bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), bit))
}

impl Ip {
    pub fn new(source: IpAddr, destination: IpAddr) -> Self {
        Self { source, destination, hop_limit: 64, options: false, id: 0x4242 }
    }

    /// `fragment` is the payload's offset, and whether more follows.
    pub fn wrap(&self, protocol: u8, payload: &[u8], fragment: Option<(usize, bool)>) -> Vec<u8> {
        match (self.source, self.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let mut header = Ipv4Header {
                    time_to_live: self.hop_limit,
                    protocol: IpNumber(protocol),
                    source: source.octets(),
                    destination: destination.octets(),
                    dont_fragment: fragment.is_none(),
                    ..Ipv4Header::default()
                };
                if self.options {
                    header.options = [1, 1, 1, 1, 1, 1, 1, 0].into();
                }
                if let Some((offset, more)) = fragment {
                    header.identification = self.id;
                    header.fragment_offset = length::<u16>(offset / 8).try_into().unwrap();
                    header.more_fragments = more;
                }
                header.set_payload_len(payload.len()).unwrap();
                header.header_checksum = header.calc_header_checksum();
                [&header.to_bytes(), payload].concat()
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let (mut next, mut rest) = (protocol, payload.to_vec());
                let mut prepend = |kind: u8, tail: [u8; 7]| {
                    rest = [&[next][..], &tail, &rest].concat();
                    next = kind;
                };
                if let Some((offset, more)) = fragment {
                    let [high, low] = (length::<u16>(offset) | u16::from(more)).to_be_bytes();
                    let [id_high, id_low] = self.id.to_be_bytes();
                    prepend(44, [0, high, low, id_high, id_low, 0, 1]);
                }
                if self.options {
                    prepend(60, [0, 1, 4, 0, 0, 0, 0]);
                    prepend(0, [0, 1, 4, 0, 0, 0, 0]);
                }
                let header = Ipv6Header {
                    payload_length: length(rest.len()),
                    next_header: IpNumber(next),
                    hop_limit: self.hop_limit,
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv6Header::default()
                };
                [&header.to_bytes()[..], &rest].concat()
            }
            _ => panic!("{self:?} mixes families"),
        }
    }

    /// An ICMP message with the type and code that go with this family.
    pub fn icmp(&self, ipv4: [u8; 2], ipv6: [u8; 2], word: u32, body: &[u8]) -> Vec<u8> {
        let (protocol, kind) = if self.source.is_ipv4() { (1, ipv4) } else { (58, ipv6) };
        let mut message = [&kind[..], &[0, 0], &word.to_be_bytes(), body].concat();
        let sum = if self.source.is_ipv4() {
            checksum(&message)
        } else {
            transport_checksum(self.source, self.destination, protocol, &message)
        };
        message[2..4].copy_from_slice(&sum.to_be_bytes());
        self.wrap(protocol, &message, None)
    }

    pub fn too_big(&self, quote: &[u8]) -> Vec<u8> {
        self.icmp([3, 4], [2, 0], 1300, quote)
    }
}

impl Packet {
    /// The packet that opens a flow.
    pub fn first(protocol: u8, source: SocketAddr, destination: SocketAddr) -> Self {
        Self {
            ip: Ip::new(source.ip(), destination.ip()),
            ports: (source.port(), destination.port()),
            protocol,
            flags: SYN,
            sequence: CLIENT_START,
            acknowledgement: 0,
            timestamp: None,
            payload: if protocol == TCP { Vec::new() } else { b"who are you?".into() },
            has_checksum: true,
        }
    }

    pub fn source(&self) -> SocketAddr {
        (self.ip.source, self.ports.0).into()
    }

    pub fn destination(&self) -> SocketAddr {
        (self.ip.destination, self.ports.1).into()
    }

    pub fn from(mut self, source: SocketAddr) -> Self {
        (self.ip.source, self.ports.0) = (source.ip(), source.port());
        self
    }

    pub fn to(mut self, destination: SocketAddr) -> Self {
        (self.ip.destination, self.ports.1) = (destination.ip(), destination.port());
        self
    }

    /// The backend's first answer to this packet.
    pub fn answer(&self) -> Self {
        let (sequence, acknowledgement) = (BACKEND_START, self.sequence + 1);
        let first = Self::first(self.protocol, self.destination(), self.source());
        Self { flags: SYN | ACK, sequence, acknowledgement, ..first }
    }

    /// A later packet in the same direction.
    pub fn then(&self, flags: u8) -> Self {
        let acknowledgement =
            if self.flags == SYN { BACKEND_START + 1 } else { self.acknowledgement };
        Self { flags, sequence: self.sequence + 1, acknowledgement, ..self.clone() }
    }

    pub fn sized(self, payload: usize) -> Self {
        Self { payload: (0..=u8::MAX).cycle().take(payload).collect(), ..self }
    }

    /// After one more router.
    pub fn hopped(mut self) -> Self {
        self.ip.hop_limit -= 1;
        self
    }

    fn transport(&self) -> Vec<u8> {
        let (source_port, destination_port) = self.ports;
        let (mut bytes, field) = match self.protocol {
            TCP => {
                let mut header = TcpHeader::new(source_port, destination_port, self.sequence, 0);
                header.acknowledgment_number = self.acknowledgement;
                if let Some(timestamp) = self.timestamp {
                    let size = TcpOptionElement::MaximumSegmentSize(1460);
                    let stamp = TcpOptionElement::Timestamp(timestamp, 0);
                    header.set_options(&[size, TcpOptionElement::Noop, stamp]).unwrap();
                }
                let mut bytes = header.to_bytes().to_vec();
                bytes[13] = self.flags;
                (bytes, 16)
            }
            UDP => {
                let length = length(8 + self.payload.len());
                (
                    UdpHeader { source_port, destination_port, length, checksum: 0 }
                        .to_bytes()
                        .into(),
                    6,
                )
            }
            _ => return self.sctp(),
        };
        bytes.extend(&self.payload);
        if self.has_checksum {
            let sum =
                transport_checksum(self.ip.source, self.ip.destination, self.protocol, &bytes);
            let sum = if sum == 0 && self.protocol == UDP { 0xffff } else { sum };
            bytes[field..field + 2].copy_from_slice(&sum.to_be_bytes());
        }
        bytes
    }

    fn sctp(&self) -> Vec<u8> {
        let chunk = match self.flags {
            SYN => 1,
            flags if flags & SYN != 0 => 2,
            flags if flags & RST != 0 => 6,
            flags if flags & FIN != 0 => 7,
            _ => 0,
        };
        let size = length::<u16>(8 + self.payload.len()).to_be_bytes();
        let mut bytes = [
            &self.ports.0.to_be_bytes()[..],
            &self.ports.1.to_be_bytes(),
            &self.acknowledgement.saturating_sub(1).to_be_bytes(),
            &[0, 0, 0, 0, chunk, 0, size[0], size[1]],
            &self.sequence.to_be_bytes(),
            &self.payload,
        ]
        .concat();
        if self.has_checksum {
            let crc = crc32c(&bytes);
            bytes[8..12].copy_from_slice(&crc.to_le_bytes());
        }
        debug_assert_eq!(self.protocol, SCTP);
        bytes
    }

    /// From the IP header on.
    pub fn bytes(&self) -> Vec<u8> {
        self.ip.wrap(self.protocol, &self.transport(), None)
    }

    /// Cut into pieces of `size` bytes of payload, a multiple of eight.
    pub fn fragments(&self, size: usize) -> Vec<Vec<u8>> {
        let whole = self.transport();
        let piece = |(index, chunk)| {
            let more = (index + 1) * size < whole.len();
            self.ip.wrap(self.protocol, chunk, Some((index * size, more)))
        };
        whole.chunks(size).enumerate().map(piece).collect()
    }
}
