//! What the slow path hands from one stage to the next.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use weir_abi::Counter;

use crate::{
    conntrack::{Connection, Draft},
    forward::{reject::Quote, route::Route},
    lb::Selection,
    maps::Lookup,
    packet::{Layers, Packet},
};

#[btf_map(name = "weir_work")]
static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();

/// What does not fit on the stack. Nothing in it outlasts a packet, and a hook is never interrupted
/// by another on its CPU. Only the hooks see all of it.
#[repr(C)]
pub struct Scratch {
    pub packet: Packet,
    pub connection: Connection,
    pub route: Route,
    pub selection: Selection,
    pub draft: Draft,
    pub layers: Layers,
    pub quote: Quote,
}

impl Scratch {
    #[inline(always)]
    pub fn of_this_cpu<'run>() -> Option<&'run mut Self> {
        SCRATCH.find(&0)
    }
}

#[derive(Clone, Copy)]
pub enum Verdict {
    /// Not weir's, and unchanged.
    Pass,
    /// Lives on as copies.
    Replaced,
    /// As `Connection::flow` says.
    Forward,
    Failed(Counter),
}
