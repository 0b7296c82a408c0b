//! Which slot of its set a new flow gets. The large parts are global functions, which the verifier
//! checks once.

use weir_abi::{
    BackendKey, FlowKey, Frontend,
    balancing::Algorithm,
    digest,
    rendezvous::Rank,
    shares::{PER_RUN, Share},
};

use super::{affinity, hash, load, selection::Selection, signs};
use crate::{
    maps,
    sys::{self, non_null, non_null_mut},
};

/// `least-connections` looks at each backend of a set of up to this size. Of a larger one it compares
/// the next in turn with the last winner: load balancing with memory (Mitzenmacher, Prabhakar and Shah).
const MOST_COMPARED: u32 = 16;

/// The next choice after `last`, which is [`Rank::NONE`] for the first. Only a hash gives it a score.
#[inline(always)]
pub fn draw(
    tuple: &FlowKey,
    selection: &mut Selection,
    local: impl Fn() -> bool,
    last: Rank,
) -> Rank {
    let frontend = &selection.frontend;
    if frontend.balancing().hashes() {
        return hash::draw(tuple, frontend, local, last);
    }
    let mut slot = weir_draw(tuple, frontend, local().into());
    if frontend.balancing().algorithm == Algorithm::LeastConnections {
        slot = weir_least_loaded(tuple, selection, local().into(), slot);
    }
    Rank(slot.into())
}

/// The slot that lies so many steps after `first`, in a circle.
#[inline(always)]
fn slot_after(first: u32, steps: u32, count: u32) -> u32 {
    first.wrapping_add(steps).checked_rem(count).unwrap_or(0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_draw(tuple: &FlowKey, frontend: &Frontend, local: u32) -> u32 {
    let Some(tuple) = non_null(tuple) else { return 0 };
    let Some(frontend) = non_null(frontend) else { return 0 };
    let (local, by_source) = (local != 0, affinity::may_have_been_forgotten(frontend));
    let in_turn = frontend.balancing().algorithm.has_memory() && !by_source;
    let number = if by_source {
        // The same for as long as the set is.
        (digest::of_address(&tuple.source) >> 32) as u32
    } else if in_turn {
        load::take_turn(frontend, local)
    } else {
        sys::random()
    };
    let (set, count) = frontend.backend_set(local);
    let Some(round) = number.checked_div(count) else { return 0 };
    let slot = number.wrapping_sub(round.wrapping_mul(count));
    let Some(share) = frontend.is_weighted(local).then(|| share(set, slot)).flatten() else {
        return slot;
    };
    let toss = if in_turn {
        share.toss_in(round)
    } else {
        (digest::combine(0, round.into()) >> 32) as u32
    };
    share.settle(slot, toss)
}

#[inline(always)]
fn share<'run>(set: u64, slot: u32) -> Option<&'run Share> {
    let run = maps::seeds(&BackendKey { set, slot: slot / PER_RUN, reserved: 0 })?;
    run.shares().get(sys::opaque((slot % PER_RUN) as usize))
}

/// `first` is the next in turn, and wins a tie. So short flows are spread as by `round-robin`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_least_loaded(
    tuple: &FlowKey,
    selection: &mut Selection,
    local: u32,
    first: u32,
) -> u32 {
    let (Some(tuple), Some(selection)) = (non_null(tuple), non_null_mut(selection)) else {
        return first;
    };
    let (mut best, mut least, mut slot, mut looked_at) = (first, u64::MAX, first, 0);
    while sys::afresh(looked_at) < MOST_COMPARED && least != 0 && selection.take(tuple, local, slot)
    {
        let load = weir_weigh(&selection.frontend, local, slot, selection.open_flows());
        if load < least && !selection.is_avoided(tuple) {
            (best, least) = (slot, load);
        }
        looked_at += 1;
        slot = weir_candidate(&selection.frontend, local, slot, looked_at);
    }
    *signs::last_winner(&selection.frontend) = best;
    best
}

/// The slot to look at after `last`; past the last, one that no set has.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_candidate(frontend: &Frontend, local: u32, last: u32, looked_at: u32) -> u32 {
    let Some(frontend) = non_null(frontend) else { return u32::MAX };
    let count = frontend.backend_set(local != 0).1;
    match looked_at {
        // The first was chosen by the client's address.
        _ if looked_at >= count || affinity::may_have_been_forgotten(frontend) => u32::MAX,
        _ if count <= MOST_COMPARED => slot_after(last, 1, count),
        1 => slot_after(*signs::last_winner(frontend), 0, count),
        _ => u32::MAX,
    }
}

/// A backend's open flows over its weight, with 32 bits of fraction.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_weigh(frontend: &Frontend, local: u32, slot: u32, open_flows: u32) -> u64 {
    let weighted = non_null(frontend).filter(|frontend| frontend.is_weighted(local != 0));
    let share = weighted.and_then(|frontend| share(frontend.backend_set(local != 0).0, slot));
    (u64::from(open_flows) << 32).checked_div(share.map_or(1, |it| it.weight.into())).unwrap_or(0)
}
