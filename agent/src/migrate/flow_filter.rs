//! A set of flows in a fixed amount of memory.

use std::hash::{BuildHasher, RandomState};

use weir_abi::FlowKey;

/// One MiB, of which only the pages that hold a flow are ever touched.
const BITS: usize = 1 << 23;

/// It never forgets a flow, but may claim one that was not added: one in nine while it holds a
/// million. Each filter hashes differently, so the next one errs about other flows.
pub struct FlowFilter {
    bytes: Vec<u8>,
    hasher: RandomState,
    added: usize,
}

impl FlowFilter {
    pub fn new() -> Self {
        Self { bytes: vec![0; BITS / 8], hasher: RandomState::new(), added: 0 }
    }

    pub fn add(&mut self, key: &FlowKey) {
        let (byte, bit) = self.place(key);
        self.bytes[byte] |= bit;
        self.added += 1;
    }

    pub fn may_hold(&self, key: &FlowKey) -> bool {
        let (byte, bit) = self.place(key);
        self.bytes[byte] & bit != 0
    }

    pub fn added(&self) -> usize {
        self.added
    }

    fn place(&self, key: &FlowKey) -> (usize, u8) {
        let index = usize::try_from(self.hasher.hash_one(key) % BITS as u64).unwrap_or_default();
        (index / 8, 1 << (index % 8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_forgets_no_flow_and_two_filters_seldom_share_an_error() {
        let flows = |destination_port| {
            (0..=u16::MAX).map(move |source_port| FlowKey {
                source_port,
                destination_port,
                ..FlowKey::default()
            })
        };
        let filters = [(); 2].map(|()| {
            let mut filter = FlowFilter::new();
            flows(80).for_each(|key| filter.add(&key));
            filter
        });
        let in_both = |key: &FlowKey| filters.iter().all(|filter| filter.may_hold(key));
        assert!(flows(80).all(|key| in_both(&key)));
        // Each errs about 510 times, and both about 4 times.
        assert!(flows(81).filter(in_both).count() < 50);
    }
}
