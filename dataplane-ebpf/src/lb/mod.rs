//! The third stage, load balancing: from a tuple to its frontend, and on to a backend. How packets
//! then get there is not decided here.

mod affinity;
mod algorithm;
pub mod client;
pub mod frontend;

use weir_abi::{
    Address, Backend, BackendKey, FlowKey, Frontend, Member, MemberKey, Reason,
    policy::{Client, TrafficPolicy},
    protocol,
    rendezvous::{Field, Rank},
};

pub use self::algorithm::hash;
use crate::{
    maps::{self, CONFIG, Only},
    sys,
};

#[repr(C)]
#[derive(Default)]
pub struct Selection {
    pub frontend: Frontend,
    pub backend: Backend,
}

/// Chooses one of the frontend's backends for the flow `tuple`.
#[inline(always)]
pub fn select(tuple: &FlowKey, client: Client, selection: &mut Selection) -> Result<(), Reason> {
    select_with(tuple, client, selection, false)
}

/// The same where the flow may go into the tunnel. A SYN must leave no state there, so affinity
/// waits for [`confirm_choice`]. Until then the hash of the client's address stands in for it.
#[inline(always)]
pub fn select_at_entry(
    tuple: &FlowKey,
    client: Client,
    selection: &mut Selection,
) -> Result<(), Reason> {
    let is_tentative = selection.frontend.balancing().tunnels() && tuple.protocol != protocol::UDP;
    select_with(tuple, client, selection, is_tentative)
}

#[inline(never)]
pub fn confirm_choice(tuple: &FlowKey, frontend: &Frontend, backend: &Backend) {
    if frontend.affinity_timeout != 0 && is_eligible(frontend, Client::Outside, backend) {
        affinity::remember(tuple, frontend, backend);
    }
    sys::clear_return_register();
}

#[inline(always)]
fn select_with(
    tuple: &FlowKey,
    client: Client,
    selection: &mut Selection,
    is_tentative: bool,
) -> Result<(), Reason> {
    let Selection { frontend, backend } = selection;
    if !admits(tuple, frontend) {
        return Err(Reason::SourceRange);
    }
    if frontend.affinity_timeout != 0
        && affinity::recall(tuple, frontend, backend)
        && is_eligible(frontend, client, backend)
    {
        affinity::renew(tuple, frontend);
        return Ok(());
    }
    let mut picked = pick(tuple, frontend, client, backend);
    if picked == Err(Reason::BackendMissing) {
        // The set was freed after the frontend was read.
        frontend::reload(frontend);
        picked = pick(tuple, frontend, client, backend);
    }
    if picked.is_ok()
        && !is_tentative
        && frontend.affinity_timeout != 0
        && !affinity::remember(tuple, frontend, backend)
    {
        // Now by the client's address.
        picked = pick(tuple, frontend, client, backend);
    }
    picked
}

/// Whether the client is within the frontend's source ranges.
#[inline(always)]
pub fn admits(tuple: &FlowKey, frontend: &Frontend) -> bool {
    frontend.source_ranges == 0 || is_in_ranges(tuple, frontend)
}

/// Fills in the best backend that scores no less than `floor`, and raises that past it.
#[inline(always)]
pub fn next_by_rank(
    hash: u64,
    field: Field,
    floor: &mut u32,
    selection: &mut Selection,
) -> Option<()> {
    let set = selection.frontend.cluster_set;
    let rank = algorithm::best(set, hash, field, *floor);
    *floor = rank.score().saturating_add(1);
    selection.backend = *maps::backend(&BackendKey { set, slot: rank.slot(), reserved: 0 })?;
    Some(())
}

/// Whether the flow's source must be translated too.
#[inline(always)]
pub fn masquerades(tuple: &FlowKey, client: Client, selection: &Selection) -> bool {
    TrafficPolicy::of(&selection.frontend).masquerades(client, CONFIG.only(), tuple.family)
        // A backend would not answer its own address over the network.
        || selection.backend.address == tuple.source
}

/// Whether a backend that was chosen earlier still serves the frontend's port.
#[inline(always)]
pub fn still_serves(frontend: &Frontend, address: &Address, port: u16) -> bool {
    member(frontend, address, port).is_some()
}

#[inline(never)]
fn member<'run>(frontend: &Frontend, address: &Address, port: u16) -> Option<&'run Member> {
    maps::member(&MemberKey::new(frontend.service_port, *address, port))
}

#[inline(never)]
fn is_in_ranges(tuple: &FlowKey, frontend: &Frontend) -> bool {
    maps::in_ranges(frontend.source_ranges, tuple.source, tuple.family)
}

/// Whether the backend is in the set that this client gets.
#[inline(always)]
fn is_eligible(frontend: &Frontend, client: Client, backend: &Backend) -> bool {
    let local = TrafficPolicy::of(frontend).uses_local_set(client);
    member(frontend, &backend.address, backend.port)
        .is_some_and(|member| 0 != if local { member.in_local_set } else { member.in_cluster_set })
}

/// The set that this client gets, and its size.
#[inline(always)]
fn set_for(frontend: &Frontend, client: Client) -> (u64, u32) {
    if TrafficPolicy::of(frontend).uses_local_set(client) {
        (frontend.local_set, frontend.local_count)
    } else {
        (frontend.cluster_set, frontend.cluster_count)
    }
}

#[inline(always)]
fn pick(
    tuple: &FlowKey,
    frontend: &Frontend,
    client: Client,
    backend: &mut Backend,
) -> Result<(), Reason> {
    let mut rank = Rank::NONE;
    if frontend.balancing().hashes() {
        let hash = hash(tuple, frontend);
        rank = algorithm::best(set_for(frontend, client).0, hash, Field::Weighted, 0);
    }
    take(tuple, frontend, client, rank, backend)
}

#[inline(never)]
fn take(
    tuple: &FlowKey,
    frontend: &Frontend,
    client: Client,
    rank: Rank,
    backend: &mut Backend,
) -> Result<(), Reason> {
    let (set, count) = set_for(frontend, client);
    match (count, frontend.has_endpoints) {
        (0, 0) => return Err(Reason::NoEndpoints),
        (0, _) => return Err(Reason::NoLocalEndpoints),
        _ => {}
    }
    let slot = if frontend.balancing().hashes() {
        // No set has the slot of `Rank::NONE`.
        rank.slot()
    } else if affinity::may_have_been_forgotten(frontend) {
        algorithm::by_source(tuple, count)
    } else {
        algorithm::random(count)
    };
    let key = BackendKey { set, slot, reserved: 0 };
    *backend = *maps::backend(&key).ok_or(Reason::BackendMissing)?;
    Ok(())
}
