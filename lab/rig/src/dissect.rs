//! A second, plain parser, which says what the programs made of a packet.

use std::net::{IpAddr, SocketAddr};

use weir_abi::protocol::{SCTP, TCP, UDP};

use super::packet::{checksum, crc32c, transport_checksum};

#[derive(Debug)]
pub struct Dissected<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// The IP header with its options or extension headers.
    pub header: &'a [u8],
    /// As much of the payload as is there.
    pub payload: &'a [u8],
    pub fragment_offset: usize,
    pub more_fragments: bool,
}

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_be_bytes(bytes.get(at..at + 2)?.try_into().ok()?).into())
}

fn address<const N: usize>(bytes: &[u8], at: usize) -> Option<IpAddr>
where
    IpAddr: From<[u8; N]>,
{
    <[u8; N]>::try_from(bytes.get(at..at + N)?).ok().map(IpAddr::from)
}

impl<'a> Dissected<'a> {
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let (source, destination, mut protocol, mut start, end, mut fragment);
        if bytes.first()? >> 4 == 4 {
            (source, destination) = (address::<4>(bytes, 12)?, address::<4>(bytes, 16)?);
            (protocol, start, end) = (bytes[9], usize::from(bytes[0] & 15) * 4, number(bytes, 2)?);
            fragment = (number(bytes, 6)? % 0x2000 * 8, bytes[6] & 0x20 != 0);
        } else {
            (source, destination) = (address::<16>(bytes, 8)?, address::<16>(bytes, 24)?);
            (protocol, start, end, fragment) = (bytes[6], 40, 40 + number(bytes, 4)?, (0, false));
            while matches!(protocol, 0 | 43 | 44 | 60) && fragment.0 == 0 {
                let extension = bytes.get(start..start + 8)?;
                if protocol == 44 {
                    fragment = (number(extension, 2)? & !7, extension[3] & 1 != 0);
                    start += 8;
                } else {
                    start += 8 + 8 * usize::from(extension[1]);
                }
                protocol = extension[0];
            }
        }
        Some(Self {
            source,
            destination,
            protocol,
            header: bytes.get(..start)?,
            payload: bytes.get(start..end.min(bytes.len()))?,
            fragment_offset: fragment.0,
            more_fragments: fragment.1,
        })
    }

    /// The source and destination with their ports, if the packet has ports.
    pub fn ends(&self) -> Option<(SocketAddr, SocketAddr)> {
        let has_ports = matches!(self.protocol, TCP | UDP | SCTP) && self.fragment_offset == 0;
        let port = |at| u16::try_from(number(self.payload, at).filter(|_| has_ports)?).ok();
        Some(((self.source, port(0)?).into(), (self.destination, port(2)?).into()))
    }

    /// By how much the IP and transport checksums are off: zero in a sound packet, and unchanged by
    /// a sound translation of any packet.
    pub fn checksum_errors(&self) -> (u16, u32) {
        let header = if self.source.is_ipv4() { checksum(self.header) % 0xffff } else { 0 };
        let transport = match self.protocol {
            _ if self.fragment_offset != 0 => 0,
            UDP if number(self.payload, 6) == Some(0) => 0,
            // The CRC of a part says nothing of the whole.
            SCTP if self.more_fragments => 0,
            SCTP => self.payload.get(8..12).map_or(0, |field| {
                let field = u32::from_le_bytes(field.try_into().unwrap());
                let blanked = [&self.payload[..8], &[0; 4], &self.payload[12..]].concat();
                if field == 0 { 0 } else { field ^ crc32c(&blanked) }
            }),
            1 => u32::from(checksum(self.payload) % 0xffff),
            protocol => {
                let sum = transport_checksum(self.source, self.destination, protocol, self.payload);
                u32::from(sum % 0xffff)
            }
        };
        (header, transport)
    }
}
