//! The tunnel's packets: IP, UDP, Geneve (RFC 8926) with one option, and an IP packet of the same
//! family. Nodes of different releases exchange them, so nothing here may change its meaning.

use core::hash::Hasher;

use bytemuck::{Pod, Zeroable, must_cast_ref};
use siphasher::sip::SipHasher24;

use super::Key;
use crate::{Address, Flow, checksum, family, protocol};

/// Beside Geneve's own, which some CNIs use.
pub const PORT: u16 = 6082;

/// One of those that IANA leaves to experiments.
const OPTION_CLASS: u16 = 0xff77;
/// In words, without the option's own header.
const OPTION_LENGTH: u8 = 5;
const HOP_LIMIT: u32 = 64;

/// Values of [`Header::kind`]. A node drops one that it does not know.
pub mod kind {
    /// A client's packet, addressed to a backend.
    pub const REQUEST: u8 = 1;
    /// A backend's packet, translated, for the entry node to send on.
    pub const RETURN: u8 = 2;
    /// A copy of a request, which says where its flow is.
    pub const CLAIM: u8 = 3;
    /// A request that comes back, since the node has no such flow.
    pub const UNCLAIMED: u8 = 4;
    /// A first packet that comes back, since the node cannot give it that backend.
    pub const REFUSED: u8 = 5;
    /// From an agent, with nothing inside, addressed to a backend.
    pub const HELLO: u8 = 6;
    pub const WELCOME: u8 = 7;
}

/// Bits of [`Header::flags`].
pub mod flag {
    /// The request may open a flow.
    pub const OPENS: u8 = 1;
    /// The replies are to come back through the tunnel.
    pub const RETURNS: u8 = 1 << 1;
    /// The entry node has an entry for the flow, and needs no claim.
    pub const TRACKED: u8 = 1 << 2;
    /// The entry node has another backend, should this one fail.
    pub const MAY_MOVE: u8 = 1 << 3;
}

/// From the UDP header to the end of the option. Numbers are in network order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Header {
    pub udp: [u16; 4],
    /// Geneve's version, length and flags.
    pub geneve: [u8; 2],
    pub ethertype: u16,
    // These three are Geneve's network identifier.
    pub flags: u8,
    /// How many backends the entry node has tried by their ranks.
    pub tries: u8,
    /// In a claim, the flow's [`state`](crate::state). In a refusal, the backend's failure, if it has failed.
    pub state: u8,
    pub reserved: u8,
    pub class: u16,
    pub kind: u8,
    pub option_length: u8,
    /// The backend's.
    pub port: u16,
    /// The longest packet that the entry node can wrap.
    pub mtu: u16,
    /// The ID of the backend's node.
    pub node: u32,
    /// The least score of the next backend to try. In a hello, any number, which comes back.
    pub floor: u32,
    pub tag: u64,
}

impl Header {
    /// Fills in what tells it from other datagrams.
    #[inline]
    pub const fn mark(&mut self, family: u8) {
        self.geneve = [OPTION_LENGTH + 1, 0];
        self.ethertype = if family == family::IPV4 { 0x0800_u16 } else { 0x86dd }.to_be();
        (self.class, self.option_length) = (OPTION_CLASS.to_be(), OPTION_LENGTH);
    }

    /// What a UDP socket sends or receives of it.
    pub fn payload(&mut self) -> &mut [u8] {
        &mut bytemuck::bytes_of_mut(self)[core::mem::offset_of!(Self, geneve)..]
    }

    #[inline]
    pub const fn is_marked(&self) -> bool {
        self.geneve[0] == OPTION_LENGTH + 1 && self.class == OPTION_CLASS.to_be()
    }

    #[inline]
    pub const fn family(&self) -> u8 {
        if self.ethertype == 0x0800_u16.to_be() { family::IPV4 } else { family::IPV6 }
    }

    #[inline]
    pub const fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub const fn is_greeting(&self) -> bool {
        matches!(self.kind, kind::HELLO | kind::WELCOME)
    }
}

/// The bytes that the tunnel adds to a packet.
#[inline]
pub const fn overhead(family: u8) -> u32 {
    if family == family::IPV4 { 60 } else { 80 }
}

/// The start of the packet inside: a plain IP header and the four bytes after it, or as much of
/// that as it has, and then zeroes.
pub type Inner = [u32; 11];

/// All that is around a packet in the tunnel.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Envelope {
    pub source: Address,
    pub destination: Address,
    pub header: Header,
    /// The outer IP header, once it is sealed.
    pub ip: [u32; 10],
    pub inner: Inner,
    reserved: u32,
}

