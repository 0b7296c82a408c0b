//! A TCP connection's or SCTP association's life, as far as a translator must follow it.
//!
//! Every segment is forwarded, but only one that its receiver would accept changes the state
//! (RFC 5961). Missing an end costs a table entry for a while; a false end costs a connection.

mod numbers;
mod segment;
#[cfg(test)]
mod tests;
mod time_wait;

use segment::{SILENCE, fact};
pub use segment::{Segment, flags};
pub use time_wait::*;

use crate::backend_id::{KEEPS_PORT, MAY_MOVE};
use crate::{Flow, state, tick};

/// How far past the backend's first sequence number the client's first acknowledgement may be.
/// A SYN-ACK may carry data.
const FIRST_WINDOW: u32 = 1 << 16;

/// What a segment says of its connection.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Event {
    Nothing,
    /// The backend answered a SYN as part of another connection.
    Challenged,
    Answered,
    /// The handshake is complete, or the open connection goes on.
    Progress,
    Reset,
    /// Traffic after an RST, which the receiver therefore never got.
    Revived,
    /// From a backend whose client has abandoned the connection. The kernel's conntrack has forgotten
    /// it, and would take the segment for a new one in the other direction.
    Leftover,
}

/// The state after `event`. It may be applied again to a state that another CPU has changed.
#[inline]
pub const fn next_state(current: u8, event: Event, own: &Flow, peer: &Flow) -> u8 {
    match (current, event) {
        (state::CLOSED, _) => state::CLOSED,
        (_, Event::Reset) => state::RESET,
        (state::OPENING, Event::Answered) => state::REPLIED,
        (state::REPLIED | state::ESTABLISHED | state::HALF_CLOSED, Event::Progress)
        | (state::RESET, Event::Revived) => {
            match (own.finished & fact::FIN) + (peer.finished & fact::FIN) {
                0 => state::ESTABLISHED,
                1 => state::HALF_CLOSED,
                _ => state::CLOSED,
            }
        }
        _ => current,
    }
}

/// Records a TCP segment of the direction `own`.
#[inline]
pub fn observe(own: &mut Flow, peer: &mut Flow, current: u8, segment: &Segment) -> Event {
    if current == state::CLOSED {
        let is_whole = segment.flags == flags::ACK && segment.acknowledgement == peer.sent();
        let (from_client, reply) = (own.reply == 0, if own.reply == 0 { peer } else { own });
        if is_whole && from_client == (reply.finished & fact::PASSIVE_CLOSE != 0) {
            reply.finished |= fact::LAST_ACK;
        }
        Event::Nothing
    } else if segment.has(flags::RST) {
        observe_reset(own, peer, current, segment)
    } else if segment.has(flags::SYN) {
        let event = observe_syn(own, peer, current, segment);
        if event != Event::Nothing {
            own.set_numbers(segment.end.wrapping_add(1), segment.acknowledgement.wrapping_sub(1));
            peer.set_numbers(segment.acknowledgement, segment.sequence);
        }
        event
    } else if current == state::RESET && (own.finished | peer.finished) & fact::ABANDONED != 0 {
        if own.reply == 0 { Event::Nothing } else { Event::Leftover }
    } else if current == state::OPENING {
        if own.reply == 0 { Event::Nothing } else { Event::Challenged }
    } else if current == state::REPLIED && !completes_handshake(own, peer, segment) {
        Event::Nothing
    } else if segment.has(flags::FIN) {
        observe_fin(own, peer, current, segment)
    } else if own.track(segment) {
        progress(own, peer, current)
    } else {
        Event::Nothing
    }
}

/// The same for an SCTP packet, whose verification tag decides.
#[inline]
pub fn observe_sctp(own: &mut Flow, peer: &mut Flow, current: u8, packet: &Segment) -> Event {
    let tag = packet.acknowledgement;
    if packet.has(flags::SYN) {
        let event = observe_syn(own, peer, current, packet);
        if event != Event::Nothing {
            (own.handshake, peer.handshake) = (tag, packet.sequence);
        }
        return event;
    }
    // An ABORT may reflect the tag that its sender was given.
    let reflected = packet.has(flags::RST) && tag == peer.handshake;
    let imported = own.handshake == 0 && current > state::REPLIED;
    if tag != own.handshake && !reflected && !imported {
        Event::Nothing
    } else if packet.has(flags::RST) {
        reset(own, current)
    } else if (own.finished | peer.finished) & fact::ABANDONED != 0 {
        Event::Nothing
    } else if packet.has(flags::FIN) {
        own.finished |= fact::FIN;
        Event::Progress
    } else {
        progress(own, peer, current)
    }
}

#[inline]
fn observe_syn(own: &mut Flow, peer: &mut Flow, current: u8, syn: &Segment) -> Event {
    if own.reply == 0 {
        if current > state::REPLIED {
            own.finished |= fact::SYN;
            // The answer must take the slow path, to be noticed.
            peer.generation = peer.generation.wrapping_sub(1);
            if peer.may_be_offloaded() {
                peer.next_hop.start_afresh();
            }
        }
        Event::Nothing
    } else if !syn.has(flags::ACK) {
        Event::Nothing
    } else if current <= state::REPLIED {
        (own.finished, peer.finished) = (own.finished & !MAY_MOVE, peer.finished & !MAY_MOVE);
        Event::Answered
    } else if peer.finished & (fact::SYN | fact::CHALLENGED) != 0 {
        // Both ends had forgotten the connection, and have begun another on its ports.
        (own.finished, peer.finished) = (own.finished & KEEPS_PORT, peer.finished & KEEPS_PORT);
        Event::Progress
    } else {
        Event::Nothing
    }
}

