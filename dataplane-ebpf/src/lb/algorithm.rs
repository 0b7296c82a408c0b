//! Which slot of a set of `count` backends a new flow gets.

use crate::sys;

/// As kube-proxy's iptables and nftables modes choose.
#[inline(always)]
pub fn random(count: u32) -> u32 {
    sys::random_below(count)
}
