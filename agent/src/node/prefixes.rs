//! What goes into `weir_prefixes`: local prefixes, the subnets of devices, and IPsec policies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use weir_abi::{Address, LocalAddress, Prefix, RangeKey, prefix_list};

use super::facts::Facts;
use crate::host::Snapshot;
use crate::host::ipsec::Selector;

pub type Prefixes = BTreeMap<RangeKey, Prefix>;

fn key(list: u64, network: IpNet) -> RangeKey {
    RangeKey::prefix(list, network.network(), network.prefix_len())
}

/// Those that a route makes local, but for loopback's own.
pub fn local(host: &Snapshot) -> impl Iterator<Item = IpNet> {
    let all = host.links().flat_map(|link| host.local_prefixes(link.index));
    all.filter(|prefix| !prefix.addr().is_loopback())
}

pub fn wanted(
    host: &Snapshot,
    facts: &Facts<'_>,
    node_ports: &[IpNet],
    ipsec: &[Selector],
) -> Prefixes {
    let mut prefixes = Prefixes::new();
    for prefix in local(host) {
        // As in kube-proxy, a list of networks selects only among the devices' addresses.
        let mut family =
            node_ports.iter().filter(|it| it.addr().is_ipv4() == prefix.addr().is_ipv4());
        let answers = family.clone().next().is_none() || family.any(|it| it.prefix_len() == 0);
        let local =
            LocalAddress { node_ports: answers.into(), owned: 1, ..LocalAddress::default() };
        prefixes.insert(key(prefix_list::LOCAL, prefix), Prefix { local, ..Prefix::default() });
    }

    let mut sources = BTreeSet::new();
    for link in host.links() {
        sources.extend(facts.sources(link).into_iter().flatten());
        for (subnet, source) in facts.subnets(link) {
            sources.insert(source);
            let entry = Prefix { source: Address::from(source).octets, ..Prefix::default() };
            prefixes.insert(key(prefix_list::subnets(link.index), subnet), entry);
        }
    }
    prefixes.extend(policies(&sources, ipsec));
    prefixes
}

/// Of equal selectors, the one with the best priority comes last, and so stands.
fn policies(sources: &BTreeSet<IpAddr>, selectors: &[Selector]) -> Vec<(RangeKey, Prefix)> {
    let mut selectors: Vec<_> = selectors.iter().collect();
    selectors.sort_by_key(|selector| std::cmp::Reverse(selector.priority));
    let entries = selectors.into_iter().flat_map(|selector| {
        let covered = sources.iter().filter(|source| selector.source.contains(*source));
        covered.map(|&source| {
            let list =
                prefix_list::ipsec(source.into(), selector.protocol, selector.destination_port);
            let entry = Prefix { protected: selector.protects.into(), ..Prefix::default() };
            (key(list, selector.destination), entry)
        })
    });
    entries.collect()
}
