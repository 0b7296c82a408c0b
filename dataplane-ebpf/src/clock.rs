//! The time for packets that must not pay for a helper call.

use aya_ebpf::helpers::generated::bpf_jiffies64;

use crate::{
    maps::{Only, RUNTIME},
    sys,
};

/// The verifier turns `bpf_jiffies64` into a plain load, and the coarse clock stands still between
/// jiffies, so one reading serves them all.
#[inline(always)]
pub fn now() -> u32 {
    let runtime = RUNTIME.only();
    // SAFETY: the helper takes no argument.
    let jiffies = unsafe { bpf_jiffies64() } as u32;
    let mut reading = sys::read_once(&runtime.clock);
    if reading as u32 != jiffies {
        core::hint::cold_path();
        reading = u64::from(sys::now()) << 32 | u64::from(jiffies);
        runtime.clock = reading;
    }
    (reading >> 32) as u32
}
