//! Decodes rtnetlink's messages.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;

use super::snapshot::{HostAddress, Link, Route};
use crate::netlink::{Attributes, Message, Request, after, flag, read};

const IPV4: u8 = 2;
const IPV6: u8 = 10;
const IFLA_XDP_PROG_ID: u16 = 4;
const IFA_FLAGS: u16 = 8;
const RTA_VIA: u16 = 18;
const RTNH_F_DEAD: u8 = 1;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

/// `struct ifinfomsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct LinkHeader {
    family: u8,
    padding: u8,
    hardware: u16,
    index: u32,
    flags: i32,
    change: u32,
}

/// `struct ifaddrmsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct AddressHeader {
    family: u8,
    prefix_length: u8,
    flags: u8,
    scope: u8,
    index: u32,
}

/// `struct rtmsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RouteHeader {
    family: u8,
    prefix_length: u8,
    source_length: u8,
    tos: u8,
    table: u8,
    protocol: u8,
    scope: u8,
    kind: u8,
    flags: u32,
}

/// `struct rtnexthop`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct NextHopHeader {
    length: u16,
    flags: u8,
    weight: u8,
    index: u32,
}

/// `struct ndmsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct NeighbourHeader {
    family: u8,
    padding: [u8; 3],
    index: u32,
    state: u16,
    flags: u8,
    kind: u8,
}

pub fn dump_links() -> Request {
    Request::new(libc::RTM_GETLINK, flag::DUMP, &LinkHeader::zeroed())
        .value(libc::IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS)
}

pub fn dump_addresses() -> Request {
    Request::new(libc::RTM_GETADDR, flag::DUMP, &AddressHeader::zeroed())
}

pub fn dump_routes() -> Request {
    Request::new(libc::RTM_GETROUTE, flag::DUMP, &RouteHeader::zeroed())
}

pub fn dump_neighbours() -> Request {
    Request::new(libc::RTM_GETNEIGH, flag::DUMP, &NeighbourHeader::zeroed())
}

pub fn link(message: Message<'_>) -> Option<Link> {
    let (header, attributes) = message.split::<LinkHeader>()?;
    // A bridge reports on its ports under a family of its own, and even "deletes" them.
    if header.family != 0 {
        return None;
    }
    let info = attributes.nested(libc::IFLA_LINKINFO).unwrap_or_default();
    let xdp = attributes.nested(libc::IFLA_XDP).unwrap_or_default();
    Some(Link {
        index: header.index,
        name: attributes.text(libc::IFLA_IFNAME)?,
        kind: info.text(libc::IFLA_INFO_KIND).unwrap_or_default(),
        hardware: header.hardware,
        up: header.flags & libc::IFF_UP != 0,
        carrier: header.flags & libc::IFF_LOWER_UP != 0,
        mtu: attributes.get(libc::IFLA_MTU).unwrap_or(0),
        link_address: attributes.get(libc::IFLA_ADDRESS).unwrap_or_default(),
        master: attributes.get(libc::IFLA_MASTER).filter(|master| *master != 0),
        parent: attributes.get(libc::IFLA_LINK).filter(|parent| *parent != 0),
        peer_netns: attributes.get(libc::IFLA_LINK_NETNSID),
        xdp_program: xdp.get(IFLA_XDP_PROG_ID),
    })
}

/// With its device's index.
pub fn address(message: Message<'_>) -> Option<(u32, HostAddress)> {
    let (header, attributes) = message.split::<AddressHeader>()?;
    if !matches!(header.family, IPV4 | IPV6) {
        return None;
    }
    // On a point-to-point link, the other attribute is the peer's address.
    let ip = attributes.address(libc::IFA_LOCAL).or(attributes.address(libc::IFA_ADDRESS))?;
    let flags = attributes.get::<u32>(IFA_FLAGS).unwrap_or(header.flags.into());
    let unusable = libc::IFA_F_DEPRECATED | libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED;
    let address = HostAddress {
        network: IpNet::new(ip, header.prefix_length).ok()?,
        global: header.scope < libc::RT_SCOPE_LINK,
        // For IPv6 the same bit marks a temporary address, which is as poor a choice.
        secondary: flags & libc::IFA_F_SECONDARY != 0,
        preferred: flags & unusable == 0,
    };
    Some((header.index, address))
}

#[derive(Clone, Copy)]
pub struct NextHop {
    pub index: u32,
    pub gateway: bool,
    /// Its device is down, while the route lives on through another.
    pub dead: bool,
}

pub fn route(message: Message<'_>) -> Option<(Route, Vec<NextHop>)> {
    let (header, attributes) = message.split::<RouteHeader>()?;
    let unspecified: IpAddr = match header.family {
        IPV4 => Ipv4Addr::UNSPECIFIED.into(),
        IPV6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    if header.flags & libc::RTM_F_CLONED != 0 {
        return None;
    }
    let destination = attributes.address(libc::RTA_DST).unwrap_or(unspecified);
    let route = Route {
        prefix_length: header.prefix_length,
        destination,
        table: attributes.get(libc::RTA_TABLE).unwrap_or(header.table.into()),
        metric: attributes.get(libc::RTA_PRIORITY).unwrap_or(0),
        tos: header.tos,
        local: header.kind == libc::RTN_LOCAL,
    };
    if !matches!(header.kind, libc::RTN_UNICAST | libc::RTN_LOCAL) {
        return Some((route, Vec::new()));
    }

    let has_gateway =
        |hop: Attributes<'_>| hop.bytes(libc::RTA_GATEWAY).or(hop.bytes(RTA_VIA)).is_some();
    let single = attributes.get(libc::RTA_OIF).map(|index| NextHop {
        index,
        gateway: has_gateway(attributes),
        dead: false,
    });
    let mut hops = Vec::from_iter(single);
    let mut rest = attributes.bytes(libc::RTA_MULTIPATH).unwrap_or_default();
    while let Some(hop) = read::<NextHopHeader>(rest)
        && let Some(details) = rest.get(size_of::<NextHopHeader>()..hop.length.into())
    {
        let (gateway, dead) = (has_gateway(Attributes(details)), hop.flags & RTNH_F_DEAD != 0);
        hops.push(NextHop { index: hop.index, gateway, dead });
        rest = after(rest, hop.length.into());
    }
    Some((route, hops))
}

/// A neighbour by its device and address.
pub type NeighbourKey = (u32, IpAddr);

/// With its link address, if it has a usable one.
pub fn neighbour(message: Message<'_>) -> Option<(NeighbourKey, Option<[u8; 6]>)> {
    let (header, attributes) = message.split::<NeighbourHeader>()?;
    let address = attributes.address(libc::NDA_DST)?;
    let usable = header.state & (libc::NUD_INCOMPLETE | libc::NUD_FAILED) == 0;
    (matches!(header.family, IPV4 | IPV6) && !address.is_multicast())
        .then(|| ((header.index, address), attributes.get(libc::NDA_LLADDR).filter(|_| usable)))
}
