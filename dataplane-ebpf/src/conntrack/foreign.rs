//! Remembers the tuples of traffic that is not weir's, so that no translation lands on one.
//!
//! A note is a fingerprint in a direct-mapped table: cheap enough to take for every packet. A
//! wrong "yes" costs a flow its source port; a note that was overwritten returns with the flow's
//! next packet.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use weir_abi::digest;

use crate::maps::Only;

#[btf_map(name = "weir_foreign")]
static FOREIGN: Array<Notes, 1> = Array::new();

const NOTE_BITS: u32 = 18;

#[repr(C)]
struct Notes {
    fingerprints: [u32; 1 << NOTE_BITS],
}

#[inline(always)]
fn slot<'run>(digest: u64) -> Option<&'run mut u32> {
    FOREIGN.only().fingerprints.get_mut(digest::index(digest, NOTE_BITS))
}

#[inline(always)]
fn fingerprint(digest: u64) -> u32 {
    (digest >> 14) as u32 | 1
}

#[inline(always)]
pub fn note(digest: u64) {
    // Writing only what differs keeps the cache line shared between CPUs.
    if let Some(slot) = slot(digest)
        && *slot != fingerprint(digest)
    {
        *slot = fingerprint(digest);
    }
}

#[inline(always)]
pub fn is_noted(digest: u64) -> bool {
    slot(digest).is_some_and(|slot| *slot == fingerprint(digest))
}