#[inline]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

impl Envelope {
    /// Makes it a request of this entry's flow. The tries and the floor stay as they are.
    #[inline]
    pub fn address_to_backend(&mut self, flow: &Flow, flags: u8) {
        (self.source, self.destination) = (flow.to.source, flow.to.destination);
        let header = &mut self.header;
        (header.kind, header.state, header.reserved) = (kind::REQUEST, 0, 0);
        header.flags = flags
            | if flow.replies_return() { flag::RETURNS } else { 0 }
            | if flow.may_move() { flag::MAY_MOVE } else { 0 };
        header.port = flow.to.destination_port.to_be();
        header.mtu = u16::try_from(flow.next_hop.mtu).unwrap_or(u16::MAX).to_be();
        header.node = flow.backend_node().to_be();
    }

    /// Makes it the answer to itself.
    #[inline]
    pub const fn turn_back(&mut self, kind: u8) {
        core::mem::swap(&mut self.source, &mut self.destination);
        self.header.kind = kind;
    }

    /// Completes the headers around `length` bytes. `entropy` spreads flows over paths and queues.
    #[inline(always)]
    #[expect(clippy::inline_always, reason = "the programs have no call frame to spare")]
    pub fn seal(&mut self, key: &Key, family: u8, length: u32, entropy: u16) {
        // As in BIG TCP, zero stands for a packet that is yet to be cut into segments.
        let field = |length: u32| u16::try_from(length).unwrap_or(0);
        let datagram = field(length + 40);
        self.header.udp = [0xc000 | entropy, PORT, datagram, 0].map(u16::to_be);
        self.header.mark(family);
        self.header.tag = self.tag(key);
        // The class of service is the inner packet's. Congestion marks would be lost, so ECN is off.
        let first = u32::from_be(self.inner[0]);
        if family == family::IPV4 {
            let [source, destination] = [self.source, self.destination].map(|it| it.words()[3]);
            let start = (0x45 << 24 | first & 0x00fc_0000 | u32::from(field(length + 60))).to_be();
            let dont_fragment = 0x4000_u32.to_be();
            let hops = (HOP_LIMIT << 24 | u32::from(protocol::UDP) << 16).to_be();
            let words = [start, dont_fragment, hops, source, destination];
            let sum = !checksum::fold(words.into_iter().map(u64::from).sum());
            self.ip[..5].copy_from_slice(&words);
            self.ip[2] = hops | u32::from(u16::from_be(sum)).to_be();
        } else {
            self.ip[0] = (6 << 28 | first & 0x0fc0_0000).to_be();
            let rest = u32::from(datagram) << 16 | u32::from(protocol::UDP) << 8 | HOP_LIMIT;
            self.ip[1] = rest.to_be();
            self.ip[2..6].copy_from_slice(&self.source.words());
            self.ip[6..].copy_from_slice(&self.destination.words());
        }
    }

    /// Covers the option, both pairs of addresses, and the inner protocol and ports. It cannot cover
    /// more, since a NIC gives each segment of a large packet a copy of it.
    #[inline(never)]
    pub fn tag(&self, key: &Key) -> u64 {
        let mut hasher = SipHasher24::new_with_keys(key[0], key[1]);
        let mut write = |word: u64| hasher.write_u64(word);
        let ([_, geneve, option, numbers, _], inner): (&[u64; 5], _) =
            (must_cast_ref(&self.header), &self.inner);
        write(*geneve);
        write(*option);
        write(*numbers);
        if self.header.is_greeting() {
            // It passes the sender's stack, which may masquerade it.
        } else if self.header.family() == family::IPV4 {
            write(pair(self.source.words()[3], self.destination.words()[3]));
            write(pair(inner[3], inner[4]));
            let (length, protocol) = (inner[0].to_ne_bytes()[0], inner[2].to_ne_bytes()[1]);
            write(pair(inner[5], u32::from(length) << 8 | u32::from(protocol)));
        } else {
            write(self.source.halves()[0]);
            write(self.source.halves()[1]);
            write(self.destination.halves()[0]);
            write(self.destination.halves()[1]);
            write(pair(inner[2], inner[3]));
            write(pair(inner[4], inner[5]));
            write(pair(inner[6], inner[7]));
            write(pair(inner[8], inner[9]));
            write(pair(inner[10], inner[1].to_ne_bytes()[2].into()));
        }
        hasher.finish()
    }
}
