//! When a flow has expired. The programs, the garbage collector and the commands all ask here.

use bytemuck::{Pod, Zeroable};

use crate::{Flow, protocol, state, tick};

/// How long a flow may be idle in both directions, in ticks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Timeouts {
    pub opening: u32,
    pub established: u32,
    pub half_closed: u32,
    pub closed: u32,
    pub reset: u32,
    pub udp: u32,
    pub udp_stream: u32,
}

impl Timeouts {
    #[inline]
    pub const fn of(&self, protocol: u8, state: u8) -> u32 {
        match (protocol, state) {
            (_, state::MOVED) => 0,
            (protocol::UDP, state::ESTABLISHED) => self.udp_stream,
            (protocol::UDP, _) => self.udp,
            (_, state::ESTABLISHED) => self.established,
            (_, state::HALF_CLOSED) => self.half_closed,
            (_, state::CLOSED) => self.closed,
            (_, state::RESET) => self.reset,
            _ => self.opening,
        }
    }

    /// Whether this direction has had a packet lately enough to keep its flow alive.
    #[inline]
    pub const fn keeps_alive(&self, protocol: u8, entry: &Flow, now: u32) -> bool {
        entry.state != state::MOVED
            && tick::since(entry.seen, now) <= self.of(protocol, entry.state)
    }

    /// Whether neither of a flow's two entries keeps it alive.
    #[inline]
    pub const fn has_expired(&self, protocol: u8, entry: &Flow, peer: &Flow, now: u32) -> bool {
        !self.keeps_alive(protocol, entry, now) && !self.keeps_alive(protocol, peer, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{SCTP, TCP, UDP};

    const TIMEOUTS: Timeouts = Timeouts {
        opening: 10,
        established: 20,
        half_closed: 30,
        closed: 40,
        reset: 50,
        udp: 60,
        udp_stream: 70,
    };

    fn entry(state: u8, seen: u32) -> Flow {
        Flow { seen, state, ..Flow::default() }
    }

    #[test]
    fn an_entry_lasts_exactly_the_timeout_of_its_state_also_when_the_clock_wraps() {
        for (protocol, state, timeout) in [
            (TCP, state::OPENING, 10),
            (TCP, state::REPLIED, 10),
            (TCP, state::ESTABLISHED, 20),
            (SCTP, state::ESTABLISHED, 20),
            (TCP, state::HALF_CLOSED, 30),
            (TCP, state::CLOSED, 40),
            (TCP, state::RESET, 50),
            (UDP, state::OPENING, 60),
            (UDP, state::REPLIED, 60),
            (UDP, state::ESTABLISHED, 70),
        ] {
            for seen in [0, 1000, u32::MAX - 3] {
                let alive = |idle: u32| {
                    TIMEOUTS.keeps_alive(protocol, &entry(state, seen), seen.wrapping_add(idle))
                };
                assert!(alive(timeout) && !alive(timeout + 1), "{protocol} in state {state}");
            }
        }
    }

    #[test]
    fn either_direction_keeps_a_flow_alive() {
        let [old, recent] = [0, 90].map(|seen| entry(state::ESTABLISHED, seen));
        assert!(!TIMEOUTS.has_expired(TCP, &old, &recent, 100));
        assert!(!TIMEOUTS.has_expired(TCP, &recent, &old, 100));
        assert!(TIMEOUTS.has_expired(TCP, &old, &old, 100));
    }

    #[test]
    fn a_packet_after_the_clock_was_read_counts_as_recent() {
        assert!(TIMEOUTS.keeps_alive(TCP, &entry(state::OPENING, 101), 100));
    }

    #[test]
    fn a_tombstone_keeps_nothing_alive() {
        assert!(!TIMEOUTS.keeps_alive(TCP, &entry(state::MOVED, 100), 100));
    }
}
