//! What the slow path hands from one stage to the next.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use weir_abi::{FlowKey, Reason};

use super::step::Step;
use crate::{
    conntrack::{Connection, Draft, SourcePort},
    forward::{plan::Plan, reject::Quote, route::Route},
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
    pub new_flow: NewFlow,
    pub draft: Draft,
    /// A probe's flow, as the stack sees its requests.
    pub stack_tuple: FlowKey,
    pub outcome: Reason,
    pub layers: Layers,
    pub quote: Quote,
}

impl Scratch {
    #[inline(always)]
    pub fn of_this_cpu<'run>() -> Option<&'run mut Self> {
        SCRATCH.find(&0)
    }

    /// Turns the packet away.
    #[inline(always)]
    pub fn fail(&mut self, reason: Reason) -> Step {
        self.outcome = reason;
        Step::Conclude
    }
}

/// What is known of a flow that is yet to be stored.
#[derive(Clone, Copy)]
pub struct NewFlow {
    pub port: SourcePort,
    /// The device that the replies should go by, or zero.
    pub reply_ifindex: u32,
    /// How many flows have been evicted for it. Another CPU may take the room first.
    pub evictions: u8,
    /// Whether `Connection` holds a finished flow that still has this packet's key.
    pub follows_ended: bool,
    /// Whether the packet is addressed to what its socket was given, and not to the frontend.
    pub from_socket: bool,
}

impl NewFlow {
    #[inline(always)]
    pub fn store_as(&mut self, Plan { snat, reply_ifindex }: Plan) -> Step {
        self.port = if snat { SourcePort::Any } else { SourcePort::Preferred };
        self.reply_ifindex = reply_ifindex;
        Step::Draft
    }
}
