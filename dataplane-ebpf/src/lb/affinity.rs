//! `sessionAffinity: ClientIP`.

use aya_ebpf::bindings::BPF_ANY;
use weir_abi::{Affinity, AffinityKey, Backend, FlowKey, Frontend, tick};

use crate::{
    maps::{AFFINITY, Lookup},
    sys,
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
        affinity.used = sys::now();
    }
}

#[inline(never)]
pub fn remember(tuple: &FlowKey, frontend: &Frontend, backend: &Backend) {
    let affinity = Affinity { backend: *backend, used: sys::now(), reserved: 0 };
    // An LRU makes room; should it fail, the client only gets another backend next time.
    let _ = AFFINITY.insert(key(tuple, frontend), affinity, BPF_ANY.into());
}
