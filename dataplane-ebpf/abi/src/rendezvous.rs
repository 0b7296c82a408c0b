//! The consistent hash: weighted rendezvous hashing (Thaler and Ravishankar; Schindelhauer and
//! Schomaker).
//!
//! Each backend scores each flow, and the lowest score wins. So a backend that leaves moves only its
//! own flows. The scores also rank the others, which is the order in which a node looks for a flow
//! that began under another set.
//!
//! Nodes of different releases must choose alike: nothing that is computed here may ever change.

use bytemuck::{Pod, Zeroable};

use crate::{Address, FlowKey};

/// As many as keep an element of `weir_seeds` within 256 bytes.
pub const RUN: usize = 40;

/// The seeds of some consecutive slots of a set, which have one weight. A set's runs have the keys
/// of its first backends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
pub struct Seeds {
    pub first_slot: u32,
    /// Below 2^24. Zero for spare backends, which get no new flow but may hold open ones.
    pub weight: u32,
    pub length: u8,
    /// 1 in the set's last run.
    pub last: u8,
    /// 1 if the set's weights, zero aside, are not all the same.
    pub uneven: u8,
    pub reserved: [u8; 5],
    pub seeds: [u32; RUN],
}

/// The finalizer of `SplitMix64`.
#[inline]
const fn mix(state: u64, word: u64) -> u64 {
    let mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

#[inline]
const fn mix_address(state: u64, address: &Address) -> u64 {
    let [network, host] = address.halves();
    mix(mix(state, u64::from_be(network)), u64::from_be(host))
}

#[inline]
pub const fn hash_of_source(flow: &FlowKey) -> u64 {
    mix_address(0, &flow.source)
}

#[inline]
pub const fn hash_of_tuple(flow: &FlowKey) -> u64 {
    let ports = (flow.source_port as u64) << 16 | flow.destination_port as u64;
    mix(mix_address(hash_of_source(flow), &flow.destination), ports << 8 | flow.protocol as u64)
}

/// Who takes part.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Field {
    /// Those that take new flows, by their weights.
    Weighted,
    /// The same, all alike.
    Active,
    /// The spare ones too, all alike.
    All,
}

/// A backend's score, above its slot. The least is the best.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Rank(pub u64);

#[expect(clippy::cast_possible_truncation, reason = "these are its halves")]
impl Rank {
    pub const NONE: Self = Self(u64::MAX);

    #[inline]
    pub const fn score(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline]
    pub const fn slot(self) -> u32 {
        self.0 as u32
    }
}

/// The search for the best backend of one flow, a run at a time.
#[derive(Clone, Copy, Debug)]
pub struct Contest {
    hash: u64,
    pub best: Rank,
    /// The best's [`exponential`] score, where weights count.
    cost: u64,
    weight: u32,
    floor: u32,
    field: Field,
}

impl Contest {
    /// Backends that score below `floor` are left out. All that changes starts from `zero`, whose
    /// value the programs must hide from the verifier.
    #[inline]
    pub const fn new(hash: u64, field: Field, floor: u32, zero: u32) -> Self {
        let cost = zero as u64;
        Self { hash, best: Rank(!(cost << 32 | cost)), cost, weight: zero, floor, field }
    }

    #[inline]
    pub fn enter(&mut self, run: &Seeds) {
        // Hidden, or the compiler would keep what it reads here on the stack, which is short.
        if core::hint::black_box(run).uneven == 0 && !self.has_rival_in(run) {
            return;
        }
        let (rank, weight) = (self.best_of(run), run.weight);
        if rank == Rank::NONE || weight == 0 && self.field != Field::All {
            return;
        }
        let is_weighed = self.field == Field::Weighted && run.uneven != 0;
        let cost = if is_weighed { exponential(rank.score()) } else { 0 };
        // Each cost is to be divided by its weight.
        let (own, best) =
            (cost.wrapping_mul(self.weight.into()), self.cost.wrapping_mul(weight.into()));
        if own < best || own == best && rank < self.best {
            (self.best, self.cost, self.weight) = (rank, cost, weight);
        }
    }

    /// A score below the floor wraps, and so is more than any other.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "the hash has two halves")]
    const fn score_above_floor(&self, seed: u32) -> u32 {
        let (mask, factor) = (self.hash as u32, (self.hash >> 32) as u32 | 1);
        (seed ^ mask).wrapping_mul(factor).wrapping_sub(self.floor)
    }

    /// Most runs of a large set have none, and the processor predicts every branch of finding that out.
    #[inline]
    fn has_rival_in(&self, run: &Seeds) -> bool {
        let best = self.best.score().wrapping_sub(self.floor);
        let is_rival = |seed: &u32| self.score_above_floor(*seed) <= best;
        run.seeds.as_chunks::<8>().0.iter().any(|seeds| seeds.iter().any(is_rival))
    }

    #[inline]
    fn best_of(&self, run: &Seeds) -> Rank {
        // No bound or constant may depend on the branch, or Linux 6.1 verifies each of its paths.
        let (mut least, mut winner, mut slot) = (!self.floor, u32::MAX, run.first_slot);
        for seed in run.seeds.iter().take(run.length.into()) {
            let above_floor = self.score_above_floor(*seed);
            if above_floor <= least {
                (least, winner) = (above_floor, slot);
            }
            slot = slot.wrapping_add(1);
        }
        // With no winner, this is `Rank::NONE`.
        Rank(u64::from(least.wrapping_add(self.floor)) << 32 | u64::from(winner))
    }
}

/// Turns a uniform score into an exponential one: -log2(1 - score / 2^32), with 32 bits of fraction.
/// Of such numbers divided by weights, each is the least in proportion to its weight.
#[inline(always)]
#[expect(clippy::inline_always, reason = "the programs have no call frame to spare")]
fn exponential(score: u32) -> u64 {
    // Made to lie in [1, 2), with 31 bits of fraction. There are no branches for a verifier to follow.
    let (mut number, mut whole) = (u64::from(!score | 1), 1);
    for bits in [16, 8, 4, 2, 1] {
        // Hidden, or the compiler would make a comparison of it.
        let shift = (core::hint::black_box((number >> (32 - bits)).wrapping_sub(1)) >> 63) * bits;
        (number, whole) = (number << shift, whole + shift);
    }
    let mut fraction = 0;
    // Unrolled, it would need a deep stack.
    for _ in 0..core::hint::black_box(32_u64) {
        let square = number.wrapping_mul(number) >> 31;
        let bit = square >> 32;
        (number, fraction) = (square >> bit, fraction << 1 | bit);
    }
    (whole << 32).wrapping_sub(fraction)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logarithm_is_right_to_eight_places() {
        for (score, expected) in [
            (0, 0.0),
            (1 << 30, 0.415_037_499),
            (1 << 31, 1.0),
            (0xe666_6666, core::f64::consts::LOG2_10),
            (u32::MAX, 32.0),
        ] {
            let found = f64::from(u32::try_from(exponential(score) >> 6).unwrap()) / 67_108_864.0;
            assert!((-3e-8..3e-8).contains(&(found - expected)), "{score}: {found}");
        }
    }
}
