//! Which frontend, if any, a flow of the kernel's conntrack is addressed to.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use weir_abi::{Address, FlowKey, Frontend, FrontendKey, port_range};

use crate::dataplane::Maps;

/// The addresses on the devices whose names `wanted` picks.
pub fn addresses_of(wanted: impl Fn(&str) -> bool) -> io::Result<HashSet<IpAddr>> {
    let held = nix::ifaddrs::getifaddrs()?.filter(|held| wanted(&held.interface_name));
    let addresses = held.filter_map(|held| {
        let address = held.address?;
        let v4 = address.as_sockaddr_in().map(|socket| socket.ip().into());
        v4.or_else(|| address.as_sockaddr_in6().map(|socket| socket.ip().into()))
    });
    Ok(addresses.collect())
}

/// Finds frontends as the programs do, though also before they have been told of the node.
pub struct Frontends<'a> {
    maps: &'a Maps,
    pub local: HashSet<IpAddr>,
    has_ranges: bool,
}

impl<'a> Frontends<'a> {
    pub fn new(maps: &'a Maps) -> io::Result<Self> {
        let flags = maps.ports.get(&port_range::ANY_RANGE)?.unwrap_or_default();
        Ok(Self { maps, local: addresses_of(|_| true)?, has_ranges: flags.announces_ranges() })
    }

    /// The one that `packet` is addressed to.
    pub fn of(&self, packet: &FlowKey) -> Option<Frontend> {
        let port = packet.destination_port;
        let key = FrontendKey::new(packet.destination, port, packet.protocol, packet.family);
        let at = |key| self.maps.frontends.get(&key).ok().flatten();
        let node_port = || {
            let is_local = self.local.contains(&packet.destination.into());
            is_local.then(|| at(FrontendKey { address: Address::ANY, ..key }))?
        };
        let range = || {
            let index = self.has_ranges.then(|| port_range::index(&key.address))?;
            let levels = self.maps.ports.get(&index).ok()??.range_levels();
            let used = (0..port_range::LEVELS).filter(|level| levels >> level & 1 != 0);
            used.filter_map(|level| at(key.at_level(port, level)))
                .find(|it| it.ports().contains(&port))
        };
        at(key).or_else(node_port).or_else(range)
    }
}
