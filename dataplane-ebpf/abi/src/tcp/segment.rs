//! What a segment carries, and what an entry remembers of those that it has seen.

use crate::tick;

/// TCP's flags. SCTP's chunks are mapped to them, and UDP has none.
pub mod flags {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
    pub const ALL: u8 = FIN | SYN | RST | ACK;
}

/// The bits of [`Flow::finished`].
pub(super) mod fact {
    pub const FIN: u8 = 1;
    /// The backend's FIN acknowledged the client's, so the backend does not enter TIME-WAIT.
    pub const PASSIVE_CLOSE: u8 = 1 << 1;
    /// The client has sent a SYN on an open connection, and nothing has followed.
    pub const SYN: u8 = 1 << 2;
    /// It was reset in its handshake, or for the next connection on its ports.
    pub const ABANDONED: u8 = 1 << 3;
    /// In the reply entry: the second FIN has been acknowledged.
    pub const LAST_ACK: u8 = 1 << 4;
    /// In place of [`SYN`], once the backend has shown that it is there.
    pub const CHALLENGED: u8 = 1 << 5;
}

/// A live backend answers any SYN, if only to challenge it.
pub(super) const SILENCE: u32 = 3 * tick::SECOND;

/// For SCTP, `sequence` is an INIT's tag, and `acknowledgement` the packet's verification tag.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    pub sequence: u32,
    /// The sequence number after its data.
    pub end: u32,
    pub acknowledgement: u32,
    pub flags: u8,
}

impl Segment {
    /// Whether it has SYN, FIN or RST.
    #[inline]
    pub const fn opens_or_closes(&self) -> bool {
        self.has(!flags::ACK)
    }

    #[inline]
    pub(super) const fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}
