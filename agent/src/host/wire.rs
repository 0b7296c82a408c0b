//! Turns rtnetlink's messages into the snapshot's types.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_bindings::traits::NetlinkRequest;
use netlink_bindings::utils::{IterableChunks, find_attr, nla_align_up};
use netlink_bindings::{rt_addr, rt_link, rt_neigh, rt_route, rt_rule};

use super::snapshot::{HostAddress, Link, PolicyRule, Route};
use crate::netlink::netfilter::Family;
use crate::netlink::{Message, text};

const IPV4: u8 = 2;
const IPV6: u8 = 10;
const RTA_VIA: u16 = 18;
const RTA_ENCAP_TYPE: u16 = 21;
const RTNH_F_DEAD: u8 = 1;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

pub fn dump_links() -> impl NetlinkRequest {
    let mut request = rt_link::Request::new().op_getlink_dump(&rt_link::Ifinfomsg::new());
    request.encode().push_ext_mask(RTEXT_FILTER_SKIP_STATS);
    request
}

pub fn dump_addresses() -> impl NetlinkRequest {
    rt_addr::Request::new().op_getaddr_dump(&rt_addr::Ifaddrmsg::new())
}

pub fn dump_routes() -> impl NetlinkRequest {
    rt_route::Request::new().op_getroute_dump(&rt_route::Rtmsg::new())
}

pub fn dump_neighbours() -> impl NetlinkRequest {
    rt_neigh::Request::new().op_getneigh_dump(&rt_neigh::Ndmsg::new())
}

pub fn dump_rules() -> impl NetlinkRequest {
    rt_rule::Request::new().op_getrule_dump(&rt_rule::FibRuleHdr::new())
}

pub fn link(message: Message<'_>) -> Option<Link> {
    let (header, link) = rt_link::OpGetlinkDump::decode_reply(message.payload);
    // A bridge reports on its ports under a family of its own, and even "deletes" them.
    if header.ifi_family != 0 {
        return None;
    }
    let flags = header.ifi_flags.cast_signed();
    Some(Link {
        index: header.ifi_index.cast_unsigned(),
        name: text(link.get_ifname().ok()?),
        kind: link.get_linkinfo().and_then(|info| info.get_kind()).map(text).unwrap_or_default(),
        hardware: header.ifi_type,
        up: flags & libc::IFF_UP != 0,
        carrier: flags & libc::IFF_LOWER_UP != 0,
        mtu: link.get_mtu().unwrap_or(0),
        link_address: link.get_address().ok().and_then(ethernet).unwrap_or_default(),
        master: link.get_master().ok().filter(|master| *master != 0),
        parent: link.get_link().ok().filter(|parent| *parent != 0),
        peer_netns: link.get_link_netnsid().ok(),
        xdp_program: link.get_xdp().and_then(|xdp| xdp.get_prog_id()).ok(),
    })
}

fn ethernet(link_address: &[u8]) -> Option<[u8; 6]> {
    link_address.try_into().ok()
}

/// With its device's index.
pub fn address(message: Message<'_>) -> Option<(u32, HostAddress)> {
    let (header, attributes) = rt_addr::OpGetaddrDump::decode_reply(message.payload);
    if !matches!(header.ifa_family, IPV4 | IPV6) {
        return None;
    }
    // On a point-to-point link, the other attribute is the peer's address.
    let ip = attributes.get_local().or_else(|_| attributes.get_address()).ok()?;
    let flags = attributes.get_flags().unwrap_or(header.ifa_flags.into());
    let unusable = libc::IFA_F_DEPRECATED | libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED;
    let address = HostAddress {
        network: IpNet::new(ip, header.ifa_prefixlen).ok()?,
        global: header.ifa_scope < libc::RT_SCOPE_LINK,
        // For IPv6 the same bit marks a temporary address, which is as poor a choice.
        secondary: flags & libc::IFA_F_SECONDARY != 0,
        preferred: flags & unusable == 0,
    };
    Some((header.ifa_index, address))
}

#[derive(Clone, Copy)]
pub struct NextHop {
    pub index: u32,
    pub gateway: bool,
    /// Its device is down, while the route lives on through another.
    pub dead: bool,
    /// It encapsulates or, with an `index` of 0, is a next-hop object that is not spelled out.
    pub opaque: bool,
}

impl NextHop {
    fn new(index: u32, flags: u8, attributes: &[u8]) -> Self {
        let has = |kind| find_attr(attributes, kind).is_some();
        let gateway = has(libc::RTA_GATEWAY) || has(RTA_VIA);
        Self { index, gateway, dead: flags & RTNH_F_DEAD != 0, opaque: has(RTA_ENCAP_TYPE) }
    }

