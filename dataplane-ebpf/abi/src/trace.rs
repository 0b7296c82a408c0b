use bytemuck::{Pod, Zeroable};

use crate::{Address, FlowKey, Rewrite};

/// Values of [`TraceEvent::hook`].
pub mod hook {
    pub const INGRESS: u8 = 0;
    pub const EGRESS: u8 = 1;
    pub const XDP: u8 = 2;
    pub const SOCKET: u8 = 3;
}

/// Which events the programs report. A zero field matches all; the others must all match.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct TraceFilter {
    pub service: u64,
    /// Either address, before or after the rewrite.
    pub address: Address,
    /// Either port, before or after the rewrite.
    pub port: u16,
    pub protocol: u8,
    /// 1 for drops and refusals only.
    pub failures_only: u8,
    /// 1 to leave out the later packets of flows that are forwarded.
    pub new_flows_only: u8,
    /// How many of the address's last bits are ignored; then 1 if it must go with the port.
    pub reserved: [u8; 3],
}

#[doc(hidden)]
impl TraceFilter {
    /// Lets the address stand for a network.
    pub const fn ignore_bits(&mut self, count: u8) {
        self.reserved[0] = count;
    }

    /// Has the address and the port match at the same end of a packet.
    pub const fn join_address_and_port(&mut self) {
        self.reserved[1] = 1;
    }

    /// What one end of a packet matches, for [`Self::is_met_by`]. It has no branch, so that the
    /// verifier does not follow each combination of four ends.
    #[inline]
    pub fn matches(&self, address: &Address, port: u16) -> u8 {
        let bits = u32::from(self.reserved[0]);
        let ([high, low], [own_high, own_low]) = (address.halves(), self.address.halves());
        let differs = u64::from_be(high ^ own_high).unbounded_shr(bits.saturating_sub(64))
            | u64::from_be(low ^ own_low).unbounded_shr(bits);
        let (address, port) = (is_zero(differs), is_zero((port ^ self.port).into()));
        address | port << 1 | (address & port) << 2
    }

    /// `matched` is the union of what the packet's ends match.
    #[inline]
    pub fn is_met_by(&self, matched: u8) -> bool {
        let has_address = self.address != Address::ANY || self.reserved[0] != 0;
        let needed = u8::from(has_address) | u8::from(self.port != 0) << 1 | self.reserved[1] << 2;
        matched & needed == needed
    }
}

#[inline]
fn is_zero(number: u64) -> u8 {
    (core::hint::black_box(!number & number.wrapping_sub(1)) >> 63) as u8
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct TraceEvent {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// Zero if no Service is known.
    pub service: u64,
    pub packet: FlowKey,
    /// Holds only if the outcome is not a failure.
    pub to: Rewrite,
    /// Zero in a socket.
    pub ifindex: u32,
    pub length: u32,
    pub hook: u8,
    /// A [`Reason`](crate::Reason).
    pub outcome: u8,
    /// 1 if the packet opened its flow.
    pub new_flow: u8,
    /// 1 if the packet is the backend's.
    pub reply: u8,
    /// A TCP segment's FIN, SYN, RST and ACK, as the bits of its header.
    pub reserved: u32,
}

#[cfg(test)]
mod tests {
    use core::net::IpAddr;

    use super::*;

    fn admits(filter: &TraceFilter, ends: [(&str, u16); 2]) -> bool {
        let matched =
            ends.map(|(ip, port)| filter.matches(&ip.parse::<IpAddr>().unwrap().into(), port));
        filter.is_met_by(matched[0] | matched[1])
    }

    #[test]
    fn a_network_holds_the_addresses_that_differ_only_in_its_last_bits() {
        let network = 0x2001_0db8_5555_5555_aaaa_aaaa_aaaa_aaaa_u128;
        let address = |bits: u128| Address { octets: bits.to_be_bytes() };
        for (ignored, flipped) in (0..=128).flat_map(|bits| (0..128).map(move |bit| (bits, bit))) {
            let mut filter = TraceFilter { address: address(network), ..TraceFilter::default() };
            filter.ignore_bits(ignored);
            let matched = filter.matches(&address(network ^ 1 << flipped), 80);
            assert_eq!(filter.is_met_by(matched), flipped < ignored, "{ignored} {flipped}");
        }
    }

    #[test]
    fn a_joined_address_and_port_match_only_at_one_end() {
        let address = "10.0.0.1".parse::<IpAddr>().unwrap().into();
        let mut filter = TraceFilter { address, port: 80, ..TraceFilter::default() };
        let apart = [("10.0.0.1", 81), ("10.0.0.2", 80)];
        assert!(admits(&TraceFilter::default(), apart) && admits(&filter, apart));
        filter.join_address_and_port();
        assert!(!admits(&filter, apart) && admits(&filter, [("10.0.0.2", 81), ("10.0.0.1", 80)]));
    }
}
