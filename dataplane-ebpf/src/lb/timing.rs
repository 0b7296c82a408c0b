//! How long each backend takes to answer. One new flow in a second is timed, and the others cost no
//! lookup.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::LruHashMap, macros::btf_map};
use weir_abi::{BackendId, Flow, FlowKey, diagnosis::Timing, tick};

use super::signs;
use crate::{
    clock,
    maps::Lookup,
    sys::{self, non_null},
};

#[btf_map(name = "weir_timings")]
static TIMINGS: LruHashMap<BackendId, Timing, 4096> = LruHashMap::new();

#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take stack")]
pub fn note_opening(backend: &BackendId, client_port: u16) {
    static NEW: Timing = bytemuck::must_cast([0_u32; 4]);
    let (digest, now) = (backend.digest(), clock::now());
    let sample = signs::sample(digest);
    if sample.tick != 0 && tick::since(sample.tick, now) < Timing::PERIOD {
        return;
    }
    (sample.fingerprint, sample.tick) = (signs::fingerprint(digest), now);
    (sample.client_port, sample.is_heard) = (client_port, 0);
    if TIMINGS.find(backend).is_none() {
        let _ = TIMINGS.insert(backend, &NEW, BPF_NOEXIST.into());
    }
    if let Some(timing) = TIMINGS.find(backend) {
        (timing.unanswered, timing.sampled) = (timing.unanswered.wrapping_add(1), now);
    }
    sample.started = micros();
}

/// For either entry of a flow that has just had its first answer.
#[inline(always)]
pub fn note_answer(key: &FlowKey, flow: &Flow) {
    weir_time_answer(key, flow);
}

/// Global, so that the verifier checks it once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_time_answer(key: &FlowKey, flow: &Flow) -> u32 {
    let (Some(key), Some(flow)) = (non_null(key), non_null(flow)) else { return 0 };
    let backend = BackendId::of_flow(key, flow);
    let digest = backend.digest();
    let sample = signs::sample(digest);
    let client_port = if flow.reply == 0 { key.source_port } else { flow.to.destination_port };
    let is_timed = sample.client_port == client_port;
    if sample.fingerprint == signs::fingerprint(digest)
        && (is_timed || sample.is_heard == 0)
        && let Some(timing) = TIMINGS.find(&backend)
    {
        (sample.is_heard, timing.unanswered) = (1, 0);
        if is_timed {
            timing.add(micros().wrapping_sub(sample.started));
            sample.fingerprint = 0;
        }
    }
    // Hidden, or the function would return nothing, which a global one may not.
    sys::opaque(0) as u32
}

#[inline(always)]
fn micros() -> u32 {
    (sys::precise_nanos() / 1000) as u32
}
