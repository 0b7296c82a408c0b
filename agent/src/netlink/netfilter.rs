//! What netfilter's netlink subsystems have in common.

use std::io;

use nix::sys::socket::SockProtocol;

use super::socket::{Attributes, Message, Request, Socket};

const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;

/// An address family, as netfilter numbers them.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Family {
    V4 = 2,
    V6 = 10,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    /// As in `nft add table ip6` and `ip6tables`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::V4 => "ip",
            Self::V6 => "ip6",
        }
    }
}

pub fn open() -> io::Result<Socket> {
    Socket::open(SockProtocol::NetlinkNetFilter)
}

pub fn request(subsystem: u8, command: u8, flags: u16, family: u8) -> Request {
    Request::new(u16::from_be_bytes([subsystem, command]), flags, &[family, 0, 0, 0])
}

/// What follows the header, which has four bytes in generic netlink too.
pub fn attributes(message: Message<'_>) -> Attributes<'_> {
    message.split::<[u8; 4]>().map(|(_, attributes)| attributes).unwrap_or_default()
}

/// Sends one or more requests, of which all take effect or none.
pub fn transact(subsystem: u8, requests: impl Iterator<Item = Request>) -> io::Result<()> {
    let mark = |kind| Request::new(kind, 0, &[0, 0, 0, subsystem]);
    let batch: Vec<_> =
        [mark(BATCH_BEGIN)].into_iter().chain(requests).chain([mark(BATCH_END)]).collect();
    let last_request = batch.len() - 2;
    open()?.execute_all(batch, last_request)
}
