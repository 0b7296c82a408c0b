//! Rate limits on what a stranger's packets can make the node send or keep.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};

use crate::{
    maps::{CONFIG, Lookup, Only},
    sys,
};

#[btf_map(name = "weir_answers")]
static ALLOWANCES: PerCpuArray<Allowance, 3> = PerCpuArray::new();

/// About 30,000 a second.
const SEEKS_PER_TICK: u32 = 4096;
/// About 2,000 a second.
const HOLDS_PER_TICK: u32 = 256;

/// What one CPU has sent in one tick.
#[repr(C)]
struct Allowance {
    tick: u32,
    used: u32,
}

/// For an RST or an ICMP error.
#[inline(always)]
pub fn take_answer() -> bool {
    take(0, CONFIG.only().answers_per_tick)
}

/// For a packet that is offered to one more backend's node.
#[inline(always)]
pub fn take_seek() -> bool {
    take(1, SEEKS_PER_TICK)
}

/// For an entry that waits for the late answer of a backend whose flow has moved.
#[inline(always)]
pub fn take_hold() -> bool {
    take(2, HOLDS_PER_TICK)
}

#[inline(always)]
fn take(purpose: u32, per_tick: u32) -> bool {
    let Some(allowance) = ALLOWANCES.find(&purpose) else { return false };
    let tick = sys::now();
    if allowance.tick != tick {
        *allowance = Allowance { tick, used: 0 };
    }
    allowance.used = allowance.used.saturating_add(1);
    allowance.used <= per_tick
}
