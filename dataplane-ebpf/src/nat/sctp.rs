//! Rewrites SCTP's ports, and its CRC.

use weir_abi::{Reason, Rewrite};

use crate::{
    context::Skb,
    packet::{Packet, shape},
    sys,
};

const COMMON_HEADER: u32 = 12;
const MOST_BUNDLED: usize = 6;
/// A fragmented packet may end a chunk's length past 64 KiB.
const LENGTH_BITS: u32 = 18;
const CHECKSUM_OFFSET: u32 = 8;
/// Castagnoli's polynomial. In all numbers here the highest bit stands for x^0.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const X_TO_THE_8: u32 = 1 << 23;

/// Multiplies two polynomials, modulo the CRC's. It is global, so the verifier checks it once.
#[unsafe(export_name = "crc_multiply")]
#[inline(never)]
extern "C" fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    for _ in 0..32 {
        // Masks instead of branches: one path for the verifier.
        product ^= right & sys::opaque((left.cast_signed() >> 31).cast_unsigned() as usize) as u32;
        left <<= 1;
        right = right >> 1 ^ POLYNOMIAL & sys::opaque((right & 1).wrapping_neg() as usize) as u32;
    }
    product
}

/// What `change` becomes when `length` bytes follow it, one bit of `length` a step.
#[unsafe(export_name = "crc_shift")]
#[inline(never)]
extern "C" fn shift(mut change: u32, length: u32) -> u32 {
    let mut power = X_TO_THE_8;
    for bit in 0..LENGTH_BITS {
        if length >> bit & 1 != 0 {
            change = multiply(change, power);
        }
        power = multiply(power, power);
    }
    change
}

/// Where a fragmented packet ends, or zero if its first fragment does not tell. SCTP leaves to
/// IP only a chunk that has outgrown the path, and bundles nothing after such a chunk.
#[inline(never)]
fn end_of_cut_chunk(skb: Skb, packet: &Packet) -> u32 {
    let mut end = u32::from(packet.transport) + COMMON_HEADER;
    for _ in 0..MOST_BUNDLED {
        let mut length = 0_u16;
        if end + 4 > packet.end || skb.load(end + 2, &mut length).is_none() {
            break;
        }
        end += (u32::from(u16::from_be(length)) + 3) & !3;
        if end > packet.end {
            return end;
        }
    }
    0
}

/// Writes the ports. A CRC is linear, so it changes by the CRC of the flipped bits followed by
/// as many zeroes as the packet has further bytes.
#[inline(never)]
pub fn rewrite_ports(skb: Skb, packet: &Packet, to: &Rewrite) -> Result<(), Reason> {
    let word = |source: u16, destination: u16| -> u32 {
        bytemuck::must_cast([source.to_be(), destination.to_be()])
    };
    let ports = word(to.source_port, to.destination_port);
    let change = u32::from_le(ports ^ word(packet.key.source_port, packet.key.destination_port));
    if change == 0 {
        return Ok(());
    }
    let start = u32::from(packet.transport);
    let end = if packet.shape == shape::WHOLE { packet.end } else { end_of_cut_chunk(skb, packet) };
    if end == 0 {
        return Err(Reason::FragmentedSctp);
    }
    let mut crc = 0_u32;
    skb.load(start + CHECKSUM_OFFSET, &mut crc).ok_or(Reason::RewriteFailed)?;
    // Zero is `CHECKSUM_PARTIAL`: the NIC will compute it.
    if crc != 0 {
        crc ^= shift(change, end - start).to_le();
    }
    let stored = skb.store(start + CHECKSUM_OFFSET, &crc);
    stored.and_then(|()| skb.store(start, &ports)).ok_or(Reason::RewriteFailed)
}
