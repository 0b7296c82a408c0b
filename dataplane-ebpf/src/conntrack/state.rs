//! A flow's life, as far as a translator must follow it.

use weir_abi::{Flow, Forwarding, protocol, reach, state, tick};

use crate::packet::{Packet, tcp_flags};

/// How far past the backend's first sequence number the client's first acknowledgement may be.
const FIRST_WINDOW: u32 = 1 << 20;
/// A one-way reply that lasts this long is a stream, not the answer to a query.
const UDP_STREAM: u32 = 2 * tick::SECOND;
/// A live backend answers any SYN, if only to challenge it.
const SILENCE: u32 = 3 * tick::SECOND;

/// Whether the entry was checked against the current routes and backends within the last second.
#[inline(always)]
pub fn is_fresh(flow: &Flow, generation: u32, now: u32) -> bool {
    flow.generation == generation && tick::since(flow.seen, now) < tick::SECOND
}

/// The same, and if the flow is direct, its neighbour had answered by then.
#[inline(always)]
pub fn is_checked(flow: &Flow, generation: u32, now: u32) -> bool {
    is_fresh(flow, generation, now)
        && (flow.forwarding() != Forwarding::Direct || flow.next_hop.reach != reach::UNRESOLVED)
}

/// Whether this packet leaves the flow's state as it is.
#[inline(always)]
pub fn is_steady(flow: &Flow, packet: &Packet) -> bool {
    if flow.state == state::ESTABLISHED {
        packet.flags & !tcp_flags::ACK == 0
    } else {
        let awaited = if flow.reply == 0 { state::OPENING } else { state::REPLIED };
        packet.key.protocol == protocol::UDP && flow.state == awaited
    }
}

#[inline(always)]
pub fn is_over(flow: &Flow) -> bool {
    matches!(flow.state, state::CLOSED | state::RESET)
}

/// Whether a bare SYN starts another connection on this flow's ports.
#[inline(always)]
pub fn is_superseded(flow: &Flow, peer: &Flow, syn: &Packet, now: u32) -> bool {
    let repeated = peer.handshake == syn.sequence;
    match flow.state {
        state::CLOSED | state::RESET => true,
        _ if flow.reply != 0 => false,
        state::OPENING | state::REPLIED => !repeated,
        _ => flow.finished != 0 || repeated && tick::since(peer.seen, now) > SILENCE,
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

/// The state after a segment, which may also change what the entries remember of the handshake.
#[inline(always)]
pub fn after_segment(flow: &mut Flow, peer: &mut Flow, packet: &Packet, confirmed: bool) -> u8 {
    if packet.flags & tcp_flags::RST != 0 {
        return state::RESET;
    }
    if packet.flags & tcp_flags::SYN != 0 {
        peer.handshake = packet.sequence;
        if flow.reply == 0 || flow.state == state::ESTABLISHED {
            return flow.state;
        }
        (flow.finished, peer.finished) = (0, 0);
        return state::REPLIED;
    }
    if packet.flags & tcp_flags::FIN != 0 {
        flow.finished = 1;
    }
    let open = match flow.state {
        state::OPENING => false,
        // Only a client that heard the backend knows this number, so forged floods stay pending.
        state::REPLIED => {
            flow.reply == 0 && packet.acknowledgement.wrapping_sub(flow.handshake) < FIRST_WINDOW
        }
        // Traffic after an RST shows that the endpoints did not accept it.
        state::RESET => confirmed,
        _ => true,
    };
    match (open, flow.finished + peer.finished) {
        (false, _) => flow.state,
        (true, 0) => state::ESTABLISHED,
        (true, 1) => state::HALF_CLOSED,
        (true, _) => state::CLOSED,
    }
}
