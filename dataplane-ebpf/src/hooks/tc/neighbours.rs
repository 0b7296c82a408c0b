//! The programs that keep weir's place among other owners' programs on a tc hook.
//!
//! Any program can end its hook's chain, so only a filter on the device's root qdisc is sure to run
//! last. `weir_defer` takes the place of `weir_egress`, and leaves its work to `weir_deferred` there.

use aya_ebpf::{bindings::TC_ACT_UNSPEC, macros::classifier, programs::TcContext};

use super::chain;
use crate::context::Skb;

/// In `skb->priority`, which means nothing on the way into a pod. `tc_index` will not do: the
/// kernel overwrites it when a program ends the chain.
const DEFERRED: u32 = u32::from_be_bytes(*b"weir");

#[classifier]
fn weir_defer(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    if !skb.bypasses_egress() {
        skb.set_priority(DEFERRED);
    }
    TC_ACT_UNSPEC
}

/// It acts only when asked, so no packet is translated twice, whichever program is on the hook.
#[classifier]
fn weir_deferred(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    if skb.priority() == DEFERRED { chain::egress(skb) } else { TC_ACT_UNSPEC }
}

/// Holds a place on a hook while another program moves.
#[classifier]
fn weir_idle(_: TcContext) -> i32 {
    TC_ACT_UNSPEC
}
