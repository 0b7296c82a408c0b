//! The tc programs. A packet takes the fast path if it can, and the slow path's steps otherwise.

mod chain;
mod failover;
mod fast_path;
mod moved;
mod neighbours;
mod open;
mod probe;
mod scratch;
mod slow_path;
mod step;
mod tracked;
mod translated_socket;
mod tunnel;
mod untracked;

use aya_ebpf::{macros::classifier, programs::TcContext};

use crate::context::Skb;

#[classifier]
fn weir_ingress(context: TcContext) -> i32 {
    chain::ingress(Skb::new(&context))
}

#[classifier]
fn weir_egress(context: TcContext) -> i32 {
    chain::egress(Skb::new(&context))
}

#[classifier]
fn weir_ingress_l3(context: TcContext) -> i32 {
    chain::ingress_l3(Skb::new(&context))
}

#[classifier]
fn weir_egress_l3(context: TcContext) -> i32 {
    chain::egress_l3(Skb::new(&context))
}
