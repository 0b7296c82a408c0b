//! The turns of `round-robin`, and the open flows of `least-connections`. All CPUs share each count.
//!
//! Only a FIN, an RST or a move takes a flow off its count here. The garbage collector counts again,
//! which covers the flows that expire or are evicted.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::HashMap, macros::btf_map};
use weir_abi::{BackendId, Flow, FlowKey, Frontend, Load};

use super::signs;
use crate::{
    clock,
    maps::{Lookup, Sparse},
    sys,
};

#[btf_map(name = "weir_loads")]
static LOADS: Sparse<BackendId, Load, 65536> = HashMap::new();

/// Returns the count before; `first` if there was none, or is no room for one.
#[inline(always)]
fn raise(key: &BackendId, first: impl Fn() -> u32) -> u32 {
    let mut found = LOADS.find(key);
    if found.is_none() {
        // Another CPU may be quicker.
        let _ = LOADS.insert(key, Load { count: first(), used: 0 }, BPF_NOEXIST.into());
        found = LOADS.find(key);
    }
    let Some(load) = found else { return first() };
    load.used = clock::now();
    sys::fetch_add(&mut load.count, 1)
}

/// Each node starts elsewhere, so that the first backend does not get every node's first flow.
#[inline(always)]
pub fn take_turn(frontend: &Frontend, local: bool) -> u32 {
    raise(&Load::turns_of(frontend, local), || sys::random() >> 8)
}

#[inline(always)]
pub fn open_flows(backend: &BackendId) -> u32 {
    LOADS.find(backend).map_or(0, |load| load.open_flows())
}

#[inline(always)]
pub fn add_flow(backend: &BackendId) {
    signs::of_service(backend.service).counts_flows = 1;
    raise(backend, || 0);
}

/// For either entry of a flow that has just ceased to count.
#[inline(never)]
pub fn remove_flow(key: &FlowKey, flow: &Flow) {
    if signs::of_service(flow.service).counts_flows != 0
        && let Some(load) = LOADS.find(&BackendId::of_flow(key, flow))
        && load.open_flows() != 0
    {
        sys::fetch_add(&mut load.count, u32::MAX);
    }
    sys::clear_return_register();
}
