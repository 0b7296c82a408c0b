//! SCTP's chunks as TCP's flags.

use crate::packet::{Packet, tcp_flags};

/// The common header and one chunk's.
pub const SHORTEST: usize = 16;

/// Reads the first five words of the packet. The verification tags stand in for sequence numbers:
/// a client can only echo the tag of an INIT ACK that it has received.
#[inline(always)]
pub fn read_flags(words: &[u32; 5], packet: &mut Packet) {
    const INIT: u8 = 1;
    const INIT_ACK: u8 = 2;
    const ABORT: u8 = 6;
    const SHUTDOWN: u8 = 7;
    const SHUTDOWN_ACK: u8 = 8;
    packet.segment.acknowledgement = words[1];
    packet.segment.sequence = words[4];
    packet.segment.flags = match words[3].to_ne_bytes()[0] {
        INIT => tcp_flags::SYN,
        INIT_ACK => tcp_flags::SYN | tcp_flags::ACK,
        ABORT => tcp_flags::RST,
        SHUTDOWN | SHUTDOWN_ACK => tcp_flags::FIN | tcp_flags::ACK,
        _ => tcp_flags::ACK,
    };
}
