//! The third stage, load balancing: from a tuple to its frontend, and on to a backend. How packets
//! then get there is not decided here.

mod affinity;
mod algorithm;
mod choice;
pub mod client;
pub mod frontend;
mod hash;
pub mod health;
pub mod load;
mod selection;
mod signs;
pub mod timing;

use weir_abi::{
    Address, Backend, FlowKey, Frontend, Reason,
    policy::{Client, TrafficPolicy},
    protocol,
    rendezvous::Field,
};

use self::health::Handshake;
pub use self::{hash::of_flow as hash, selection::Selection};
use crate::{
    maps::{self, CONFIG, Only},
    packet::Packet,
    sys,
};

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
    if frontend.affinity_timeout != 0 && choice::is_in_set(frontend, false, backend) {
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
    if !admits(tuple, &selection.frontend) {
        return Err(Reason::SourceRange);
    }
    let local = TrafficPolicy::of(&selection.frontend).uses_local_set(client);
    choice::choose(tuple, selection, local, is_tentative)
}

/// Whether a new flow to the selection's backend may go to another, should that fail.
#[inline(always)]
pub fn may_move(packet: &Packet, digest: u64, client: Client, selection: &Selection) -> bool {
    let (frontend, segment) = (&selection.frontend, &packet.segment);
    let count = frontend.backend_set(TrafficPolicy::of(frontend).uses_local_set(client)).1;
    // The backend may have taken the data of a SYN, and nobody else may then get it.
    let has_data = packet.key.protocol == protocol::TCP && segment.end != segment.sequence;
    let handshake = Handshake::new(digest, segment.sequence);
    frontend.balancing().failover
        && count > 1
        && !has_data
        && (!health::is_troubled(frontend.service)
            || (packet.key.protocol == protocol::UDP
                || health::has_alternative(frontend.service, count, handshake))
                && !selection.is_avoided(&packet.key))
}

/// Whether the client is within the frontend's source ranges.
#[inline(always)]
pub fn admits(tuple: &FlowKey, frontend: &Frontend) -> bool {
    frontend.source_ranges == 0 || is_in_ranges(tuple, frontend)
}

/// Fills in the best backend that scores no less than `floor`, and raises that past it.
#[inline(always)]
pub fn next_by_rank(
    tuple: &FlowKey,
    hash: u64,
    field: Field,
    floor: &mut u32,
    selection: &mut Selection,
) -> Option<()> {
    let set = selection.frontend.cluster_set;
    let rank = hash::best(set, hash, field, *floor);
    *floor = rank.score().saturating_add(1);
    selection.take(tuple, 0, rank.slot()).then_some(())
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
    frontend::member(frontend, address, port).is_some()
}

#[inline(never)]
fn is_in_ranges(tuple: &FlowKey, frontend: &Frontend) -> bool {
    maps::in_ranges(frontend.source_ranges, tuple.source, tuple.family)
}
