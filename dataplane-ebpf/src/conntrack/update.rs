//! What a packet changes in its flow's stored entries.

use bytemuck::{must_cast_mut, must_cast_ref};
use weir_abi::{
    Address, Flow, Forwarding, NextHop, flow_kind, protocol, reach, state as states,
    tcp::{self, Event},
    tunnel::EntryNode,
};

use super::{entry::Connection, state};
use crate::{
    context::Hook,
    maps::{CONFIG, Only},
    packet::{Packet, tcp_flags},
    sys::{self, non_null, non_null_mut},
};

/// Whether this SYN or datagram comes after the flow's end, and so starts another.
#[inline(never)]
pub fn has_ended(packet: &Packet, connection: &Connection, peer: &Flow) -> bool {
    let (flow, now, protocol) = (&connection.flow, connection.now, packet.key.protocol);
    CONFIG.only().timeouts.has_expired(protocol, flow, peer, now)
        || protocol != protocol::UDP && tcp::is_superseded(flow, peer, packet.segment.sequence, now)
}

/// Whether the next connection on an ended flow's ports may be able to use its entries.
#[inline(always)]
pub fn is_reusable(packet: &Packet, flow: &Flow) -> bool {
    let depends_on_routes = match flow.forwarding() {
        Forwarding::Stack => false,
        Forwarding::Direct
        | Forwarding::Hairpin
        | Forwarding::RedirectToIngress
        | Forwarding::IntoTunnel
        | Forwarding::FromTunnel => true,
    };
    packet.segment.flags == tcp_flags::SYN
        && !depends_on_routes
        && flow.kind == flow_kind::SERVICE
        && flow.reply == 0
}

/// Records that the flow's next hop and backend were checked in `generation`.
#[inline(always)]
pub fn refresh(entry: &mut Flow, connection: &Connection, generation: u32) {
    let mut hop = connection.flow.next_hop;
    // Only a probe prolongs an offload.
    hop.unlearn();
    // There it holds the entry node, which the other direction may be changing.
    if entry.forwarding() != Forwarding::FromTunnel {
        entry.next_hop = hop;
    }
    // The fast paths take a fresh entry's next hop on trust, so that is written first.
    sys::barrier();
    (entry.seen, entry.generation) = (connection.now, generation);
}

/// Has a flow's replies follow its latest request, which came from `node`; all zeroes for no tunnel.
#[inline(never)]
pub fn follow_entry_node(request: &mut Flow, reply: &mut Flow, node: &EntryNode) {
    let way = if node.address == Address::ANY { Forwarding::Stack } else { Forwarding::FromTunnel };
    let hop = NextHop::from(*node);
    let (old, new): (&[u64; 3], &[u64; 3]) = (must_cast_ref(&reply.next_hop), must_cast_ref(&hop));
    if request.forwarding() == way && (old[0] ^ new[0]) | (old[1] ^ new[1]) | (old[2] ^ new[2]) == 0
    {
        return;
    }
    // No offload may take the node's address for its next hop.
    reply.next_hop.reach = reach::UNRESOLVED;
    sys::barrier();
    (request.next_hop, reply.next_hop) = (NextHop::default(), hop);
    sys::barrier();
    reply.set_forwarding(way);
    request.set_forwarding(way);
}

/// Moves the flow's state on, and returns what a segment said.
#[inline(always)]
pub fn advance(
    hook: &Hook,
    packet: &Packet,
    connection: &Connection,
    entry: &mut Flow,
    peer: &mut Flow,
) -> Event {
    let before = connection.flow.state;
    if packet.key.protocol == protocol::UDP {
        let after = state::after_datagram(&connection.flow, connection.now);
        if after != before {
            (entry.state, peer.state) = (after, after);
        }
        return Event::Nothing;
    }
    let event = weir_follow_segment(packet, before.into(), entry, peer);
    let (request, reply) = if connection.flow.reply == 0 { (entry, peer) } else { (peer, entry) };
    if packet.key.protocol == protocol::TCP && tcp::may_be_in_time_wait(reply, connection.now) {
        if connection.flow.reply == 0 && tcp::is_last_segment(request, &packet.segment) {
            let timestamp = hook.tcp_timestamp(packet);
            tcp::note_time_wait(request, reply, timestamp);
        } else if before != states::CLOSED {
            tcp::note_time_wait(request, reply, 0);
        }
    }
    event
}

/// Global, so that the verifier checks the state machine once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_follow_segment(
    packet: &Packet,
    current: u32,
    entry: &mut Flow,
    peer: &mut Flow,
) -> Event {
    let (Some(packet), Some(entry), Some(peer)) =
        (non_null(packet), non_null_mut(entry), non_null_mut(peer))
    else {
        return Event::Nothing;
    };
    let event = if packet.key.protocol == protocol::TCP {
        tcp::observe(entry, peer, current as u8, &packet.segment)
    } else {
        tcp::observe_sctp(entry, peer, current as u8, &packet.segment)
    };
    if event != Event::Nothing {
        let (request, reply) = if entry.reply == 0 { (entry, peer) } else { (peer, entry) };
        apply(event, request, reply);
    }
    event
}

/// The request entry's state decides, and changes atomically. Whoever changes it looks once more,
/// so two CPUs that each handle one direction leave both entries with what follows from both.
#[inline(never)]
fn apply(event: Event, request: &mut Flow, reply: &mut Flow) {
    const WORD: usize = core::mem::offset_of!(Flow, state) / 4;
    const BYTE: usize = core::mem::offset_of!(Flow, state) % 4;
    for _ in 0..3 {
        let word = sys::reread(&must_cast_mut::<_, [u32; 26]>(request)[WORD]);
        let mut bytes = word.to_ne_bytes();
        let current = bytes[BYTE];
        bytes[BYTE] = tcp::next_state(current, event, request, reply);
        if bytes[BYTE] == current && reply.state == current {
            break;
        }
        reply.state = bytes[BYTE];
        let place = &mut must_cast_mut::<_, [u32; 26]>(request)[WORD];
        sys::compare_exchange(place, word, u32::from_ne_bytes(bytes));
    }
    sys::clear_return_register();
}
