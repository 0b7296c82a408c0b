//! Counters, the trace and the debug log.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::HashMap, macros::btf_map};
use aya_log_ebpf::debug;
use weir_abi::{
    FlowKey, Reason, Rewrite, Runtime, STORED_SLOT, TraceEvent, TraceFilter,
    diagnosis::{Fault, FaultKey},
    health::Failure,
    tick,
};

use crate::{
    maps::{COUNTERS, Lookup, Only, RUNTIME, Sparse, TRACE, TRACE_FILTER, TRAFFIC},
    sys::{self, non_null},
};

#[btf_map(name = "weir_faults")]
static FAULTS: Sparse<FaultKey, Fault, 16384> = HashMap::new();

#[inline(always)]
pub fn count(counter: Reason) {
    if let Some(total) = COUNTERS.find(&(counter as u32)) {
        *total += 1;
    }
}

/// Counts a drop for its Service, beside the node's own count.
#[inline(always)]
pub fn count_drop(service: u64, reason: Reason, packet: &FlowKey) {
    weir_count_drop(service, reason as u32, packet);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_count_drop(service: u64, reason: u32, packet: &FlowKey) -> u32 {
    if service != 0
        && let Some(packet) = non_null(packet)
        && let Some(fault) = count_fault(&FaultKey { service, reason, failure: 0 })
        && let now = sys::now()
        && fault.last != now
    {
        (fault.last, fault.packet) = (now, *packet);
    }
    // Hidden, or the function would return nothing, which a global one may not.
    sys::opaque(0) as u32
}

#[inline(always)]
pub fn count_failure(service: u64, failure: Failure, now: u32) {
    if let Some(fault) = count_fault(&FaultKey { service, reason: 0, failure: failure as u32 }) {
        fault.last = now;
    }
}

#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take stack")]
fn count_fault<'run>(key: &FaultKey) -> Option<&'run mut Fault> {
    static NONE: Fault = bytemuck::must_cast([0_u64; 7]);
    let fault = FAULTS.find(key).or_else(|| {
        // Another CPU may be quicker.
        let _ = FAULTS.insert(key, &NONE, BPF_NOEXIST.into());
        FAULTS.find(key)
    })?;
    sys::increment(&mut fault.count);
    Some(fault)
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
    pub tcp_flags: u8,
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
        reserved: decision.tcp_flags.into(),
    });
    slot.submit(0);
}

#[inline(always)]
fn admits(filter: &TraceFilter, packet: &FlowKey, to: &Rewrite, decision: &Decision) -> bool {
    let failed = decision.outcome.is_failure();
    let mut matched = filter.matches(&packet.source, packet.source_port)
        | filter.matches(&packet.destination, packet.destination_port);
    if !failed {
        matched |= filter.matches(&to.source, to.source_port)
            | filter.matches(&to.destination, to.destination_port);
    }
    (filter.service == 0 || filter.service == decision.service)
        && (filter.protocol == 0 || filter.protocol == packet.protocol)
        && (failed || filter.failures_only == 0)
        && (failed || filter.new_flows_only == 0 || decision.new_flow)
        && filter.is_met_by(matched)
}
