//! A cheap hash of a flow key, for the tables in front of the hash maps.
//!
//! The lowest two bits are the key's side and direction, and the others are the same for all four
//! keys of one connection. So a packet finds all that concerns it, at each hook and on the way back,
//! in one cache line.

pub use crate::compat::digest::*;
use crate::{Address, FlowKey};

const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
const SIDE_AND_DIRECTION: u64 = 0b11;

const fn mix(a: u64, b: u64) -> u64 {
    let product = (a ^ b).wrapping_mul(ODD);
    product ^ (product >> 32)
}

const fn of_endpoint(address: Address, port: u16) -> u64 {
    let [network, host] = address.halves();
    mix(mix(network, ODD) ^ port as u64, host)
}

#[doc(hidden)]
#[inline]
pub const fn of_address(address: &Address) -> u64 {
    of_endpoint(*address, 0).wrapping_mul(ODD)
}

/// One digest of two, of which the first is well mixed.
#[doc(hidden)]
#[inline]
pub const fn combine(digest: u64, other: u64) -> u64 {
    mix(digest, other).wrapping_mul(ODD)
}

impl FlowKey {
    #[inline]
    pub const fn digest(&self) -> u64 {
        let source = of_endpoint(self.source, self.source_port);
        let destination = of_endpoint(self.destination, self.destination_port);
        let connection = mix(source.wrapping_add(destination), self.protocol as u64);
        let direction = (source > destination) as u64;
        connection.wrapping_mul(ODD) & !SIDE_AND_DIRECTION | direction << 1 | self.side as u64 & 1
    }
}

/// The digest of the reply to a packet, on its way back through the same device.
#[inline]
pub const fn of_reply(digest: u64) -> u64 {
    digest ^ SIDE_AND_DIRECTION
}

/// The digest of the reply to a packet, on the same side.
#[doc(hidden)]
#[inline]
pub const fn of_reverse(digest: u64) -> u64 {
    digest ^ 0b10
}

/// The digest of the same packet on the other side.
#[doc(hidden)]
#[inline]
pub const fn of_other_side(digest: u64) -> u64 {
    digest ^ 0b01
}

/// A digest's place in a table of 2 to the power of `bits` slots.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "a table's index fits")]
pub const fn index(digest: u64, bits: u32) -> usize {
    (digest >> (64 - bits) & !SIDE_AND_DIRECTION | digest & SIDE_AND_DIRECTION) as usize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{protocol, side};

    /// Clients of one network with neighbouring ports, as a balancer's are.
    fn keys() -> impl Iterator<Item = FlowKey> {
        let address = |number: u32| Address::from_ipv4_word(number.to_be());
        (0..64).flat_map(move |client| {
            (0..64).map(move |port| FlowKey {
                source: address(0x0a00_0000 + client),
                destination: address(0x0a00_0100),
                source_port: 32768 + port,
                destination_port: 80,
                protocol: protocol::TCP,
                ..FlowKey::default()
            })
        })
    }

    #[test]
    fn the_four_keys_of_a_connection_have_four_adjacent_slots() {
        for key in keys() {
            let reply = key.reversed(side::EGRESS);
            assert_eq!(reply.digest(), of_reply(key.digest()));
            assert_eq!(key.reversed(key.side).digest(), of_reverse(key.digest()));
            let all = [key, reply, key.reversed(side::INGRESS), reply.reversed(side::EGRESS)];
            let mut slots = all.map(|key| index(key.digest(), 19));
            slots.sort_unstable();
            assert_eq!(slots, [0, 1, 2, 3].map(|slot| slots[0] / 4 * 4 + slot));
        }
    }

    #[test]
    fn similar_connections_are_spread_as_by_chance() {
        let mut used = [false; 4096];
        keys().for_each(|key| used[index(key.digest(), 14) / 4] = true);
        // Chance fills 63% of as many slots as there are keys.
        let filled = used.iter().filter(|used| **used).count();
        assert!(filled > used.len() * 60 / 100, "{filled}");
    }
}
