//! What the slow path hands from one stage to the next.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use weir_abi::{FlowKey, Reason, tunnel::Envelope};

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
    pub observation: Observation,
    pub passage: Passage,
    pub envelope: Envelope,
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

    /// The same for a packet that has no flow.
    #[inline(always)]
    pub fn fail_untracked(&mut self, service: u64, reason: Reason) -> Step {
        let Connection { flow, opened, .. } = &mut self.connection;
        (flow.service, flow.reply, *opened) = (service, 0, false);
        self.fail(reason)
    }
}

/// What a packet of a Service's flow tells of its backend.
#[derive(Clone, Copy)]
pub struct Observation {
    pub sign: Sign,
    /// The flow's, after the packet.
    pub state: u8,
    /// How far the backend has acknowledged.
    pub acknowledged: u32,
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    None,
    /// It has changed the flow's state.
    State,
    /// It is an ICMP error about a request.
    Error,
    /// It repeats a SYN that the backend has refused or ignored.
    Retry,
    /// It is a datagram of a flow that gets no answer.
    Unanswered,
    /// The backend owes an acknowledgement.
    Stalled,
}

/// What the tunnel has to do with the packet in hand.
#[derive(Clone, Copy)]
pub struct Passage {
    /// The kind of envelope that it has come out of; zero for none.
    pub arrival: u8,
    /// The same, until it is parsed again.
    pub unwrapped: u8,
    pub errand: Errand,
    pub exit: Exit,
}

/// Why a flow is routed to its backend's node.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq)]
pub enum Errand {
    /// The packet opens it.
    Open,
    /// The packet goes where a recent one went.
    Repeat,
    /// That node may have it.
    Ask,
    /// That node has claimed it.
    Store,
    /// Its entry is due for a check.
    Renew,
}

/// Where a packet goes once it is translated.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    /// Its flow has no part in the tunnel, or that is yet to be seen.
    Usual,
    Stack,
    Tunnel,
    /// And a copy straight to the client.
    Both,
}

/// What is known of a flow that is yet to be stored.
#[derive(Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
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
    /// Whether the selection has its backend already.
    pub is_chosen: bool,
    /// Whether the flow has just been taken from a backend that failed it.
    pub has_moved: bool,
}

impl NewFlow {
    #[inline(always)]
    pub fn store_as(&mut self, Plan { snat, reply_ifindex }: Plan) -> Step {
        self.port = if snat { SourcePort::Any } else { SourcePort::Preferred };
        self.reply_ifindex = reply_ifindex;
        Step::Draft
    }
}
