//! When a backend is suspect, ejected, on trial, and back.
//!
//! A failure proves little by itself: a policy may block that client, or its address be forged. So it
//! only makes the backend suspect. An ejection needs a second opinion, and a backend that answers
//! nobody.

use bytemuck::{Pod, Zeroable};

use crate::{BackendId, protocol, tick};

/// An ejected backend gets one flow in this time, as a trial.
pub const TRIAL_PERIOD: u32 = 3 * tick::SECOND;
/// A client avoids a backend that has failed it for longer, so that others get the trial.
pub const SHUNNED_FOR: u32 = TRIAL_PERIOD + 2;
/// A record with no failure or trial in this time is void.
pub const LIFETIME: u32 = 56 * tick::SECOND;
/// No client sends its SYN again sooner; a copy that does come is the network's.
pub const SHORTEST_RETRY: u32 = 3;
/// A backend that has left every SYN unanswered for so long is suspect.
pub const PATIENCE: u32 = tick::SECOND - 2;
/// A backend that has answered within this time is not ejected.
const TRUSTED_FOR: u32 = 2 * tick::SECOND - 2;

#[repr(u8)]
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Failure {
    /// An RST or an ICMP error says that nothing listens on the port.
    Refuses = 1,
    Silent = 2,
    /// An ICMP error says that the host cannot be reached.
    Unreachable = 3,
}

impl Failure {
    pub const ALL: [Self; 3] = [Self::Refuses, Self::Silent, Self::Unreachable];

    #[inline]
    pub const fn from_number(number: u8) -> Self {
        match number {
            1 => Self::Refuses,
            3 => Self::Unreachable,
            _ => Self::Silent,
        }
    }

    /// From an ICMP error's type and code.
    #[inline]
    pub const fn of_error(is_ipv4: bool, [kind, code]: [u8; 2]) -> Option<Self> {
        match (is_ipv4, kind, code) {
            (true, 3, 2 | 3) | (false, 1, 4) => Some(Self::Refuses),
            // The packet was too big.
            (true, 3, 4) => None,
            (true, 3, _) | (false, 1, _) => Some(Self::Unreachable),
            _ => None,
        }
    }

    /// The name in metrics and JSON.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Refuses => "refuses",
            Self::Silent => "silent",
            Self::Unreachable => "unreachable",
        }
    }

    /// A refusal concerns one port. A host that does not answer on one is avoided on all.
    #[inline]
    pub const fn concerns_host(self) -> bool {
        !matches!(self, Self::Refuses)
    }
}

/// A value of `weir_health`. Times are ticks, and zero for none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Health {
    /// Its first failure since its last answer.
    pub suspected: u32,
    /// Its last failure or trial.
    pub touched: u32,
    pub answered: u32,
    /// While it is ejected: when it gets its next trial.
    pub next_trial: u32,
    /// The digest of a client that it has failed since its last answer, and that another backend served.
    pub witness: u32,
    pub failures: u32,
    pub ejections: u32,
    /// These three are of the last failure.
    pub port: u16,
    pub protocol: u8,
    pub failure: u8,
    /// 1 if the last trial has drawn no failure.
    pub on_trial: u32,
    pub reserved: u32,
}

impl Health {
    pub const fn failure(&self) -> Failure {
        Failure::from_number(self.failure)
    }

    #[inline]
    pub const fn is_void(&self, now: u32) -> bool {
        tick::since(self.touched, now) > LIFETIME
    }

    #[inline]
    pub const fn is_suspect(&self, now: u32) -> bool {
        self.suspected != 0 && !self.is_void(now)
    }

    #[inline]
    pub const fn is_ejected(&self, now: u32) -> bool {
        self.next_trial != 0 && !self.is_void(now)
    }

    /// Whether new flows must go elsewhere.
    #[inline]
    pub const fn bars(&self, now: u32) -> bool {
        self.next_trial != 0 && tick::since(now, self.next_trial) > 0
    }

    #[inline]
    pub const fn fail(&mut self, failure: Failure, port: u16, protocol: u8, now: u32) {
        if !self.is_suspect(now) {
            (self.suspected, self.next_trial, self.witness) = (stamp(now), 0, 0);
        }
        (self.touched, self.on_trial, self.failures) = (now, 0, self.failures.wrapping_add(1));
        (self.failure, self.port, self.protocol) = (failure as u8, port, protocol);
    }

    #[inline]
    pub const fn answer(&mut self, now: u32) {
        (self.suspected, self.next_trial, self.witness) = (0, 0, 0);
        self.answered = stamp(now);
    }

