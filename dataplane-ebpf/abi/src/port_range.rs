//! A range of ports is one frontend, whatever its width.
//!
//! Its *level* is that of the smallest aligned block of 2^level ports that holds it, and its key
//! names that block's middle. Ranges that do not overlap have different keys, so a port is found by
//! one lookup for each level that its address uses.

use core::ops::RangeInclusive;

use crate::{Address, Frontend, FrontendKey, PortUse, digest};

pub const LEVELS: u32 = 17;
/// The element of `weir_ports` that says whether the node has ever had a range.
pub const ANY_RANGE: u32 = 0;

/// The element of `weir_ports` that tells of this address's ranges. Others may share it.
#[inline]
pub const fn index(address: &Address) -> u32 {
    (digest::of_address(address) >> 48) as u32
}

#[doc(hidden)]
impl FrontendKey {
    /// The key of a range of this level that holds `port`, at the same address.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "a block's middle is a port")]
    pub const fn at_level(&self, port: u16, level: u32) -> Self {
        let middle = (port as u32) >> level << level | 1 << level >> 1;
        Self { port: middle as u16, reserved: level.wrapping_add(1), ..*self }
    }

    pub const fn of_range(&self, ports: &RangeInclusive<u16>) -> Self {
        let (first, last) = (*ports.start(), *ports.end());
        self.at_level(first, u16::BITS - (first ^ last).leading_zeros())
    }

    #[inline]
    pub const fn is_range(&self) -> bool {
        self.reserved != 0
    }
}

#[doc(hidden)]
impl Frontend {
    #[inline]
    pub const fn ports(&self) -> RangeInclusive<u16> {
        let [_, _, _, a, b, c, d] = self.reserved;
        if self.key.is_range() {
            u16::from_le_bytes([a, b])..=u16::from_le_bytes([c, d])
        } else {
            self.key.port..=self.key.port
        }
    }

    /// Makes it a range's. Its backends and members then have the port zero.
    pub const fn set_ports(&mut self, ports: &RangeInclusive<u16>) {
        self.key = self.key.of_range(ports);
        [self.reserved[3], self.reserved[4]] = ports.start().to_le_bytes();
        [self.reserved[5], self.reserved[6]] = ports.end().to_le_bytes();
    }
}

/// These describe the addresses whose [`index`] is the element's, not its port. Like its other flags,
/// they are never cleared.
#[doc(hidden)]
impl PortUse {
    /// A bit for each level.
    #[inline]
    pub const fn range_levels(&self) -> u32 {
        u32::from_le_bytes([self.reserved[2], self.reserved[3], self.reserved[4], 0])
    }

    #[inline]
    pub const fn has_tunnelled_range(&self) -> bool {
        self.reserved[5] != 0
    }

    pub fn add_range(&mut self, range: &Frontend) {
        let levels = self.range_levels() | 1 << range.key.reserved.saturating_sub(1).min(LEVELS);
        [self.reserved[2], self.reserved[3], self.reserved[4], _] = levels.to_le_bytes();
        self.reserved[5] |= u8::from(range.balancing().tunnels());
    }

    /// Of the element [`ANY_RANGE`].
    #[inline]
    pub const fn announces_ranges(&self) -> bool {
        self.reserved[1] != 0
    }

    pub const fn announce_ranges(&mut self) {
        self.reserved[1] = 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_port_of_a_range_leads_to_its_key_which_names_one_of_them() {
        let edges = [1, 2, 3, 4, 255, 256, 257, 10_000, 20_000, 32_767, 32_768, 65_534, 65_535];
        for ports in edges.iter().flat_map(|&first| edges.map(|last| first..=last)) {
            let mut range = Frontend::default();
            if ports.is_empty() {
                continue;
            }
            range.set_ports(&ports);
            let (key, mut flags) = (range.key, PortUse::default());
            flags.add_range(&range);
            let level = flags.range_levels().trailing_zeros();
            assert!(level < LEVELS && ports.contains(&key.port), "{ports:?}");
            assert!(ports.clone().all(|port| key.at_level(port, level) == key), "{ports:?}");
            assert_eq!(range.ports(), ports);
        }
    }
}
