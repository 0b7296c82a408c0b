//! What the agent knows of its node by prefix: `weir_prefixes`, a trie of several lists.

use bytemuck::{Pod, Zeroable};

use crate::{Address, FlowKey, LocalAddress};

/// Values of [`RangeKey::list`](crate::RangeKey::list) in that trie.
pub mod prefix_list {
    use super::{Address, FlowKey};

    /// Prefixes that a route makes local.
    pub const LOCAL: u64 = 0;

    /// The subnets of a device that has several.
    pub const fn subnets(ifindex: u32) -> u64 {
        1 << 32 | ifindex as u64
    }

    /// The destinations that IPsec policies name for packets from `source`. A protocol or port of
    /// zero is for the policies that name none.
    #[inline]
    pub fn ipsec(source: Address, protocol: u8, destination_port: u16) -> u64 {
        1 << 63 | FlowKey { source, destination_port, protocol, ..FlowKey::default() }.digest()
    }
}

/// Each list uses one field.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Prefix {
    /// First, since the compiler may take its address before the check for null.
    pub local: LocalAddress,
    /// The device's address in this subnet, as octets: a trie does not align its values.
    pub source: [u8; 16],
    /// 1 if the policy forbids clear text, and 0 if it is an exception to a wider one.
    pub protected: u8,
    pub reserved: [u8; 3],
}
