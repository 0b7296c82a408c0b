//! The consistent hash, by `weir_abi::rendezvous`.

use weir_abi::{
    BackendKey, FlowKey, Frontend,
    balancing::Algorithm,
    digest,
    rendezvous::{self, Contest, Field, Rank},
};

use crate::{
    maps,
    sys::{self, Step},
};

/// Enough for the largest set that the maps can hold.
const MOST_RUNS: u32 = 1 << 20;

/// What the backends of a frontend that hashes score this flow by.
#[inline(never)]
pub fn of_flow(tuple: &FlowKey, frontend: &Frontend) -> u64 {
    if frontend.balancing().algorithm == Algorithm::SourceHash || frontend.affinity_timeout != 0 {
        rendezvous::hash_of_source(tuple)
    } else if tuple.source_port == 0 {
        // A socket that connects has no port yet, and the kernel would draw that at random.
        u64::from(sys::random()) << 32 | u64::from(sys::random())
    } else {
        rendezvous::hash_of_tuple(tuple)
    }
}

/// The flow's best backend, or its next after `last`.
#[inline(always)]
pub fn draw(tuple: &FlowKey, frontend: &Frontend, local: impl Fn() -> bool, last: Rank) -> Rank {
    let hash = of_flow(tuple, frontend);
    let (hash, floor) = if last == Rank::NONE {
        (hash, 0)
    } else if frontend.is_weighted(local()) {
        // The order of the scores knows no weights.
        (digest::combine(hash, last.0), 0)
    } else {
        (hash, last.score().saturating_add(1))
    };
    best(frontend.backend_set(local()).0, hash, Field::Weighted, floor)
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
    let key = BackendKey { set, slot: 0, reserved: 0 };
    let contest = Contest::new(hash, field, floor, sys::hidden_zero(floor));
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
