//! What the programs note for the operator. No decision depends on it.

use bytemuck::{Pod, Zeroable};

use crate::health::Failure;
use crate::{FlowKey, Reason, tick};

/// A key of `weir_faults`. One of `reason` and `failure` is zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
pub struct FaultKey {
    pub service: u64,
    /// The [`Reason`] for which its packets were dropped.
    pub reason: u32,
    /// The [`Failure`] of its backends.
    pub failure: u32,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum FaultKind {
    Drop(Reason),
    Backend(Failure),
}

impl FaultKey {
    /// `None` for what a later release has counted.
    pub fn kind(&self) -> Option<FaultKind> {
        let failure = Failure::ALL.into_iter().find(|it| *it as u32 == self.failure);
        let reason = Reason::from_index(self.reason.try_into().ok()?).filter(|it| it.is_failure());
        failure.map(FaultKind::Backend).or(reason.map(FaultKind::Drop))
    }
}

/// A value of `weir_faults`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Fault {
    pub count: u64,
    /// The tick of the last.
    pub last: u32,
    pub reserved: u32,
    /// A packet that was dropped in that tick.
    pub packet: FlowKey,
}

/// A value of `weir_timings`: how a backend answers the new flows that are sampled.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Timing {
    /// From a first packet to its answer, smoothed; zero before the first answer.
    pub micros: u32,
    /// The samples since it last answered any new flow.
    pub unanswered: u32,
    /// The tick of the last sample.
    pub sampled: u32,
    pub reserved: u32,
}

impl Timing {
    /// A backend has one flow sampled in this time.
    pub const PERIOD: u32 = tick::SECOND;

    /// Gives the new time a quarter of the weight.
    #[inline]
    pub const fn add(&mut self, micros: u32) {
        let old = if self.micros == 0 { micros } else { self.micros };
        let smoothed = old - old / 4 + micros / 4;
        self.micros = if smoothed == 0 { 1 } else { smoothed };
    }
}

/// The value of `weir_agent`: what only the running agent knows, where no port is needed to ask.
#[repr(C)]
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
pub struct AgentState {
    pub stale_seconds: u64,
    pub unprogrammed_services: u64,
    pub lost_claims: u64,
    pub unbound_ports: u64,
    pub refusing_devices: u64,
    pub reserved: [u64; 11],
    /// Padded with zeroes.
    pub node: [u8; 256],
    /// Its command line after `run`, with a zero after each word; empty if that does not fit.
    pub flags: [u8; 3584],
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_to_answer_starts_at_the_first_and_follows_a_change() {
        let mut timing = Timing::default();
        timing.add(200);
        assert_eq!(timing.micros, 200);
        (0..30).for_each(|_| timing.add(50_000));
        assert!((49_900..=50_003).contains(&timing.micros), "{timing:?}");
        (0..100).for_each(|_| timing.add(u32::MAX));
        (0..100).for_each(|_| timing.add(0));
        assert!((1..4).contains(&timing.micros), "{timing:?}");
    }
}