    /// Notes a new flow, which is a trial if one is due.
    #[inline]
    pub const fn admit(&mut self, now: u32) {
        if !self.is_ejected(now) || self.bars(now) {
            return;
        }
        if self.protocol == protocol::UDP && self.on_trial != 0 {
            // A backend need not answer a datagram, so it is enough that no error came.
            self.answer(now);
        } else {
            (self.next_trial, self.touched) = (stamp(now.wrapping_add(TRIAL_PERIOD)), now);
            self.on_trial = 1;
        }
    }

    /// Notes that a client which it had failed has completed that handshake elsewhere. The second
    /// such client ejects it, once the agent has had time for a probe.
    #[inline]
    pub const fn testify(&mut self, client: u32, now: u32) {
        if self.witness == 0 {
            self.witness = client;
        } else if self.witness != client && tick::since(self.suspected, now) >= PATIENCE {
            self.eject(now);
        }
    }

    /// Does nothing to a backend that has answered lately.
    #[inline]
    pub const fn eject(&mut self, now: u32) {
        let is_trusted = self.answered != 0 && tick::since(self.answered, now) < TRUSTED_FOR;
        if self.is_suspect(now) && self.next_trial == 0 && !is_trusted {
            (self.next_trial, self.on_trial) = (stamp(now.wrapping_add(TRIAL_PERIOD)), 0);
            self.ejections = self.ejections.wrapping_add(1);
        }
    }
}

/// A tick that cannot be taken for none.
#[inline]
pub const fn stamp(tick: u32) -> u32 {
    if tick == 0 { 1 } else { tick }
}

/// A value of `weir_stalls`, for the request key of a connection whose backend owes an acknowledgement.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Stall {
    pub backend: BackendId,
    pub since: u32,
    /// The sequence number at which it is stuck.
    pub sequence: u32,
    /// Set by the agent once the backend has left. The next segment that is stuck there is reset.
    pub is_doomed: u32,
    pub reserved: u32,
}

impl Stall {
    /// By then a client has sent its segment four times.
    pub const PATIENCE: u32 = 2 * tick::SECOND;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{TCP, UDP};

    const START: u32 = 1000;

    fn suspect(protocol: u8) -> Health {
        let mut health = Health::default();
        health.fail(Failure::Refuses, 80, protocol, START);
        health
    }

    fn ejected(protocol: u8) -> Health {
        let mut health = suspect(protocol);
        health.eject(START);
        health
    }

    #[test]
    fn one_client_ejects_nothing_however_often_it_fails_and_a_second_does() {
        let mut health = suspect(TCP);
        for now in START..START + 1000 {
            health.fail(Failure::Silent, 80, TCP, now);
            health.testify(7, now);
            assert!(!health.bars(now));
        }
        health.testify(8, START + 1000);
        assert!(health.bars(START + 1000));
        assert_eq!(health.ejections, 1);
    }

    #[test]
    fn a_backend_that_answers_somebody_is_never_ejected() {
        let mut health = suspect(TCP);
        for now in START..START + 1000 {
            if now % tick::SECOND == 0 {
                health.answer(now);
            }
            health.fail(Failure::Silent, 80, TCP, now);
            health.testify(now, now);
            health.eject(now);
        }
        assert_eq!(health.ejections, 0);
    }

    #[test]
    fn an_ejected_backend_gets_one_flow_in_each_period_until_it_answers() {
        let mut health = ejected(TCP);
        let mut admitted = 0;
        for now in START..=START + 100 * TRIAL_PERIOD {
            if !health.bars(now) {
                admitted += 1;
                health.admit(now);
            }
        }
        assert_eq!(admitted, 100);
        let now = START + 100 * TRIAL_PERIOD;
        health.answer(now);
        assert!(!health.is_ejected(now) && !health.bars(now));
    }

    #[test]
    fn a_datagram_that_draws_no_error_ends_an_ejection() {
        for fails_again in [false, true] {
            let (mut health, trial) = (ejected(UDP), START + TRIAL_PERIOD);
            health.admit(trial);
            if fails_again {
                health.fail(Failure::Refuses, 80, UDP, trial);
            }
            health.admit(trial + TRIAL_PERIOD);
            assert_eq!(health.is_ejected(trial + TRIAL_PERIOD), fails_again);
        }
    }

    #[test]
    fn an_old_ejection_counts_for_nothing() {
        let (mut health, later) = (ejected(TCP), START + LIFETIME + 1);
        assert!(!health.is_ejected(later));
        health.fail(Failure::Silent, 80, TCP, later);
        assert!(health.is_suspect(later) && !health.is_ejected(later));
    }
}
