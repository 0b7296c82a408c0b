//! Turns a snapshot into what the programs need to know of the node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use weir_abi::{Address, Device, LocalAddress};

use crate::host::{Class, HostAddress, Link, Snapshot};

/// IPVS puts every Service address on this device, which does not make them the node's.
const IPVS_DEVICE: &str = "kube-ipvs0";

/// The kinds of tunnel that carry Ethernet.
const TUNNELS: [&str; 6] = ["vxlan", "geneve", "gretap", "ip6gretap", "erspan", "ip6erspan"];

pub struct Facts<'a> {
    host: &'a Snapshot,
    node_ips: &'a [IpAddr],
    /// By [`weir_abi::family::index`].
    node_addresses: [Option<IpAddr>; 2],
}

impl<'a> Facts<'a> {
    pub fn new(host: &'a Snapshot, node_ips: &'a [IpAddr]) -> Self {
        let mut facts = Self { host, node_ips, node_addresses: [None; 2] };
        facts.node_addresses = [true, false].map(|ipv4| facts.find_node_address(ipv4));
        facts
    }

    /// The source of the node's unbound sockets, by family.
    pub fn node_addresses(&self) -> [Address; 2] {
        self.node_addresses.map(|address| address.map_or(Address::ANY, Address::from))
    }

    fn owners(&self) -> impl Iterator<Item = &'a Link> {
        self.host.links().filter(|link| link.name != IPVS_DEVICE)
    }

    fn candidates(&self, index: u32, ipv4: bool) -> impl Iterator<Item = &'a HostAddress> {
        let all = self.host.addresses(index).iter();
        all.filter(move |address| address.global && address.ip().is_ipv4() == ipv4)
    }

    /// Lower is better. A virtual address may move to another node, and its flows would break.
    fn rank(&self, address: &HostAddress) -> impl Ord + use<> {
        let is_node_ip = self.node_ips.contains(&address.ip());
        (!address.preferred, address.is_single() && !is_node_ip, address.secondary, !is_node_ip)
    }

    fn best_of(&self, index: u32, ipv4: bool) -> Option<IpAddr> {
        self.candidates(index, ipv4).min_by_key(|address| self.rank(address)).map(HostAddress::ip)
    }

    fn find_node_address(&self, ipv4: bool) -> Option<IpAddr> {
        let routed = self.host.default_device(ipv4).and_then(|index| self.best_of(index, ipv4));
        routed.or_else(|| {
            let all = self.owners().flat_map(|link| self.candidates(link.index, ipv4));
            let best = all.min_by_key(|one| (!self.node_ips.contains(&one.ip()), self.rank(one)));
            best.map(HostAddress::ip)
        })
    }

    /// A port is routed to through its bridge or bond.
    fn routed<'link>(&self, link: &'link Link) -> &'link Link
    where
        'a: 'link,
    {
        self.host.master_of(link).filter(|master| master.kind != "vrf").unwrap_or(link)
    }

    /// What masquerading picks on a device, by family, where no subnet decides.
    pub fn sources(&self, link: &Link) -> [Option<IpAddr>; 2] {
        let index = self.routed(link).index;
        [true, false]
            .map(|ipv4| self.best_of(index, ipv4).or(self.node_addresses[usize::from(!ipv4)]))
    }

    /// The best address in each of a device's subnets; none if those are its [`Self::sources`].
    pub fn subnets(&self, link: &Link) -> BTreeMap<IpNet, IpAddr> {
        let all = self.host.addresses(self.routed(link).index).iter();
        let mut addresses: Vec<_> = all.filter(|it| it.global && !it.is_single()).collect();
        addresses.sort_by_key(|address| self.rank(address));
        let mut subnets = BTreeMap::new();
        for address in addresses {
            subnets.entry(address.network.trunc()).or_insert(address.ip());
        }
        let usual = self.sources(link);
        if subnets.values().all(|source| usual.contains(&Some(*source))) {
            subnets.clear();
        }
        subnets
    }

    pub fn device(&self, link: &Link, class: &Class, xdp_target: bool) -> Device {
        let routed = self.routed(link);
        let mut device = Device {
            source: self.sources(link).map(|source| source.map_or(Address::ANY, Address::from)),
            mtu: link.mtu,
            peer_netns: link.peer_netns.unwrap_or(-1),
            link_address: routed.link_address,
            role: class.role.number(),
            ethernet: link.is_ethernet().into(),
            xdp_target: xdp_target.into(),
            pod_traffic: class.pod_traffic.into(),
            ..Device::default()
        };
        device.set_has_several_subnets(!self.subnets(link).is_empty());
        device.set_encapsulates(!link.is_ethernet() || TUNNELS.contains(&link.kind.as_str()));
        device
    }

    /// NodePorts answer on those in `node_ports`, or on all of a family that has no network there.
    pub fn local_addresses(&self, node_ports: &[IpNet]) -> BTreeMap<Address, LocalAddress> {
        let answers = |ip: IpAddr| {
            let family = || node_ports.iter().filter(|net| net.addr().is_ipv4() == ip.is_ipv4());
            family().next().is_none() || family().any(|network| network.contains(&ip))
        };
        let mut local = BTreeMap::<_, LocalAddress>::new();
        for link in self.host.links() {
            let assigned = self.host.addresses(link.index).iter().map(HostAddress::ip);
            let routed = self.host.local_routes(link.index);
            for ip in assigned.chain(routed).filter(|ip| is_reachable(*ip)) {
                let entry = local.entry(ip.into()).or_default();
                if link.name != IPVS_DEVICE {
                    (entry.owned, entry.node_ports) = (1, answers(ip).into());
                }
            }
        }
        local
    }
}

