//! What netfilter's netlink subsystems have in common.

use std::io;
use std::net::IpAddr;

use netlink_bindings::nftables::{Nfgenmsg, Request};

use super::raw::Raw;
use super::socket::Socket;

const NFTABLES: u16 = 10;

/// An address family, as netfilter numbers them.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Family {
    V4 = 2,
    V6 = 10,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub const fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// As in `nft add table ip6` and `ip6tables`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::V4 => "ip",
            Self::V6 => "ip6",
        }
    }
}

pub fn open() -> io::Result<Socket> {
    Socket::open(libc::NETLINK_NETFILTER)
}

/// A request for which the bindings have no operation.
pub fn request(subsystem: u8, command: u8, family: Family) -> Raw {
    let kind = u16::from_be_bytes([subsystem, command]);
    Raw::new(libc::NETLINK_NETFILTER, kind, 0, &[family as u8, 0, 0, 0])
}

/// Sends one or more requests to nftables, of which all take effect or none.
pub fn transact(requests: impl Iterator<Item = Raw>) -> io::Result<()> {
    let mut header = Nfgenmsg::new();
    header.set_res_id(NFTABLES);
    let begin = Raw::of(&Request::new().op_batch_begin_do(&header));
    let end = Raw::of(&Request::new().op_batch_end_do(&header));
    let batch: Vec<_> = [begin].into_iter().chain(requests).chain([end]).collect();
    // Before Linux 6.10 the end of a batch is not acknowledged.
    open()?.execute_all(&batch, batch.len() - 2)
}
