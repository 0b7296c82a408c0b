//! Which flow makes room for a new one when the flow table is full.

use crate::{Flow, Forwarding, Reason, protocol, state, tick};

/// How many flows are looked at before the new one is refused.
pub const ATTEMPTS: u32 = 48;
/// Before this attempt, a flow that has had its answer is spared.
const ATTEMPTS_ON_UNANSWERED: u32 = 24;

/// Why the flow with this request entry may be evicted, at the `attempt`th look. The later the
/// attempt, the younger the flow may be.
#[inline]
pub const fn reason(protocol: u8, request: &Flow, attempt: u32, now: u32) -> Option<Reason> {
    let least_age = if attempt < 16 { (16 * tick::SECOND) >> (attempt / 2) } else { 0 };
    match (protocol, request.state) {
        (protocol::UDP, state::REPLIED) if attempt < ATTEMPTS_ON_UNANSWERED => None,
        (protocol::UDP, state::REPLIED) => Some(Reason::EvictedAnsweredOnce),
        (_, state::CLOSED | state::RESET) => Some(Reason::EvictedFinished),
        (_, state::OPENING | state::REPLIED) if tick::since(request.seen, now) >= least_age => {
            Some(Reason::EvictedUnanswered)
        }
        _ if attempt >= ATTEMPTS_ON_UNANSWERED && is_idle_in_tunnel(request, now) => {
            Some(Reason::EvictedIdleTunnel)
        }
        _ => None,
    }
}

/// An entry node may never see a connection end, and its backend's node keeps the flow in any case.
#[inline]
pub const fn is_idle_in_tunnel(request: &Flow, now: u32) -> bool {
    matches!(request.forwarding(), Forwarding::IntoTunnel)
        && tick::since(request.seen, now) >= 60 * tick::SECOND
}

/// A flow's place among the `slots` of `weir_evictable`.
#[inline]
pub const fn slot(request: &Flow, slots: u32) -> u32 {
    ((request.check as u64 * slots as u64) >> 32) as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{TCP, UDP};

    fn first_attempt(protocol: u8, state: u8, seconds: u32) -> Option<u32> {
        let flow = Flow { state, ..Flow::default() };
        (0..ATTEMPTS).find(|at| reason(protocol, &flow, *at, seconds * tick::SECOND).is_some())
    }

    #[test]
    fn old_unanswered_flows_go_before_young_ones_and_those_before_answered_ones() {
        let order = [
            first_attempt(TCP, state::CLOSED, 0),
            first_attempt(UDP, state::OPENING, 5),
            first_attempt(TCP, state::REPLIED, 1),
            first_attempt(UDP, state::OPENING, 0),
            first_attempt(UDP, state::REPLIED, 20),
        ];
        assert!(order[0].is_some() && order.is_sorted_by(|a, b| a < b), "{order:?}");
    }

    #[test]
    fn an_established_flow_is_never_evicted() {
        for (protocol, state) in
            [(TCP, state::ESTABLISHED), (TCP, state::HALF_CLOSED), (UDP, state::ESTABLISHED)]
        {
            assert_eq!(first_attempt(protocol, state, 1000), None);
        }
    }
}
