//! Weights for the algorithms that do not hash, by the alias method (Walker; Vose).
//!
//! The algorithm picks a slot as if all weighed the same. A toss then keeps that slot, or passes the
//! flow to the slot's alias. So a choice costs one lookup, at any size of the set.

use bytemuck::{Pod, Zeroable, must_cast_mut, must_cast_ref};

use crate::rendezvous::Seeds;

/// A set's first elements of `weir_seeds` each hold the shares of so many slots, and no seeds.
pub const PER_RUN: u32 = 10;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Share {
    /// How many of 2^32 tosses keep the slot. A slot that keeps all is its own alias.
    pub kept: u32,
    pub alias: u32,
    pub weight: u32,
    pub reserved: u32,
}

impl Share {
    #[inline]
    pub const fn settle(&self, slot: u32, toss: u32) -> u32 {
        if toss < self.kept { slot } else { self.alias }
    }

    /// A toss for a slot's `round`th turn. In any run of rounds, the slot is kept as often as its
    /// share says, to within one.
    #[inline]
    pub const fn toss_in(&self, round: u32) -> u32 {
        round.wrapping_mul(self.kept)
    }
}

impl Seeds {
    #[inline]
    pub const fn shares(&self) -> &[Share; PER_RUN as usize] {
        must_cast_ref(&self.seeds)
    }

    pub fn shares_mut(&mut self) -> &mut [Share; PER_RUN as usize] {
        must_cast_mut(&mut self.seeds)
    }
}
