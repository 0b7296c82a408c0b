//! Writes a translation into headers. The transport checksum is the caller's: at tc, only the kernel
//! knows whether it is full or `CHECKSUM_PARTIAL`.

use weir_abi::{Rewrite, checksum, family};

use crate::packet::{IPV4_LENGTH, IPV6_LENGTH, frame::Frame};

/// Writes the addresses, and takes `hops` (0 or 1) off the hop limit.
#[inline(always)]
pub fn addresses(
    frame: impl Frame,
    network: usize,
    family: u8,
    to: &Rewrite,
    hops: u8,
) -> Option<()> {
    if family == family::IPV4 {
        let ip = frame.header::<IPV4_LENGTH>(network)?;
        ip.set::<u8, 8>(ip.get::<u8, 8>().wrapping_sub(hops));
        let ttl_delta = !u16::from_ne_bytes([hops, 0]);
        let delta = u64::from(to.address_delta) + u64::from(ttl_delta);
        ip.set::<u16, 10>(checksum::adjust(ip.get::<u16, 10>(), delta));
        ip.set::<u32, 12>(to.source.words()[3]);
        ip.set::<u32, 16>(to.destination.words()[3]);
    } else {
        let ip = frame.header::<IPV6_LENGTH>(network)?;
        ip.set::<u8, 7>(ip.get::<u8, 7>().wrapping_sub(hops));
        ip.set_addresses(&to.source, &to.destination);
    }
    Some(())
}

#[inline(always)]
pub fn ports(frame: impl Frame, transport: usize, to: &Rewrite) -> Option<()> {
    let header = frame.header::<4>(transport)?;
    header.set::<u16, 0>(to.source_port.to_be());
    header.set::<u16, 2>(to.destination_port.to_be());
    Some(())
}

/// Updates a full TCP or UDP checksum at `offset`. A UDP checksum of zero means none.
#[inline(always)]
pub fn full_checksum(frame: impl Frame, offset: usize, udp: bool, delta: u64) -> Option<()> {
    let field = frame.header::<2>(offset)?;
    let old = field.get::<u16, 0>();
    if !udp || old != 0 {
        let new = checksum::adjust(old, delta);
        field.set::<u16, 0>(if udp && new == 0 { 0xffff } else { new });
    }
    Some(())
}
