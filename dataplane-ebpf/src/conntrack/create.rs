//! Stores a new flow's two entries.

use bytemuck::Zeroable;
use weir_abi::{Flow, Forwarding, NextHop, Reason, flow_kind, side, state};

use super::{
    entry::Connection,
    evict,
    ports::{self, Draft},
    table,
};
use crate::{
    maps::{Only, RUNTIME},
    packet::Packet,
    report,
    sys::{self, ALREADY_EXISTS},
};

/// Starts a flow through the stack that changes nothing.
#[inline(never)]
pub fn begin(packet: &Packet, connection: &mut Connection, kind: u8) {
    let (key, flow) = (&packet.key, &mut connection.flow);
    *flow = Flow::zeroed();
    flow.kind = kind;
    flow.generation = RUNTIME.only().generation;
    (flow.seen, flow.created) = (connection.now, connection.now);
    (flow.to.source, flow.to.source_port) = (key.source, key.source_port);
    (flow.to.destination, flow.to.destination_port) = (key.destination, key.destination_port);
}

/// Starts the next connection in the entries of the ended one in `connection`.
#[inline(never)]
pub fn reuse(packet: &Packet, connection: &Connection, may_move: bool) -> bool {
    let Some(request) = table::find(&packet.key) else { return false };
    let Some(reply) = table::find_peer(&packet.key, &connection.flow) else { return false };
    request.set_numbers(0, 0);
    reply.set_numbers(0, packet.segment.sequence);
    for entry in [reply, request] {
        entry.next_hop.start_afresh();
        entry.state = state::OPENING;
        entry.set_marks(may_move, entry.keeps_port());
        (entry.seen, entry.created) = (connection.now, connection.now);
    }
    true
}

/// The replies should leave by the device `ifindex`, unless that is zero.
#[inline(never)]
pub fn draft_reply(packet: &Packet, flow: &Flow, draft: &mut Draft, ifindex: u32) {
    let (way, reply) = (flow.forwarding(), &mut draft.reply);
    sys::copy(reply, flow);
    reply.next_hop = NextHop { ifindex, ..NextHop::zeroed() };
    reply.reply = 1;
    reply.handshake = packet.segment.sequence;
    reply.set_forwarding(way.of_replies(packet.key.side));
    match way {
        Forwarding::Stack
        | Forwarding::Hairpin
        | Forwarding::IntoTunnel
        | Forwarding::FromTunnel => {}
        // Its next hop is looked up when the first reply comes.
        Forwarding::Direct | Forwarding::RedirectToIngress => {
            reply.generation = flow.generation.wrapping_sub(1);
        }
    }
    draft.translated = flow.to.applied_to(&packet.key);
    draft.untranslated_reply = packet.key.reversed(0);
    (draft.timestamp, draft.vacated_slot) = (0, evict::NO_SLOT);
    draft.wished_port = flow.to.source_port;
    draft.reply_side = way.peer_side(packet.key.side);
    sys::clear_return_register();
}

/// Comes after the reply entry, whose place in the table settles the source port.
#[inline(always)]
pub fn store_request(
    packet: &Packet,
    connection: &mut Connection,
    draft: &mut Draft,
) -> Result<(), Reason> {
    ports::set_nat(&mut connection.flow, &packet.key, &draft.translated);
    match table::insert(&packet.key, &connection.flow) {
        0 => {
            evict::enlist(&packet.key, &connection.flow, draft.vacated_slot);
            report::count_stored();
            retire_old_masquerade(packet, draft);
            Ok(())
        }
        error => {
            table::remove_entry(&draft.reply_key);
            // Another CPU opened this flow a moment ago, as with a resolver's two queries.
            let adopted = error == ALREADY_EXISTS && connection.look_up_again(packet).is_some();
            if adopted { Ok(()) } else { Err(Reason::FlowNotStored) }
        }
    }
}

/// Stores an entry that has no peer, if there is room.
#[inline(always)]
pub fn store_alone(packet: &Packet, connection: &mut Connection) -> bool {
    connection.flow.check = connection.digest as u32;
    let stored = table::insert(&packet.key, &connection.flow) == 0;
    if stored {
        evict::enlist(&packet.key, &connection.flow, evict::NO_SLOT);
        report::count_stored();
    }
    stored
}

/// Removes the flow that the draft was to masquerade, so that its next try chooses a backend afresh.
#[inline(always)]
pub fn forget_parent(draft: &mut Draft) {
    let key = &mut draft.untranslated_reply;
    key.side = side::EGRESS;
    if let Some(parent) = table::find(key).filter(|parent| parent.state == state::OPENING) {
        table::remove(key, parent);
    }
}

/// An earlier flow with the same tuple in the stack must not lend this one its source.
#[inline(always)]
fn retire_old_masquerade(packet: &Packet, draft: &mut Draft) {
    let enters_stack = packet.key.side == side::INGRESS && draft.reply_side == side::EGRESS;
    if !enters_stack {
        return;
    }
    let key = &mut draft.translated;
    key.side = side::EGRESS;
    if let Some(old) = table::find(key).filter(|old| old.kind == flow_kind::MASQUERADE) {
        table::retire(key, old);
    }
}
