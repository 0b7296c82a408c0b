//! When a closed connection's source port can reach the same backend again.
//!
//! A backend that closed first stays in TIME-WAIT. The reply entry holds the port meanwhile, and in
//! place of its own numbers keeps the two that the backend compares a new SYN with.

use super::segment::{SILENCE, Segment, fact};
use crate::{Flow, state, tick};

/// Linux's minute, and the second by which `seen` may lag.
pub const TIME_WAIT: u32 = 61 * tick::SECOND;

/// Whether the flow with this reply entry has ended, and its ends have nothing more to send.
#[inline]
pub const fn is_over(reply: &Flow, now: u32) -> bool {
    let is_silent = reply.finished & fact::LAST_ACK != 0 || tick::since(reply.seen, now) > SILENCE;
    reply.state == state::RESET || reply.state == state::CLOSED && is_silent
}

/// Whether the backend of the flow with this reply entry may be in TIME-WAIT.
#[inline]
pub const fn may_be_in_time_wait(reply: &Flow, now: u32) -> bool {
    reply.state == state::CLOSED
        && reply.finished & fact::PASSIVE_CLOSE == 0
        && tick::since(reply.seen, now) <= TIME_WAIT
}

/// Whether this is the client's FIN, or its acknowledgement of the backend's.
#[inline]
pub const fn is_last_segment(request: &Flow, segment: &Segment) -> bool {
    request.sent().wrapping_sub(segment.end) <= 1
}

/// `timestamp` is that of the client's last segment; zero for none.
#[inline]
pub const fn note_time_wait(request: &Flow, reply: &mut Flow, timestamp: u32) {
    reply.set_numbers(timestamp, request.sent());
}

/// Whether a backend in TIME-WAIT takes a SYN with these numbers for a new connection (RFC 6191).
#[inline]
pub const fn time_wait_accepts(reply: &Flow, sequence: u32, timestamp: u32) -> bool {
    let (last_timestamp, next_sequence) = (reply.sent(), reply.handshake);
    if timestamp != 0 && last_timestamp != 0 && timestamp != last_timestamp {
        timestamp.wrapping_sub(last_timestamp).cast_signed() > 0
    } else {
        sequence.wrapping_sub(next_sequence).cast_signed() > 0
    }
}
