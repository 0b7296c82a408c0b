//! What a packet changes in its flow's stored entries.

use weir_abi::{Flow, Forwarding, Reason, flow_kind, protocol, state as states};

use super::{entry::Connection, state, table};
use crate::{
    maps::{CONFIG, Only, RUNTIME},
    packet::{Packet, tcp_flags},
    report, sys,
};

/// How many UDP flows a tick are confirmed on their first reply. Any more, as in a flood or on a
/// busy resolver, must show a second request.
const EARLY_CONFIRMATIONS: u32 = 64;

/// Whether this SYN or datagram comes after the flow's end, and so starts another.
#[inline(never)]
pub fn has_ended(packet: &Packet, connection: &Connection, peer: &Flow) -> bool {
    let (flow, now, protocol) = (&connection.flow, connection.now, packet.key.protocol);
    CONFIG.only().timeouts.has_expired(protocol, flow, peer, now)
        || protocol != protocol::UDP && state::is_superseded(flow, peer, packet, now)
}

/// Whether the next connection on an ended flow's ports may be able to use its entries.
#[inline(always)]
pub fn is_reusable(packet: &Packet, flow: &Flow) -> bool {
    let depends_on_routes = match flow.forwarding() {
        Forwarding::Stack => false,
        Forwarding::Direct | Forwarding::Hairpin | Forwarding::RedirectToIngress => true,
    };
    packet.flags == tcp_flags::SYN
        && !depends_on_routes
        && flow.kind == flow_kind::SERVICE
        && flow.reply == 0
}

/// Records that the flow's next hop and backend were checked in `generation`.
#[inline(always)]
pub fn refresh(entry: &mut Flow, connection: &Connection, generation: u32) {
    entry.next_hop = connection.flow.next_hop;
    // The fast paths take a fresh entry's next hop on trust, so that is written first.
    sys::barrier();
    (entry.seen, entry.generation) = (connection.now, generation);
}

/// Moves the flow's state on, and confirms the flow once it deserves that. `fresh` is whether it had
/// been refreshed within the last second.
#[inline(never)]
pub fn advance(
    packet: &Packet,
    connection: &Connection,
    entry: &mut Flow,
    peer: &mut Flow,
    fresh: bool,
) {
    let (before, confirmed) = (connection.flow.state, connection.confirmed);
    if entry.state == states::MOVED {
        return;
    }
    let udp = packet.key.protocol == protocol::UDP;
    let after = if udp {
        state::after_datagram(&connection.flow, connection.now)
    } else {
        state::after_segment(entry, peer, packet, confirmed)
    };
    if after != before {
        (entry.state, peer.state) = (after, after);
    }
    // A flow that found no room tries again once a second.
    if confirmed || RUNTIME.only().holding != 0 || fresh && after == before {
        return;
    }
    let deserves = matches!(after, states::ESTABLISHED | states::HALF_CLOSED)
        || udp && after == states::REPLIED && may_confirm_early(connection.now);
    if deserves && !table::confirm(&packet.key, entry, peer) {
        report::count(Reason::FlowTableFull);
    }
}

/// CPUs race here, which only makes the limit a little soft.
#[inline(always)]
fn may_confirm_early(now: u32) -> bool {
    let runtime = RUNTIME.only();
    let (word, this_tick) = (runtime.early_confirmations, now << 8);
    let used = if word & !0xff == this_tick { word & 0xff } else { 0 };
    if used < EARLY_CONFIRMATIONS {
        runtime.early_confirmations = this_tick | (used + 1);
    }
    used < EARLY_CONFIRMATIONS
}
