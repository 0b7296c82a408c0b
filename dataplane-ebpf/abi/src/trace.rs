use bytemuck::{Pod, Zeroable};

use crate::{Address, FlowKey, Rewrite};

/// Values of [`TraceEvent::hook`].
pub mod hook {
    pub const INGRESS: u8 = 0;
    pub const EGRESS: u8 = 1;
    pub const XDP: u8 = 2;
    pub const SOCKET: u8 = 3;
}

/// Which events the programs report. A zero field matches all; the others must all match.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct TraceFilter {
    pub service: u64,
    /// Either address, before or after the rewrite.
    pub address: Address,
    /// Either port, before or after the rewrite.
    pub port: u16,
    pub protocol: u8,
    /// 1 for drops and refusals only.
    pub failures_only: u8,
    /// 1 to leave out the later packets of flows that are forwarded.
    pub new_flows_only: u8,
    pub reserved: [u8; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct TraceEvent {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// Zero if no Service is known.
    pub service: u64,
    pub packet: FlowKey,
    /// Holds only if the outcome is not a failure.
    pub to: Rewrite,
    /// Zero in a socket.
    pub ifindex: u32,
    pub length: u32,
    pub hook: u8,
    /// A [`Reason`](crate::Reason).
    pub outcome: u8,
    /// 1 if the packet opened its flow.
    pub new_flow: u8,
    /// 1 if the packet is the backend's.
    pub reply: u8,
    pub reserved: u32,
}
