//! Lists the connections whose backend owes an acknowledgement. Only the agent knows whether that
//! backend has left.

use aya_ebpf::{bindings::BPF_ANY, btf_maps::HashMap, macros::btf_map};
use weir_abi::{
    BackendId, Flow, FlowKey, Runtime,
    health::{Stall, stamp},
};

use crate::maps::{Lookup, Only, RUNTIME, Sparse};

#[btf_map(name = "weir_stalls")]
static STALLS: Sparse<FlowKey, Stall, 16384> = HashMap::new();

/// Notes that the connection is stuck at `sequence`. True if it is to be reset.
#[inline(never)]
pub fn note(key: &FlowKey, request: &Flow, sequence: u32, now: u32) -> bool {
    if let Some(known) = STALLS.find(key).filter(|known| known.sequence == sequence) {
        return known.is_doomed != 0;
    }
    let backend = BackendId::of_flow(key, request);
    let stall = Stall { backend, since: now, sequence, is_doomed: 0, reserved: 0 };
    // With no room, a later segment tries again.
    let _ = STALLS.insert(key, stall, BPF_ANY.into());
    RUNTIME.only().reserved[Runtime::TROUBLE_AT] = stamp(now);
    false
}
