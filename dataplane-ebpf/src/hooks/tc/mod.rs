//! The tc programs. A packet takes the fast path if it can, and the slow path otherwise.

mod fast_path;
mod scratch;
mod slow_path;
mod tracked;
mod untracked;

use aya_ebpf::{bindings::TC_ACT_UNSPEC, macros::classifier, programs::TcContext};
use weir_abi::side::{EGRESS, INGRESS};

use crate::{
    context::{Hook, Skb},
    packet::ETHERNET_LENGTH,
};

#[classifier]
fn weir_ingress(context: TcContext) -> i32 {
    run::<INGRESS, ETHERNET_LENGTH>(&context)
}

#[classifier]
fn weir_egress(context: TcContext) -> i32 {
    run::<EGRESS, ETHERNET_LENGTH>(&context)
}

#[classifier]
fn weir_ingress_l3(context: TcContext) -> i32 {
    run::<INGRESS, 0>(&context)
}

#[classifier]
fn weir_egress_l3(context: TcContext) -> i32 {
    run::<EGRESS, 0>(&context)
}

#[inline(always)]
fn run<const SIDE: u8, const NETWORK: usize>(context: &TcContext) -> i32 {
    let (skb, at_ingress) = (Skb::new(context), SIDE == INGRESS);
    let translated = if at_ingress { skb.take_ingress_bypass() } else { skb.bypasses_egress() };
    // A tagged frame meets the hook of its VLAN's own device.
    if translated || skb.is_tagged() || at_ingress && skb.is_multicast() {
        return TC_ACT_UNSPEC;
    }
    match fast_path::run::<SIDE, NETWORK>(skb) {
        fast_path::UNFINISHED => slow_path::run(&Hook::new(skb, SIDE, NETWORK)),
        action => action,
    }
}
