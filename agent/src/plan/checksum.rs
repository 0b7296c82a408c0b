//! The checksum by which a backend set in the map is known to be whole.

use std::hash::{DefaultHasher, Hasher};

use bytemuck::Pod;

/// Checksums add up, so a set's entries can be read in any order.
pub(super) fn entry_checksum(slot: u32, entry: &impl Pod) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write_u32(slot);
    hasher.write(bytemuck::bytes_of(entry));
    hasher.finish()
}

pub(super) fn checksum(entries: &[impl Pod]) -> u64 {
    (0..).zip(entries).map(|(slot, entry)| entry_checksum(slot, entry)).fold(0, u64::wrapping_add)
}
