//! The presence filter in front of the flow tables, so that traffic that is not weir's costs no
//! lookup.
//!
//! Whoever adds a flow entry first writes the current epoch to its slot. The garbage collector
//! advances the epoch, writes it to the slot of each entry that it keeps, and then zeroes the slots
//! that carry neither this epoch nor the one before.

use bytemuck::{Pod, Zeroable};

const SLOT_BITS: u32 = 19;

/// A zero means that no key with this slot is in that table.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Presence {
    /// For the first segment of `weir_flows`.
    pub confirmed: u8,
    /// For its other segments, and `weir_pending`.
    pub pending: u8,
}

impl Presence {
    /// The slot of a key's [`digest`](crate::FlowKey::digest).
    #[inline]
    pub const fn index(digest: u64) -> usize {
        crate::digest::index(digest, SLOT_BITS)
    }

    /// Whether either table may have the key.
    #[inline]
    pub const fn is_possible(self) -> bool {
        self.confirmed | self.pending != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PresenceFilter {
    pub slots: [Presence; 1 << SLOT_BITS],
}
