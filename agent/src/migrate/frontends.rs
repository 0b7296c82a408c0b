//! Which frontend, if any, a flow of the kernel's conntrack is addressed to.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use weir_abi::{Address, FlowKey, Frontend, FrontendKey};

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
}

impl<'a> Frontends<'a> {
    pub fn new(maps: &'a Maps) -> io::Result<Self> {
        Ok(Self { maps, local: addresses_of(|_| true)? })
    }

    /// The one that `packet` is addressed to.
    pub fn of(&self, packet: &FlowKey) -> Option<Frontend> {
        let at = |address| {
            let key =
                FrontendKey::new(address, packet.destination_port, packet.protocol, packet.family);
            self.maps.frontends.get(&key).ok().flatten()
        };
        let local = self.local.contains(&packet.destination.into());
        at(packet.destination).or_else(|| local.then(|| at(Address::ANY))?)
    }
}
