//! The tunnel between a flow's *entry node*, which the client's packets reach, and its backend's node.
//!
//! Only the backend's node follows the flow. The entry node stores an entry once that node has
//! claimed the flow, and can lose it: it then tries the backends in the order of their ranks.

mod wire;

use bytemuck::{Pod, Zeroable, must_cast};
pub use wire::*;

use crate::{Address, Backend, Flow, Forwarding, NextHop, PortUse};

/// Of SipHash-2-4.
pub type Key = [u64; 2];

/// The only value of `weir_tunnel`.
#[repr(C)]
#[derive(Clone, Copy, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Settings {
    /// A key stays in its place while it is in use, so that no program sees it half written.
    pub keys: [Key; 2],
    /// This node's ID.
    pub node: u32,
    /// The place of the key that tags what is sent.
    pub sending: u8,
    /// How many keys there are. A lone one is the sending key.
    pub key_count: u8,
    pub reserved: [u8; 2],
}

impl Settings {
    #[inline]
    pub const fn is_on(&self) -> bool {
        self.key_count != 0
    }

    #[inline]
    pub const fn sending_key(&self) -> &Key {
        if self.sending == 0 { &self.keys[0] } else { &self.keys[1] }
    }

    #[inline]
    pub const fn other_key(&self) -> Option<&Key> {
        match (self.key_count, self.sending) {
            (0 | 1, _) => None,
            (_, 0) => Some(&self.keys[1]),
            _ => Some(&self.keys[0]),
        }
    }

    #[inline]
    pub fn accepts(&self, envelope: &Envelope) -> bool {
        let fits = |key| envelope.tag(key) == envelope.header.tag;
        self.is_on() && (fits(self.sending_key()) || self.other_key().is_some_and(fits))
    }
}

/// A key of `weir_nodes`: a node that answers in the tunnel, in one family.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct Peer {
    pub node: u32,
    pub family: u32,
}

#[doc(hidden)]
impl Backend {
    /// The ID of its node. Zero if that is not known, or its Service has neither the tunnel nor affinity.
    #[inline]
    pub const fn node(&self) -> u32 {
        let [_, node @ ..] = self.reserved;
        u32::from_le_bytes(node)
    }

    #[inline]
    pub const fn set_node(&mut self, node: u32) {
        let [a, b, c, d] = node.to_le_bytes();
        self.reserved = [0, a, b, c, d];
    }
}

#[doc(hidden)]
impl PortUse {
    /// Whether a frontend on this port uses the tunnel, or once did.
    #[inline]
    pub const fn is_tunnelled(&self) -> bool {
        self.reserved[0] != 0
    }

    pub const fn set_tunnelled(&mut self) {
        self.reserved[0] = 1;
    }
}

// In `Flow::finished`.
const RETURNS: u8 = 1;
const AWAITS_CLAIM: u8 = 1 << 1;

/// An entry of [`Forwarding::IntoTunnel`] has no peer, and translates nothing. `to` holds the outer
/// addresses and the backend's port, and the next hop's MTU is what the tunnel leaves.
#[doc(hidden)]
impl Flow {
    #[inline]
    pub const fn send_into_tunnel(&mut self, backend: &Backend, returns: bool) {
        self.set_forwarding(Forwarding::IntoTunnel);
        (self.to.destination, self.to.destination_port) = (backend.address, backend.port);
        self.handshake = backend.node();
        self.finished = self.finished & !RETURNS | if returns { RETURNS } else { 0 };
    }

    /// Whether it was stored for its first packet, and its backend's node has yet to claim it.
    #[inline]
    pub const fn awaits_claim(&self) -> bool {
        self.finished & AWAITS_CLAIM != 0
    }

    #[inline]
    pub const fn set_awaits_claim(&mut self, awaits: bool) {
        self.finished = self.finished & !AWAITS_CLAIM | if awaits { AWAITS_CLAIM } else { 0 };
    }

    /// The sequence number of the last segment that was checked, or of the SYN until the claim.
    #[inline]
    pub const fn last_sequence(&self) -> u32 {
        self.reserved
    }

    #[inline]
    pub const fn set_last_sequence(&mut self, sequence: u32) {
        self.reserved = sequence;
    }

    #[inline]
    pub const fn backend_node(&self) -> u32 {
        self.handshake
    }

    /// Whether the replies come back through the tunnel.
    #[inline]
    pub const fn replies_return(&self) -> bool {
        self.finished & RETURNS != 0
    }

    /// Whether its requests may as well come out of the tunnel: they reach the backend with the
    /// client's address.
    #[inline]
    pub const fn may_come_from_tunnel(&self) -> bool {
        self.reply == 0
            && (self.is_translated_once() || matches!(self.forwarding(), Forwarding::FromTunnel))
    }
}

/// In the place of the next hop, in a reply entry of [`Forwarding::FromTunnel`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct EntryNode {
    pub address: Address,
    /// The longest packet that it can send through the tunnel.
    pub mtu: u32,
    /// Where a next hop has its reach and its flags, which stay zero.
    pub reserved: [u8; 3],
    /// 1 if the replies go back to it.
    pub returns: u8,
}

impl From<NextHop> for EntryNode {
    #[inline]
    fn from(hop: NextHop) -> Self {
        must_cast(hop)
    }
}

impl From<EntryNode> for NextHop {
    #[inline]
    fn from(node: EntryNode) -> Self {
        must_cast(node)
    }
}