    /// Reads a run of `struct rtnexthop`, which the bindings leave as bytes.
    fn all_in(mut multipath: &[u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let header @ [low, high, flags, _, index @ ..] = *multipath.first_chunk::<8>()?;
            let length = u16::from_ne_bytes([low, high]).into();
            let attributes = multipath.get(header.len()..length)?;
            multipath = multipath.get(nla_align_up(length)..).unwrap_or_default();
            Some(Self::new(u32::from_ne_bytes(index), flags, attributes))
        })
    }
}

pub fn route(message: Message<'_>) -> Option<(Route, Vec<NextHop>)> {
    use rt_route::RouteAttrs::{Dst, Multipath, Oif, Priority, Table};

    let (header, attributes) = rt_route::OpGetrouteDump::decode_reply(message.payload);
    let destination = unspecified(header.rtm_family)?;
    if header.rtm_flags & libc::RTM_F_CLONED != 0 {
        return None;
    }
    let mut route = Route {
        prefix_length: header.rtm_dst_len,
        destination,
        table: header.rtm_table.into(),
        metric: 0,
        tos: header.rtm_tos,
        local: header.rtm_type == libc::RTN_LOCAL,
    };
    let mut hops = Vec::new();
    for attribute in attributes.flatten() {
        match attribute {
            Dst(destination) => route.destination = destination,
            Table(table) => route.table = table,
            Priority(metric) => route.metric = metric,
            Oif(index) => hops.push(NextHop::new(index, 0, attributes.get_buf())),
            Multipath(multipath) => hops.extend(NextHop::all_in(multipath)),
            _ => {}
        }
    }
    if hops.is_empty() && attributes.get_nh_id().is_ok() {
        hops.push(NextHop { index: 0, gateway: false, dead: false, opaque: true });
    }
    if !matches!(header.rtm_type, libc::RTN_UNICAST | libc::RTN_LOCAL) {
        hops.clear();
    }
    Some((route, hops))
}

/// The zero address of IPv4 or IPv6, and `None` for any other family.
fn unspecified(family: u8) -> Option<IpAddr> {
    match family {
        IPV4 => Some(Ipv4Addr::UNSPECIFIED.into()),
        IPV6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    }
}

/// `None` for a rule that any lookup of the same destination obeys alike.
pub fn policy_rule(message: Message<'_>) -> Option<PolicyRule> {
    use rt_rule::FibRuleAttrs as Attribute;
    const UNKNOWN: &str = "something that weir does not know";

    let (header, attributes) = rt_rule::OpGetruleDump::decode_reply(message.payload);
    let family = Family::of(unspecified(header.family)?);
    let selector = attributes.flatten().find_map(|attribute| match attribute {
        // An `l3mdev` rule matches only in a VRF, which is a reason of its own.
        Attribute::Dst(_)
        | Attribute::Flow(_)
        | Attribute::Goto(_)
        | Attribute::L3mdev(_)
        | Attribute::Pad(_)
        | Attribute::Priority(_)
        | Attribute::Protocol(_)
        | Attribute::SuppressIfgroup(_)
        | Attribute::SuppressPrefixlen(_)
        | Attribute::Table(_) => None,
        Attribute::Fwmark(_) | Attribute::Fwmask(_) => Some("firewall mark"),
        Attribute::Src(_) => Some("source address"),
        Attribute::Iifname(_) | Attribute::Oifname(_) => Some("device"),
        Attribute::UidRange(_) => Some("user"),
        Attribute::IpProto(_) | Attribute::SportRange(_) | Attribute::DportRange(_) => {
            Some("protocol or port")
        }
        Attribute::Dscp(_) => Some("type of service"),
        _ => Some(UNKNOWN),
    });
    let skipped = attributes.flatten().count() < IterableChunks::new(attributes.get_buf()).count();
    let selector = selector
        .or((header.tos != 0).then_some("type of service"))
        .or(skipped.then_some(UNKNOWN))?;
    Some(PolicyRule { family, priority: attributes.get_priority().unwrap_or(0), selector })
}

/// A neighbour by its device and address.
pub type NeighbourKey = (u32, IpAddr);

/// With its link address, if it has a usable one.
pub fn neighbour(message: Message<'_>) -> Option<(NeighbourKey, Option<[u8; 6]>)> {
    let (header, attributes) = rt_neigh::OpGetneighDump::decode_reply(message.payload);
    let address = attributes.get_dst().ok()?;
    let usable = header.ndm_state & (libc::NUD_INCOMPLETE | libc::NUD_FAILED) == 0;
    let link_address = attributes.get_lladdr().ok().and_then(ethernet).filter(|_| usable);
    (matches!(header.ndm_family, IPV4 | IPV6) && !address.is_multicast())
        .then_some(((header.ndm_ifindex.cast_unsigned(), address), link_address))
}