/// Only a client that heard the backend knows its number, so a forged flood stays unconfirmed. Data
/// from the backend is as good a proof.
#[inline]
fn completes_handshake(own: &mut Flow, peer: &mut Flow, segment: &Segment) -> bool {
    let proven = if own.reply == 0 {
        segment.acknowledgement.wrapping_sub(own.handshake) < FIRST_WINDOW
    } else {
        segment.end != segment.sequence
    };
    if proven {
        // The client's first number is known from the SYN-ACK, unless layout 1 saw that.
        let sent = if own.reply == 0 && own.sent() != 0 { own.sent() } else { segment.sequence };
        own.set_numbers(sent, segment.acknowledgement);
        peer.set_numbers(segment.acknowledgement, sent);
    }
    proven
}

#[inline]
fn observe_reset(own: &mut Flow, peer: &Flow, current: u8, segment: &Segment) -> Event {
    let accepted = if current == state::OPENING && own.reply != 0 {
        // A SYN may have carried data.
        let acknowledged = segment.acknowledgement.wrapping_sub(own.handshake).wrapping_sub(1);
        segment.has(flags::ACK) && acknowledged <= u16::MAX.into()
    } else if current <= state::REPLIED {
        segment.sequence == peer.handshake.wrapping_add(1) || segment.sequence == own.sent()
    } else if own.sent() == 0 && peer.sent() == 0 {
        // No numbers are known, so it gets the long timeout of a half-closed connection.
        own.finished |= fact::FIN;
        return Event::Progress;
    } else {
        numbers::accepts_reset(own, peer, segment.sequence)
    };
    if accepted { reset(own, current) } else { Event::Nothing }
}

#[inline]
fn reset(own: &mut Flow, current: u8) -> Event {
    if current <= state::REPLIED || own.finished & (fact::SYN | fact::CHALLENGED) != 0 {
        own.finished |= fact::ABANDONED;
    }
    Event::Reset
}

#[inline]
fn observe_fin(own: &mut Flow, peer: &Flow, current: u8, segment: &Segment) -> Event {
    if current == state::RESET || !numbers::accepts_fin(own, peer, segment) {
        return Event::Nothing;
    }
    let follows = peer.finished & fact::FIN != 0 && segment.acknowledgement == peer.sent();
    own.finished |= fact::FIN | if follows && own.reply != 0 { fact::PASSIVE_CLOSE } else { 0 };
    own.set_numbers(segment.end.wrapping_add(1), segment.acknowledgement);
    Event::Progress
}

#[inline]
fn progress(own: &mut Flow, peer: &mut Flow, current: u8) -> Event {
    if peer.finished & fact::SYN != 0 {
        peer.finished = peer.finished & !fact::SYN | fact::CHALLENGED;
    } else if own.finished & (fact::SYN | fact::CHALLENGED) != 0 {
        own.finished &= !(fact::SYN | fact::CHALLENGED);
    }
    if current == state::RESET { Event::Revived } else { Event::Progress }
}

/// Whether a bare SYN with this sequence number starts another connection on the flow's ports.
#[inline]
pub const fn is_superseded(own: &Flow, peer: &Flow, sequence: u32, now: u32) -> bool {
    match own.state {
        state::RESET => true,
        _ if own.reply != 0 => own.state == state::CLOSED,
        // A late copy of the connection's own SYN must not cost it its last ACK.
        state::CLOSED => is_over(peer, now) || own.sent().wrapping_sub(sequence) >= FIRST_WINDOW,
        // A handshake that is younger may be a live one, which a stray SYN must not end.
        state::OPENING | state::REPLIED => {
            peer.handshake != sequence && tick::since(own.created, now) >= tick::SECOND
        }
        // It is sent again, and the backend has had time to answer the first.
        _ => {
            own.finished & fact::SYN != 0
                && tick::since(own.seen, now) >= tick::SECOND / 2
                && tick::since(peer.seen, now) > SILENCE
        }
    }
}

/// Whether a bare SYN with this sequence number repeats one that the backend has refused or ignored,
/// on a flow that may move.
#[inline]
pub const fn is_retry(request: &Flow, reply: &Flow, sequence: u32, now: u32) -> bool {
    let is_refused =
        request.reply == 0 && reply.handshake == sequence && request.state == state::RESET;
    request.may_move() && (is_refused || is_ignored(request, reply, sequence, now))
}

/// Whether it repeats one that has had no answer.
#[inline]
pub const fn is_ignored(request: &Flow, reply: &Flow, sequence: u32, now: u32) -> bool {
    request.reply == 0
        && reply.handshake == sequence
        && request.state == state::OPENING
        && tick::since(request.created, now) >= crate::health::SHORTEST_RETRY
}

/// Makes a reply entry one that turns a late answer away, and holds its port against nobody.
#[inline]
pub const fn abandon(reply: &mut Flow) {
    (reply.state, reply.finished) = (state::CLOSED, fact::LAST_ACK | fact::PASSIVE_CLOSE);
}

/// Whether the backend of an open connection owes an acknowledgement, and has been silent for longer
/// than its entry may lag. It is then stuck at `reply.handshake`.
#[inline]
pub const fn is_stalled(request: &Flow, reply: &Flow, now: u32) -> bool {
    matches!(request.state, state::ESTABLISHED | state::HALF_CLOSED)
        && request.sent() != 0
        && reply.sent() != 0
        && request.sent().wrapping_sub(reply.handshake).cast_signed() > 0
        && tick::since(reply.seen, now) > tick::SECOND
}
