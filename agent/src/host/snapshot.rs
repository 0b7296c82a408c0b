//! The node's devices, addresses and routes, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use crate::netlink::netfilter::Family;

const MAIN_TABLE: u32 = 254;
const LOCAL_TABLE: u32 = 255;

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// As `ip link add type` names it; empty for hardware.
    pub kind: String,
    /// One of `ARPHRD_*`.
    pub hardware: u16,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    pub link_address: [u8; 6],
    /// The bridge, bond or VRF that it is a port of.
    pub master: Option<u32>,
    /// The device that it is stacked on, or its peer; in `peer_netns` if that is set.
    pub parent: Option<u32>,
    pub peer_netns: Option<i32>,
    pub xdp_program: Option<u32>,
}

impl Link {
    pub fn is_ethernet(&self) -> bool {
        self.hardware == libc::ARPHRD_ETHER
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct HostAddress {
    /// The address with its prefix length.
    pub network: IpNet,
    /// Whether its scope is wider than the link.
    pub global: bool,
    pub secondary: bool,
    /// Neither deprecated nor tentative.
    pub preferred: bool,
}

impl HostAddress {
    pub fn ip(&self) -> IpAddr {
        self.network.addr()
    }

    /// Whether it has no subnet, like most virtual addresses.
    pub fn is_single(&self) -> bool {
        self.network.prefix_len() == self.network.max_prefix_len()
    }
}

/// What tells one route from another. The widest sort first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Route {
    pub prefix_length: u8,
    pub destination: IpAddr,
    pub table: u32,
    pub metric: u32,
    pub tos: u8,
    /// Whether it delivers to the node itself.
    pub local: bool,
}

impl Route {
    pub fn is_host(&self) -> bool {
        self.prefix_length == if self.destination.is_ipv4() { 32 } else { 128 }
    }

    /// Every IPv6 device has these, so they tell nothing about it.
    fn is_automatic(&self) -> bool {
        matches!(self.destination, IpAddr::V6(v6) if v6.is_unicast_link_local() || v6.is_multicast())
    }
}

/// A routing rule that selects by more than the destination.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct PolicyRule {
    pub family: Family,
    pub priority: u32,
    pub selector: &'static str,
}

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Snapshot {
    links: BTreeMap<u32, Link>,
    /// By device, oldest first.
    addresses: BTreeMap<u32, Vec<HostAddress>>,
    /// By device, each with whether it has a gateway.
    routes: BTreeMap<u32, BTreeMap<Route, bool>>,
    /// The local table's routes of type `local`, by device.
    local_routes: BTreeMap<u32, BTreeSet<Route>>,
    /// Those that encapsulate, by device, and under device 0 those whose next hop is not listed.
    opaque_routes: BTreeMap<(u32, Family), BTreeSet<Route>>,
    /// The first of each family and selector.
    policy_rules: Vec<PolicyRule>,
}

