//! The packets that a known flow cannot just forward: those that change its state, and about one a
//! second, which checks that its backend and next hop still hold.

use weir_abi::{Counter, Flow, FlowKey, Forwarding, Frontend, flow_kind, protocol};

use super::scratch::Scratch;
use crate::{
    clock,
    conntrack::{state, table, update},
    context::Hook,
    lb,
    maps::{ADDRESSES, Lookup, Only, RUNTIME},
    report,
};

/// Whether a packet belongs to a flow.
#[derive(Clone, Copy, PartialEq)]
pub enum Tracked {
    Yes,
    /// There is no flow, or no longer.
    No,
    /// It is the SYN of a new connection, on the ports of a flow whose entries may be used again.
    Ended,
    Unroutable,
}

#[inline(never)]
pub fn find(hook: &Hook, scratch: &mut Scratch) -> Tracked {
    let Scratch { packet, connection, route, .. } = scratch;
    connection.start(packet, clock::now());
    route.forget();
    match connection.look_up(packet) {
        None => Tracked::No,
        Some(_) if connection.is_settled(packet) => Tracked::Yes,
        Some(entry) => check_and_update(hook, scratch, entry),
    }
}

#[inline(always)]
fn check_and_update(hook: &Hook, scratch: &mut Scratch, entry: &mut Flow) -> Tracked {
    let Scratch { packet, connection, route, selection, .. } = scratch;
    // Read first: a bump from here on is for the next packet to see.
    let generation = RUNTIME.only().generation;
    let fresh = state::is_fresh(&connection.flow, generation, connection.now);
    if !packet.has_transport_header() {
        // Nothing that could be forged so easily changes a flow or keeps it alive.
        let routable = fresh || route.renew(hook, packet, &mut connection.flow);
        return if routable { Tracked::Yes } else { Tracked::Unroutable };
    }
    let Some(peer) = table::find_peer(&packet.key, &connection.flow) else {
        // A flood evicted the other direction.
        table::remove_entry(&packet.key);
        return Tracked::No;
    };
    if packet.opens()
        && (update::has_ended(packet, connection, peer)
            || !fresh && must_move(&packet.key, &connection.flow, &mut selection.frontend))
    {
        if update::is_reusable(packet, &connection.flow) {
            return Tracked::Ended;
        }
        table::remove(&packet.key, &connection.flow);
        return Tracked::No;
    }
    if !fresh {
        if !route.renew(hook, packet, &mut connection.flow) {
            return Tracked::Unroutable;
        }
        update::refresh(entry, connection, generation);
    }
    update::advance(packet, connection, entry, peer, fresh);
    Tracked::Yes
}

/// Whether this is a UDP flow that has lost its frontend, backend or source address.
#[inline(always)]
fn must_move(key: &FlowKey, flow: &Flow, frontend: &mut Frontend) -> bool {
    if key.protocol != protocol::UDP || flow.reply != 0 {
        return false;
    }
    let has_node_source = match flow.forwarding() {
        Forwarding::Hairpin => false,
        Forwarding::Stack | Forwarding::Direct | Forwarding::RedirectToIngress => {
            flow.to.source != key.source
        }
    };
    let moves = has_node_source && ADDRESSES.find(&flow.to.source).is_none()
        || flow.kind == flow_kind::SERVICE
            && !(lb::frontend::find(key, frontend)
                && lb::still_serves(frontend, &flow.to.destination, flow.to.destination_port));
    if moves {
        report::count(Counter::FlowMoved);
    }
    moves
}
