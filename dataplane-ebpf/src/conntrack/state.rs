//! What a flow's state asks of a packet. TCP's and SCTP's transitions are in `weir_abi::tcp`.

use weir_abi::{Flow, Forwarding, offload, protocol, reach, state, tick};

use crate::packet::Packet;

/// A one-way reply that lasts this long is a stream, not the answer to a query.
const UDP_STREAM: u32 = 2 * tick::SECOND;

/// Whether the entry was checked against the current routes and backends lately.
#[inline(always)]
pub fn is_fresh(flow: &Flow, generation: u32, now: u32) -> bool {
    let lifetime = if flow.next_hop.is_learned() { offload::LIFETIME } else { tick::SECOND };
    flow.generation == generation && tick::since(flow.seen, now) < lifetime
}

/// The same, and if the flow has a next hop, its neighbour had answered by then.
#[inline(always)]
pub fn is_checked(flow: &Flow, generation: u32, now: u32) -> bool {
    let has_next_hop = matches!(flow.forwarding(), Forwarding::Direct | Forwarding::IntoTunnel);
    is_fresh(flow, generation, now) && (!has_next_hop || flow.next_hop.reach != reach::UNRESOLVED)
}

/// Whether this packet leaves the flow's state as it is.
#[inline(always)]
pub fn is_steady(flow: &Flow, packet: &Packet) -> bool {
    if flow.state == state::ESTABLISHED {
        !packet.segment.opens_or_closes()
    } else {
        let awaited = if flow.reply == 0 { state::OPENING } else { state::REPLIED };
        packet.key.protocol == protocol::UDP && flow.state == awaited
    }
}

/// Follows the sequence numbers of a packet that [`is_steady`].
#[inline(always)]
pub fn track(entry: &mut Flow, packet: &Packet) {
    if packet.key.protocol == protocol::TCP && packet.segment.flags != 0 {
        entry.track(&packet.segment);
    }
}

/// The state after a datagram.
#[inline(always)]
pub fn after_datagram(flow: &Flow, now: u32) -> u8 {
    match flow.state {
        state::OPENING if flow.reply != 0 => state::REPLIED,
        state::REPLIED if flow.reply == 0 || tick::since(flow.created, now) >= UDP_STREAM => {
            state::ESTABLISHED
        }
        unchanged => unchanged,
    }
}
