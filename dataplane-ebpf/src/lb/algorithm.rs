//! Which slot of a set of `count` backends a new flow gets.

use weir_abi::FlowKey;

use crate::sys;

/// As kube-proxy's iptables and nftables modes choose.
#[inline(always)]
pub fn random(count: u32) -> u32 {
    sys::random_below(count)
}

/// The same slot for as long as the count stays the same.
#[inline(always)]
pub fn by_source(tuple: &FlowKey, count: u32) -> u32 {
    (((tuple.source_digest() >> 32) * u64::from(count)) >> 32) as u32
}
