//! Where tc met a packet.

use weir_abi::{protocol, side};

use super::skb::Skb;
use crate::{
    packet::{Packet, TCP_LENGTH, UDP_LENGTH, frame::Frame},
    sys::{self, LOOPBACK},
};

/// Lives on the stack, in whole words, where the verifier sees that the side and the offset are
/// constant and leaves out the other side's code.
pub struct Hook<'a> {
    pub skb: Skb<'a>,
    side: usize,
    /// Where the IP header starts.
    pub network: usize,
}

impl<'a> Hook<'a> {
    #[inline(always)]
    pub fn new(skb: Skb<'a>, side: u8, network: usize) -> Self {
        Self { skb, side: side.into(), network }
    }

    #[inline(always)]
    pub fn side(&self) -> u8 {
        self.side as u8
    }

    #[inline(always)]
    pub fn at_ingress(&self) -> bool {
        self.side == side::INGRESS.into()
    }

    #[inline(always)]
    pub fn is_for_another_device(&self) -> bool {
        self.at_ingress() && self.skb.is_for_another_device()
    }

    /// Whether the frame is between two other hosts, and the node does not route it.
    #[inline(always)]
    pub fn is_only_bridged(&self) -> bool {
        self.network != 0
            && if self.at_ingress() { self.skb.is_bridged_past() } else { self.skb.is_from_guest() }
    }

    /// Only its egress has a hook.
    #[inline(always)]
    pub fn is_loopback(&self) -> bool {
        !self.at_ingress() && self.skb.ifindex() == LOOPBACK
    }

    #[inline(always)]
    pub fn ip_length(&self, packet: &Packet) -> u32 {
        packet.end - self.network as u32
    }

    #[inline(always)]
    pub fn tcp_header_length(&self, packet: &Packet) -> u32 {
        let mut offset = 0_u8;
        let read = self.skb.load(u32::from(packet.transport) + 12, &mut offset);
        read.map_or(TCP_LENGTH as u32, |()| u32::from(offset >> 4) * 4)
    }

    /// The value of a TCP segment's timestamp option; zero if it has none.
    #[inline(never)]
    pub fn tcp_timestamp(&self, packet: &Packet) -> u32 {
        const TIMESTAMP: u8 = 8;
        self.tcp_option::<10>(packet, TIMESTAMP)
            .map_or(0, |(_, [_, _, a, b, c, d, ..])| u32::from_be_bytes([a, b, c, d]))
    }

    /// The place and the bytes of a TCP option of this kind, which is `N` bytes long.
    #[inline(always)]
    pub fn tcp_option<const N: usize>(&self, packet: &Packet, kind: u8) -> Option<(u32, [u8; N])> {
        const END: u8 = 0;
        const PADDING: u8 = 1;
        let start = u32::from(packet.transport);
        let (mut at, end) = (start + TCP_LENGTH as u32, start + self.tcp_header_length(packet));
        // No stack puts more options before those that weir reads.
        for _ in 0..8 {
            let mut option = [0_u8; N];
            if at + N as u32 > end || self.skb.load(at, &mut option).is_none() {
                break;
            }
            at += match option[0] {
                END => break,
                found if found == kind => return Some((at, option)),
                PADDING => 1,
                _ => option[1].into(),
            };
            at = sys::opaque(at as usize) as u32;
        }
        None
    }

    /// Brings the headers into the part of the buffer that can be written directly.
    #[inline(always)]
    pub fn pull_headers(&self, packet: &Packet) -> Option<()> {
        let length = if packet.key.protocol == protocol::TCP { TCP_LENGTH } else { UDP_LENGTH };
        let end = usize::from(packet.transport) + length;
        if self.skb.header::<1>(end - 1).is_some() {
            return Some(());
        }
        self.skb.pull(packet.end.min(end as u32))
    }
}
