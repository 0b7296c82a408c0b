//! The keys and values of weir's maps: all that the programs and the agent share.
//!
//! Ports and other numbers are in host order, so that `bpftool` prints them as people write them.
//! No type has implicit padding. These layouts are stored state: changing one needs a new
//! [`LAYOUT_VERSION`] and a migration.
//!
//! The rules that both halves apply are here too, so that each is written once. Hidden items serve
//! only those two halves, and change with them.
#![no_std]

mod address;
mod backend_id;
#[doc(hidden)]
pub mod balancing;
pub mod checksum;
mod compat;
#[doc(hidden)]
pub mod diagnosis;
pub mod digest;
#[doc(hidden)]
pub mod eviction;
mod expiry;
mod flow;
mod forwarding;
#[doc(hidden)]
pub mod health;
pub mod names;
mod node;
#[doc(hidden)]
pub mod offload;
#[doc(hidden)]
pub mod policy;
#[doc(hidden)]
pub mod port_range;
mod prefix;
mod presence;
mod reason;
#[doc(hidden)]
pub mod rendezvous;
mod service;
#[doc(hidden)]
pub mod shares;
mod socket;
#[doc(hidden)]
pub mod tcp;
mod trace;
#[doc(hidden)]
pub mod tunnel;

pub use address::*;
#[doc(hidden)]
pub use backend_id::{BackendId, Load};
pub use compat::{Counter, HINT_COUNT, Hint, Hints, path};
pub use expiry::*;
pub use flow::*;
#[doc(hidden)]
pub use forwarding::*;
pub use node::*;
#[doc(hidden)]
pub use prefix::*;
pub use presence::*;
pub use reason::*;
pub use service::*;
pub use socket::*;
pub use trace::*;

/// The version of the pinned maps' layout.
pub const LAYOUT_VERSION: u32 = 2;

/// Time in the maps is `CLOCK_MONOTONIC_COARSE` in ticks of 2^27 ns (134 ms).
pub mod tick {
    use core::time::Duration;

    const SHIFT: u32 = 27;

    /// A second, rounded up.
    pub const SECOND: u32 = 8;

    #[expect(clippy::cast_possible_truncation, reason = "ticks wrap, after 18 years")]
    pub const fn from_nanos(nanos: u64) -> u32 {
        (nanos >> SHIFT) as u32
    }

    /// Rounds up, and saturates at the longest span that [`since`] can tell.
    pub fn from_duration(duration: Duration) -> u32 {
        let ticks = i32::try_from(duration.as_nanos().div_ceil(1 << SHIFT));
        ticks.unwrap_or(i32::MAX).unsigned_abs()
    }

    pub const fn to_duration(ticks: u32) -> Duration {
        Duration::from_nanos((ticks as u64) << SHIFT)
    }

    /// Ticks from `then` to `now`; zero if another CPU wrote `then` after `now` was read.
    pub const fn since(then: u32, now: u32) -> u32 {
        let elapsed = now.wrapping_sub(then);
        if elapsed.cast_signed() < 0 { 0 } else { elapsed }
    }
}
