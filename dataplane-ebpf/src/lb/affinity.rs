//! `sessionAffinity: ClientIP`. No entry is evicted: a client that finds no room gets a backend by
//! its address.

use aya_ebpf::bindings::BPF_ANY;
use weir_abi::{Affinity, AffinityKey, Backend, FlowKey, Frontend, Reason, Runtime, tick};

use crate::{
    maps::{AFFINITY, Lookup, Only, RUNTIME},
    report, sys,
};

#[inline(always)]
fn key(tuple: &FlowKey, frontend: &Frontend) -> AffinityKey {
    AffinityKey { service_port: frontend.service_port, client: tuple.source }
}

/// Fills in the backend that this client last got, unless that was too long ago.
#[inline(never)]
pub fn recall(tuple: &FlowKey, frontend: &Frontend, backend: &mut Backend) -> bool {
    let Some(affinity) = AFFINITY.find(&key(tuple, frontend)) else { return false };
    *backend = affinity.backend;
    tick::since(affinity.used, sys::now()) <= frontend.affinity_timeout
}

#[inline(never)]
pub fn renew(tuple: &FlowKey, frontend: &Frontend) {
    if let Some(affinity) = AFFINITY.find(&key(tuple, frontend)) {
        (affinity.used, affinity.reserved) = (sys::now(), frontend.affinity_timeout);
    }
}

/// False if there is no room.
#[inline(never)]
pub fn remember(tuple: &FlowKey, frontend: &Frontend, backend: &Backend) -> bool {
    let now = sys::now();
    let affinity = Affinity { backend: *backend, used: now, reserved: frontend.affinity_timeout };
    let stored = AFFINITY.insert(key(tuple, frontend), affinity, BPF_ANY.into()).is_ok();
    if !stored {
        RUNTIME.only().reserved[Runtime::AFFINITY_FULL_AT] = now.max(1);
        report::count(Reason::AffinityFull);
    }
    stored
}

/// Whether a client with no entry may be one that found no room, within the frontend's timeout.
#[inline(always)]
pub fn may_have_been_forgotten(frontend: &Frontend) -> bool {
    let full_at = RUNTIME.only().reserved[Runtime::AFFINITY_FULL_AT];
    frontend.affinity_timeout != 0
        && full_at != 0
        && tick::since(full_at, sys::now()) <= frontend.affinity_timeout
}
