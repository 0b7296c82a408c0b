//! Which slot of a set of `count` backends a new flow gets.

use weir_abi::{
    BackendKey, FlowKey, Frontend,
    balancing::Algorithm,
    rendezvous::{self, Contest, Field, Rank},
};

use crate::{
    maps,
    sys::{self, Step},
};

/// Enough for the largest set that the maps can hold.
const MOST_RUNS: u32 = 1 << 20;

/// As kube-proxy's iptables and nftables modes choose.
#[inline(always)]
pub fn random(count: u32) -> u32 {
    sys::random_below(count)
}

/// The same slot for as long as the count stays the same.
#[inline(always)]
pub fn by_source(tuple: &FlowKey, count: u32) -> u32 {
    (((tuple.source_digest() >> 32) * u64::from(count)) >> 32) as u32
}

/// What the backends of a frontend that hashes score this flow by.
#[inline(never)]
pub fn hash(tuple: &FlowKey, frontend: &Frontend) -> u64 {
    if frontend.balancing().algorithm == Algorithm::SourceHash || frontend.affinity_timeout != 0 {
        rendezvous::hash_of_source(tuple)
    } else if tuple.source_port == 0 {
        // A socket that connects has no port yet, and the kernel would draw that at random.
        u64::from(sys::random_below(u32::MAX)) << 32 | u64::from(sys::random_below(u32::MAX))
    } else {
        rendezvous::hash_of_tuple(tuple)
    }
}

/// The best backend of the field that scores no less than `floor`; none if the set is not whole.
#[inline(always)]
pub fn best(set: u64, hash: u64, field: Field, floor: u32) -> Rank {
    Rank(weir_best_rank(set, hash, field as u32, floor))
}

struct Search {
    key: BackendKey,
    contest: Contest,
    is_complete: bool,
}

/// Global, so that the verifier checks its loops once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_best_rank(set: u64, hash: u64, field: u32, floor: u32) -> u64 {
    let field = match field {
        0 => Field::Weighted,
        1 => Field::Active,
        _ => Field::All,
    };
    let (key, contest) =
        (BackendKey { set, slot: 0, reserved: 0 }, Contest::new(hash, field, floor));
    let mut search = Search { key, contest, is_complete: false };
    sys::repeat(MOST_RUNS, &mut search, enter_run);
    if search.is_complete { search.contest.best.0 } else { Rank::NONE.0 }
}

extern "C" fn enter_run(index: u32, search: &mut Search) -> Step {
    search.key.slot = index;
    let Some(run) = maps::seeds(&search.key) else { return Step::Break };
    search.contest.enter(run);
    search.is_complete = run.last != 0;
    if search.is_complete { Step::Break } else { Step::Continue }
}
