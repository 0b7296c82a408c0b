//! The checksum by which a backend set in the map is known to be whole.

use std::hash::{DefaultHasher, Hasher};

use weir_abi::Backend;

/// Checksums add up, so a set's entries can be read in any order.
pub(super) fn entry_checksum(slot: u32, backend: &Backend) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write_u32(slot);
    hasher.write(bytemuck::bytes_of(backend));
    hasher.finish()
}

pub(super) fn checksum(backends: &[Backend]) -> u64 {
    (0..)
        .zip(backends)
        .map(|(slot, backend)| entry_checksum(slot, backend))
        .fold(0, u64::wrapping_add)
}
