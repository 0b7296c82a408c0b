//! The order in which affinity, the algorithm and the backends' health have their say.

use core::num::NonZero;

use weir_abi::{Backend, FlowKey, Frontend, Reason, rendezvous::Rank};

use super::{affinity, algorithm, frontend, selection::Selection};
use crate::sys::{self, non_null, non_null_mut};

/// How often the algorithm is asked for a backend that is not avoided.
const DRAWS: u32 = 4;
/// How many are then tried in the order of their slots.
const MOST_PASSED_OVER: u32 = 64;

// What `weir_choose` is told, and what it notes on its way.
const LOCAL: u32 = 1;
const TENTATIVE: u32 = 1 << 1;
const RECALLED: u32 = 1 << 2;

// What it returns.
const NONE: u32 = 0;
const CHOSEN: u32 = 1;
/// The affinity has no room. From now on the choice goes by the client's address.
const NOT_REMEMBERED: u32 = 2;

/// Fills in a backend of the Local or the Cluster set. A tentative choice makes no affinity.
#[inline(always)]
pub fn choose(
    tuple: &FlowKey,
    selection: &mut Selection,
    local: bool,
    is_tentative: bool,
) -> Result<(), Reason> {
    let flags = if local { LOCAL } else { 0 } | if is_tentative { TENTATIVE } else { 0 };
    let mut outcome = weir_choose(tuple, selection, flags);
    if outcome == NOT_REMEMBERED {
        outcome = weir_choose(tuple, selection, flags | TENTATIVE);
    } else if outcome == NONE && frontend::reload(&mut selection.frontend) {
        // The set may have been freed after the frontend was read.
        outcome = weir_choose(tuple, selection, flags);
    }
    if outcome == NONE { Err(why_none(&selection.frontend, local)) } else { Ok(()) }
}

#[inline(never)]
fn why_none(frontend: &Frontend, local: bool) -> Reason {
    match (frontend.backend_set(local).1, frontend.has_endpoints) {
        (0, 0) => Reason::NoEndpoints,
        (0, _) => Reason::NoLocalEndpoints,
        _ => Reason::BackendMissing,
    }
}

/// Global, so that the verifier checks its loops once. The programs have little stack left here, so it
/// holds almost nothing across its calls.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_choose(tuple: &FlowKey, selection: &mut Selection, mut flags: u32) -> u32 {
    let (Some(tuple), Some(selection)) = (non_null(tuple), non_null_mut(selection)) else {
        return NONE;
    };
    if selection.frontend.affinity_timeout != 0 && recall(tuple, selection, flags) {
        if !selection.is_avoided(tuple) {
            affinity::renew(tuple, &selection.frontend);
            return CHOSEN;
        }
        flags |= RECALLED;
    }
    if !pick(tuple, selection, flags) {
        return NONE;
    }
    flags = sys::afresh(flags);
    // Where all fail, the client stays with its own.
    if flags & RECALLED != 0 && selection.is_avoided(tuple) {
        return if recall(tuple, selection, flags) { CHOSEN } else { NONE };
    }
    let Selection { frontend, backend } = selection;
    let is_to_be_kept = frontend.affinity_timeout != 0 && flags & TENTATIVE == 0;
    if is_to_be_kept && !affinity::remember(tuple, frontend, backend) {
        NOT_REMEMBERED
    } else {
        CHOSEN
    }
}

/// Fills in the backend that the client last got, if it is still in its set.
#[inline(never)]
fn recall(tuple: &FlowKey, selection: &mut Selection, flags: u32) -> bool {
    let Selection { frontend, backend } = selection;
    let is_recalled = affinity::recall(tuple, frontend, backend)
        && is_in_set(frontend, flags & LOCAL != 0, backend);
    selection.keep_port(tuple);
    is_recalled
}

#[inline(always)]
pub fn is_in_set(frontend: &Frontend, local: bool, backend: &Backend) -> bool {
    frontend::member(frontend, &backend.address, backend.port)
        .is_some_and(|member| 0 != if local { member.in_local_set } else { member.in_cluster_set })
}

/// Where all backends are avoided, the first choice stands.
#[inline(always)]
fn pick(tuple: &FlowKey, selection: &mut Selection, flags: u32) -> bool {
    let local = || sys::afresh(flags) & LOCAL != 0;
    let (mut rank, mut first, mut draws) = (Rank::NONE, u32::MAX, 0);
    while sys::afresh(draws) < DRAWS {
        rank = algorithm::draw(tuple, selection, local, rank);
        if rank.slot() >= selection.frontend.backend_set(local()).1
            || !selection.take(tuple, flags & LOCAL, rank.slot())
        {
            break;
        }
        if !selection.is_avoided(tuple) {
            return true;
        }
        if draws == 0 {
            first = rank.slot();
        }
        draws += 1;
    }
    draws != 0 && weir_pass_over(tuple, selection, local().into(), first) != 0
}

/// Fills in the first backend after the slot `first` that is not avoided, or else that one.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_pass_over(
    tuple: &FlowKey,
    selection: &mut Selection,
    local: u32,
    first: u32,
) -> u32 {
    let (Some(tuple), Some(selection)) = (non_null(tuple), non_null_mut(selection)) else {
        return 0;
    };
    let Some(count) = NonZero::new(selection.frontend.backend_set(local != 0).1) else { return 0 };
    let mut steps = 1;
    // No paths join in its body, so Linux 6.1 checks it in linear time. An empty slot changes nothing.
    while sys::afresh(steps) <= MOST_PASSED_OVER && steps < sys::afresh(count.get()) {
        selection.take(tuple, local, first.wrapping_add(steps) % count);
        if !selection.is_avoided(tuple) {
            return 1;
        }
        steps += 1;
    }
    selection.take(tuple, local, first).into()
}
