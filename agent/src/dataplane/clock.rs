//! The programs' clock.

use nix::time::{ClockId, clock_gettime};
use weir_abi::tick;

/// The time on the programs' clock, in [`tick`]s.
pub fn now() -> u32 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).expect("Linux has this clock");
    let nanos = std::time::Duration::from(time).as_nanos();
    tick::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
}
