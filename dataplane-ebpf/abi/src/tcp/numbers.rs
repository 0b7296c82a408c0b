//! How far each direction has sent and acknowledged.
//!
//! Windows are not followed: their scale is only in the handshake, and an entry has no room for it.

use super::segment::{Segment, fact};
use crate::Flow;

/// A segment further than this from the last is taken for a stray. A sender whose data was lost on
/// the way here sends it again in order, so the numbers always catch up.
const NEAR: u32 = 1 << 22;
/// What a receiver may have got without acknowledging it yet: two aggregated packets.
const UNACKNOWLEDGED: u32 = 1 << 17;
/// How much data before a FIN may have been lost. Receivers have a window of about this, at least.
const GAP: u32 = 1 << 16;
const LARGEST_WINDOW: u32 = 1 << 30;

#[doc(hidden)]
impl Flow {
    /// The sequence number after the last that this direction has sent; zero if that is not known.
    /// `handshake` is then the highest that it has acknowledged.
    #[inline]
    pub const fn sent(&self) -> u32 {
        self.reserved
    }

    #[inline]
    pub const fn set_numbers(&mut self, sent: u32, acknowledged: u32) {
        (self.reserved, self.handshake) = (sent, acknowledged);
    }

    /// For a connection that has ended: whether the segment is none that it sent before.
    #[inline]
    pub const fn is_beyond_its_end(&self, segment: &Segment) -> bool {
        self.sent() != 0 && self.sent().wrapping_sub(segment.sequence) >= NEAR
    }

    /// Follows an ordinary segment of an open connection. False for a stray.
    #[inline]
    pub const fn track(&mut self, segment: &Segment) -> bool {
        let ahead = segment.end.wrapping_sub(self.sent());
        if self.sent() == 0 {
            self.set_numbers(segment.end, segment.acknowledgement);
            return true;
        }
        if ahead.wrapping_add(NEAR) >= 2 * NEAR {
            return false;
        }
        if ahead < NEAR && segment.end != segment.sequence {
            self.reserved = segment.end;
        }
        if segment.acknowledgement.wrapping_sub(self.handshake).cast_signed() > 0 {
            self.handshake = segment.acknowledgement;
        }
        true
    }
}

/// A receiver takes an RST only with exactly the number that it expects next. With more in flight
/// than [`UNACKNOWLEDGED`], its acknowledgements draw further RSTs, and the last of those matches.
#[inline]
pub(super) const fn accepts_reset(own: &Flow, peer: &Flow, sequence: u32) -> bool {
    let after_fin = own.finished & fact::FIN != 0 && sequence.wrapping_add(1) == own.sent();
    let is_next = own.sent() != 0 && sequence == own.sent() || after_fin;
    if peer.sent() == 0 {
        return is_next;
    }
    sequence == peer.handshake
        || is_next && own.sent().wrapping_sub(peer.handshake) <= UNACKNOWLEDGED
}

#[inline]
pub(super) const fn accepts_fin(own: &Flow, peer: &Flow, fin: &Segment) -> bool {
    if peer.sent() == 0 {
        return own.sent() == 0 || follows(own.sent(), fin);
    }
    (follows(peer.handshake, fin) || own.sent() != 0 && follows(own.sent(), fin))
        && peer.sent().wrapping_add(NEAR).wrapping_sub(fin.acknowledgement) < LARGEST_WINDOW
}

/// Whether the FIN itself is at `next`, a little after, or just before, as when it is sent again.
#[inline]
const fn follows(next: u32, fin: &Segment) -> bool {
    let length = fin.end.wrapping_sub(fin.sequence);
    fin.end.wrapping_add(1).wrapping_sub(next) <= GAP.wrapping_add(length)
}
