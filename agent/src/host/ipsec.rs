//! The node's IPsec (xfrm) policies.

use std::io;
use std::net::IpAddr;

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use netlink_bindings::utils::find_attr;

use crate::netlink::netfilter::Family;
use crate::netlink::{Message, Raw, Socket, errno, flag};

// From <linux/xfrm.h>, which the bindings do not cover.
const GET_POLICY: u16 = 0x15;
const SECURITY_ASSOCIATION_EXPIRED: u16 = 0x18;
/// The groups that tell of expired policies and of changed ones.
pub(super) const GROUPS: [u32; 2] = [2, 4];
/// Higher directions are those of a single socket's policies.
const DIRECTIONS: [&str; 3] = ["in", "out", "fwd"];
/// Where the attributes start.
const INFO_LENGTH: usize = 168;
const TEMPLATES: u16 = 5;
const MARK: u16 = 21;
const INTERFACE_ID: u16 = 31;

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
    protocol: u8,
    unused: [u8; 107],
    priority: u32,
    index: u32,
    direction: u8,
    action: u8,
    flags: [u8; 2],
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Policy {
    pub source: IpNet,
    pub destination: IpNet,
    pub direction: &'static str,
}

/// The packets that an outbound policy is for.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Selector {
    pub source: IpNet,
    pub destination: IpNet,
    /// Zero for any, like the port.
    pub protocol: u8,
    pub destination_port: u16,
    /// The lowest wins.
    pub priority: u32,
    /// False if the policy lets them pass as they are.
    pub protects: bool,
}

#[derive(Default)]
pub struct Policies {
    /// The first of each family that has any.
    pub first: Vec<Policy>,
    /// Of those that select by addresses, protocol and destination port alone.
    pub outbound: Vec<Selector>,
}

/// There are none in a kernel without xfrm.
pub fn read() -> io::Result<Policies> {
    let mut socket = match Socket::open(libc::NETLINK_XFRM) {
        Err(error) if errno(&error) == Some(libc::EPROTONOSUPPORT) => {
            return Ok(Policies::default());
        }
        opened => opened?,
    };
    let (mut first, mut outbound) = ([None, None], Vec::new());
    socket.ask(&Raw::new(libc::NETLINK_XFRM, GET_POLICY, flag::DUMP, &[]), |answer| {
        if let Some((info, policy)) = policy(answer) {
            outbound.extend(selector(
                &info,
                &policy,
                answer.get(INFO_LENGTH..).unwrap_or_default(),
            ));
            first[usize::from(policy.source.addr().is_ipv6())].get_or_insert(policy);
        }
    })?;
    Ok(Policies { first: first.into_iter().flatten().collect(), outbound })
}

/// Whether a notification of [`GROUPS`] is about a policy.
pub(super) fn changes_policies(message: Message<'_>) -> bool {
    message.kind != SECURITY_ASSOCIATION_EXPIRED
}

fn policy(answer: &[u8]) -> Option<(Info, Policy)> {
    let info: Info = bytemuck::pod_read_unaligned(answer.get(..size_of::<Info>())?);
    let network = |bytes: [u8; 16], length| {
        let [a, b, c, d, ..] = bytes;
        let ipv4 = info.family == Family::V4 as u16;
        IpNet::new(if ipv4 { IpAddr::from([a, b, c, d]) } else { bytes.into() }, length).ok()
    };
    let policy = Policy {
        source: network(info.source, info.source_length)?,
        destination: network(info.destination, info.destination_length)?,
        direction: DIRECTIONS.get(usize::from(info.direction))?,
    };
    Some((info, policy))
}

fn selector(info: &Info, policy: &Policy, attributes: &[u8]) -> Option<Selector> {
    let [destination_port, _, source_port, _] = info.ports;
    let has = |kind| find_attr(attributes, kind).is_some();
    let applies = policy.direction == "out" && source_port == 0 && !has(MARK) && !has(INTERFACE_ID);
    applies.then(|| Selector {
        source: policy.source,
        destination: policy.destination,
        protocol: info.protocol,
        destination_port: u16::from_be(destination_port),
        priority: info.priority,
        protects: info.action != 0 || has(TEMPLATES),
    })
}
