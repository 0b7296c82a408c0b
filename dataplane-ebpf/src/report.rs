//! Counters, the trace and the debug log.

use aya_log_ebpf::debug;
use weir_abi::{
    Address, FlowKey, Reason, Rewrite, Runtime, STORED_SLOT, TraceEvent, TraceFilter, tick,
};

use crate::{
    maps::{COUNTERS, Lookup, Only, RUNTIME, TRACE, TRACE_FILTER, TRAFFIC},
    sys,
};

#[inline(always)]
pub fn count(counter: Reason) {
    if let Some(total) = COUNTERS.find(&(counter as u32)) {
        *total += 1;
    }
}

#[inline(always)]
pub fn count_stored() {
    if let Some(total) = COUNTERS.find(&STORED_SLOT) {
        *total += 1;
    }
}

#[inline(always)]
pub fn count_packet(traffic_slot: u16, length: u32) {
    if traffic_slot != 0
        && let Some(traffic) = TRAFFIC.find(&traffic_slot.into())
    {
        traffic.packets += 1;
        traffic.bytes += u64::from(length);
    }
}

#[inline(always)]
pub fn count_flow(traffic_slot: u16) {
    count(Reason::FlowOpened);
    if traffic_slot != 0
        && let Some(traffic) = TRAFFIC.find(&traffic_slot.into())
    {
        traffic.flows += 1;
    }
}

/// The verifier removes the body unless the agent logs at debug level.
#[inline(never)]
pub fn log_new_flow(packet: &FlowKey, to: &Rewrite) {
    debug!(
        (),
        "new flow to {:i} port {}: backend {:i} port {}",
        packet.destination.octets,
        packet.destination_port,
        to.destination.octets,
        to.destination_port
    );
}

/// The parts of a [`TraceEvent`] beside its tuples.
pub struct Decision {
    pub service: u64,
    pub ifindex: u32,
    pub length: u32,
    pub hook: u8,
    pub outcome: Reason,
    pub new_flow: bool,
    pub reply: bool,
}

#[inline(always)]
pub fn is_tracing() -> bool {
    RUNTIME.only().trace_until != 0
}

/// Large, so each hook calls it from a function of its own.
#[inline(always)]
pub fn trace(packet: &FlowKey, to: &Rewrite, decision: &Decision) {
    let runtime = RUNTIME.only();
    // A reader that was killed cannot turn tracing off itself.
    if tick::since(runtime.trace_until, sys::now()) > 0 {
        runtime.trace_until = 0;
    } else if admits(TRACE_FILTER.only(), packet, to, decision) {
        emit(runtime, packet, to, decision);
    }
    sys::clear_return_register();
}

#[inline(always)]
fn emit(runtime: &mut Runtime, packet: &FlowKey, to: &Rewrite, decision: &Decision) {
    let Some(mut slot) = TRACE.reserve(0) else {
        runtime.trace_lost = runtime.trace_lost.wrapping_add(1);
        return;
    };
    let time = sys::precise_nanos();
    slot.write(TraceEvent {
        time,
        service: decision.service,
        packet: *packet,
        to: *to,
        ifindex: decision.ifindex,
        length: decision.length,
        hook: decision.hook,
        outcome: decision.outcome as u8,
        new_flow: decision.new_flow.into(),
        reply: decision.reply.into(),
        reserved: 0,
    });
    slot.submit(0);
}

#[inline(always)]
fn admits(filter: &TraceFilter, packet: &FlowKey, to: &Rewrite, decision: &Decision) -> bool {
    let failed = decision.outcome.is_failure();
    let (address, port) = (filter.address, filter.port);
    (filter.service == 0 || filter.service == decision.service)
        && (filter.protocol == 0 || filter.protocol == packet.protocol)
        && (failed || filter.failures_only == 0)
        && (failed || filter.new_flows_only == 0 || decision.new_flow)
        && (port == 0
            || port == packet.source_port
            || port == packet.destination_port
            || !failed && (port == to.source_port || port == to.destination_port))
        && (address == Address::ANY
            || address == packet.source
            || address == packet.destination
            || !failed && (address == to.source || address == to.destination))
}
