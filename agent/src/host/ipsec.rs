//! The node's IPsec (xfrm) policies.

use std::io;
use std::net::IpAddr;

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;

use crate::netlink::netfilter::Family;
use crate::netlink::{Message, Raw, Socket, errno, flag};

// From <linux/xfrm.h>, which the bindings do not cover.
const GET_POLICY: u16 = 0x15;
const SECURITY_ASSOCIATION_EXPIRED: u16 = 0x18;
/// The groups that tell of expired policies and of changed ones.
pub(super) const GROUPS: [u32; 2] = [2, 4];
/// Higher directions are those of a single socket's policies.
const DIRECTIONS: [&str; 3] = ["in", "out", "fwd"];

/// The start of `struct xfrm_userpolicy_info`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Info {
    destination: [u8; 16],
    source: [u8; 16],
    ports: [u16; 4],
    family: u16,
    destination_length: u8,
    source_length: u8,
    unused: [u8; 116],
    direction: u8,
    action: u8,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Policy {
    pub source: IpNet,
    pub destination: IpNet,
    pub direction: &'static str,
}

/// The first policy of each family that has any. None in a kernel without xfrm.
pub fn first_policies() -> io::Result<Vec<Policy>> {
    let mut socket = match Socket::open(libc::NETLINK_XFRM) {
        Err(error) if errno(&error) == Some(libc::EPROTONOSUPPORT) => return Ok(Vec::new()),
        opened => opened?,
    };
    let mut first = [None, None];
    socket.ask(&Raw::new(libc::NETLINK_XFRM, GET_POLICY, flag::DUMP, &[]), |answer| {
        if let Some(policy) = policy(answer) {
            first[usize::from(policy.source.addr().is_ipv6())].get_or_insert(policy);
        }
    })?;
    Ok(first.into_iter().flatten().collect())
}

/// Whether a notification of [`GROUPS`] is about a policy.
pub(super) fn changes_policies(message: Message<'_>) -> bool {
    message.kind != SECURITY_ASSOCIATION_EXPIRED
}

fn policy(answer: &[u8]) -> Option<Policy> {
    let info: Info = bytemuck::pod_read_unaligned(answer.get(..size_of::<Info>())?);
    let network = |bytes: [u8; 16], length| {
        let [a, b, c, d, ..] = bytes;
        let ipv4 = info.family == Family::V4 as u16;
        IpNet::new(if ipv4 { IpAddr::from([a, b, c, d]) } else { bytes.into() }, length).ok()
    };
    Some(Policy {
        source: network(info.source, info.source_length)?,
        destination: network(info.destination, info.destination_length)?,
        direction: DIRECTIONS.get(usize::from(info.direction))?,
    })
}