impl Snapshot {
    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.links.values()
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.get(&index)
    }

    pub fn master_of(&self, link: &Link) -> Option<&Link> {
        self.link(link.master?)
    }

    pub fn addresses(&self, index: u32) -> &[HostAddress] {
        self.addresses.get(&index).map_or(&[], Vec::as_slice)
    }

    /// Addresses that are local by a route alone, as a cloud's guest agent adds them.
    pub fn local_routes(&self, index: u32) -> impl Iterator<Item = IpAddr> {
        self.local(index).filter(|route| route.is_host()).map(|route| route.destination)
    }

    /// Prefixes of several addresses that a route makes local, widest first. Those of the loopback
    /// device include 127.0.0.0/8.
    pub fn local_prefixes(&self, index: u32) -> impl Iterator<Item = IpNet> {
        let prefixes = self.local(index).filter(|route| !route.is_host());
        prefixes.filter_map(|route| IpNet::new(route.destination, route.prefix_length).ok())
    }

    fn local(&self, index: u32) -> impl Iterator<Item = &Route> {
        self.local_routes.get(&index).into_iter().flatten()
    }

    /// The routes that lead out of a device, widest first, each with whether it has a gateway.
    pub fn routes(&self, index: u32) -> impl Iterator<Item = (&Route, bool)> {
        let all = self.routes.get(&index).into_iter().flatten();
        all.map(|(route, gateway)| (route, *gateway))
    }

    /// One for each device and family that has any.
    pub(super) fn opaque_routes(&self) -> impl Iterator<Item = (u32, &Route)> {
        self.opaque_routes.iter().filter_map(|((index, _), routes)| Some((*index, routes.first()?)))
    }

    pub(super) fn policy_rules(&self) -> &[PolicyRule] {
        &self.policy_rules
    }

    /// The device of the main table's best default route.
    pub fn default_device(&self, ipv4: bool) -> Option<u32> {
        let defaults = self.routes.iter().flat_map(|(index, routes)| {
            let widest = routes.keys().take_while(|route| route.prefix_length == 0);
            widest
                .filter(|route| route.table == MAIN_TABLE && route.destination.is_ipv4() == ipv4)
                .map(|route| (route.metric, *index))
        });
        defaults.min().map(|(_, index)| index)
    }

    /// Returns whether anything changed.
    pub fn set_link(&mut self, link: Link) -> bool {
        if self.links.get(&link.index) == Some(&link) {
            return false;
        }
        // The kernel drops the IPv4 routes of a device that goes down without a word.
        if !link.up {
            self.forget_routes(link.index);
        }
        self.links.insert(link.index, link);
        true
    }

    pub fn remove_link(&mut self, index: u32) {
        self.links.remove(&index);
        self.addresses.remove(&index);
        self.forget_routes(index);
        self.local_routes.remove(&index);
    }

    fn forget_routes(&mut self, index: u32) {
        self.routes.remove(&index);
        self.opaque_routes.retain(|(device, _), _| *device != index);
    }

    /// Returns whether anything changed.
    pub fn set_address(&mut self, index: u32, address: HostAddress) -> bool {
        let addresses = self.addresses.entry(index).or_default();
        if let Some(known) = addresses.iter_mut().find(|known| known.network == address.network) {
            return std::mem::replace(known, address) != address;
        }
        addresses.push(address);
        true
    }

    pub fn remove_address(&mut self, index: u32, network: IpNet) {
        if let Some(addresses) = self.addresses.get_mut(&index) {
            addresses.retain(|known| known.network != network);
        }
    }

    pub fn add_route(&mut self, route: Route, index: u32, gateway: bool) {
        if !route.local && !route.is_automatic() {
            self.routes.entry(index).or_default().insert(route, gateway);
        } else if route.local && route.table == LOCAL_TABLE {
            self.local_routes.entry(index).or_default().insert(route);
        }
    }

    pub(super) fn add_opaque_route(&mut self, route: Route, index: u32) {
        let key = (index, Family::of(route.destination));
        self.opaque_routes.entry(key).or_default().insert(route);
    }

    pub(super) fn remove_opaque_route(&mut self, route: &Route, index: u32) {
        if let Some(routes) = self.opaque_routes.get_mut(&(index, Family::of(route.destination))) {
            routes.remove(route);
        }
    }

    /// Returns whether anything changed.
    pub(super) fn set_policy_rules(&mut self, rules: Vec<PolicyRule>) -> bool {
        std::mem::replace(&mut self.policy_rules, rules) != self.policy_rules
    }

    pub fn remove_route(&mut self, route: &Route, index: u32) {
        if let Some(routes) = self.routes.get_mut(&index) {
            routes.remove(route);
        }
        if let Some(local) = self.local_routes.get_mut(&index) {
            local.remove(route);
        }
    }

    /// Forgets a route on every device, since a replacement does not say where it led before.
    pub fn displace_route(&mut self, route: &Route) {
        for routes in self.routes.values_mut() {
            routes.remove(route);
        }
        for routes in self.local_routes.values_mut().chain(self.opaque_routes.values_mut()) {
            routes.remove(route);
        }
    }

    pub(super) fn clear_routes(&mut self) {
        self.routes.clear();
        self.local_routes.clear();
        self.opaque_routes.clear();
    }
}