fn is_reachable(ip: IpAddr) -> bool {
    !ip.is_loopback() && !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::classify::tests::host;
    use crate::host::{DevicePolicy, classify};

    const HOST: &str = "
        eth1 nic address=198.51.100.9/32 address=198.51.100.1/24 deprecated=fd01::9/64 address=fd01::1/64
        eth0 nic address=192.0.2.1/24 address=fe80::1/64 route=0.0.0.0/0
        cni0 bridge address=10.244.0.1/24
        veth1 veth netns master=cni0
        cali1 veth netns
        kube-ipvs0 dummy address=10.96.0.1/32 address=10.96.0.10/32
        nodelocaldns dummy address=10.96.0.10/32";

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn sources_are_what_masquerading_would_pick() {
        let host = host(HOST);
        let (facts, classes) = (Facts::new(&host, &[]), classify(&host, &DevicePolicy::default()));
        for (name, v4) in [
            ("eth1", "198.51.100.1"),
            ("eth0", "192.0.2.1"),
            ("veth1", "10.244.0.1"),
            ("cali1", "192.0.2.1"),
        ] {
            let link = host.links().find(|link| link.name == name).unwrap();
            let sources = facts.device(link, &classes[&link.index], false).source;
            assert_eq!(sources.map(IpAddr::from), [ip(v4), ip("fd01::1")], "{name}");
        }
    }

    #[test]
    fn only_a_device_with_several_subnets_has_a_source_for_each() {
        let host = host(&format!(
            "{HOST}\n eth2 nic address=10.1.0.5/24 address=10.2.0.5/24 address=10.2.0.6/24"
        ));
        let subnets = |name| {
            let link = host.links().find(|link| link.name == name).unwrap();
            Facts::new(&host, &[]).subnets(link).into_values().collect::<Vec<_>>()
        };
        assert_eq!(subnets("eth2"), [ip("10.1.0.5"), ip("10.2.0.5")]);
        assert!(subnets("eth1").is_empty() && subnets("veth1").is_empty());
    }

    #[test]
    fn the_node_ip_beats_a_virtual_address_like_it() {
        let host = host("eth0 nic address=203.0.113.9/32 address=203.0.113.1/32 route=0.0.0.0/0");
        let node_ips = [ip("203.0.113.1")];
        let addresses = Facts::new(&host, &node_ips).node_addresses();
        assert_eq!(addresses, [node_ips[0].into(), Address::ANY]);
    }

    #[test]
    fn node_ports_follow_their_family_s_networks() {
        let host = host(HOST);
        let local = Facts::new(&host, &[]).local_addresses(&["192.0.2.0/24".parse().unwrap()]);
        let flags = |text| local.get(&ip(text).into()).map(|one| (one.owned, one.node_ports));
        assert_eq!(flags("192.0.2.1"), Some((1, 1)));
        assert_eq!(flags("198.51.100.1"), Some((1, 0)));
        assert_eq!(flags("fd01::1"), Some((1, 1)));
        assert_eq!(flags("10.96.0.1"), Some((0, 0)));
        assert_eq!(flags("10.96.0.10"), Some((1, 0)));
        assert_eq!(flags("fe80::1"), None);
    }
}
