//! The backends to which the node has no route. Its own sockets fail on those without a packet, so
//! the programs never hear of it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use anyhow::{Context, Result};
use weir_abi::{Config, StackUse, family};

use super::finding::first_few;
use super::{Finding, Level, Selector, services};
use crate::dataplane::Maps;
use crate::host::netns_cookie;
use crate::units::list;

pub(super) const SYMPTOM: &str = "is unreachable, as this node has no route to it";
pub(super) const LIKELY_CAUSE: &str = "The CNI should make that route: look at its pod on this node, and at `ip route get` with the backend's address.";

/// For each family, whether a plain lookup from this process shows what the node's traffic meets.
#[derive(Clone, Copy, Default)]
pub(super) struct Routes([bool; 2]);

impl Routes {
    pub fn new(config: &Config) -> Self {
        let is_on_node = netns_cookie().ok() == Some(config.host_netns);
        Self(config.families.map(|family| is_on_node && family.stack_use() != StackUse::Routing))
    }

    /// False where that cannot be told.
    pub fn lacks(self, address: IpAddr) -> bool {
        self.0[family::index(family::of(address))] && is_missing(address)
    }
}

/// Connecting a UDP socket looks the route up, and sends nothing.
fn is_missing(address: IpAddr) -> bool {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let connected = UdpSocket::bind((any, 0)).and_then(|socket| socket.connect((address, 9)));
    // The last two are what a `blackhole` and a `prohibit` route give.
    let errors = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EINVAL, libc::EACCES];
    connected.is_err_and(|error| error.raw_os_error().is_some_and(|it| errors.contains(&it)))
}

/// Leaves out the backends of which `is_named` says, by Service and address, that they have a finding.
pub(super) fn findings(
    maps: &Maps,
    is_named: impl Fn(&str, IpAddr) -> bool,
) -> Result<Vec<Finding>> {
    let routes = Routes::new(&maps.config.only()?);
    let mut addresses = BTreeSet::<IpAddr>::new();
    for entry in maps.backends.entries() {
        addresses.insert(entry.context("cannot read weir_backends")?.1.address.into());
    }
    addresses.retain(|ip| routes.lacks(*ip));
    if addresses.is_empty() {
        return Ok(Vec::new());
    }
    let finding = |service: &services::Service| {
        let name = format!("{}/{}", service.namespace, service.name);
        let used = service.frontends.iter().flat_map(services::Frontend::in_force);
        let unrouted =
            used.filter(|it| addresses.contains(&it.address) && !is_named(&name, it.address));
        let unrouted: BTreeSet<_> = unrouted.map(services::Backend::at).collect();
        (!unrouted.is_empty()).then(|| {
            let message = format!("{name}: this node has no route to {}.", list(unrouted, 5));
            Level::Warning.of("backends", message).remedy(LIKELY_CAUSE)
        })
    };
    Ok(first_few(services::read(maps, &Selector::default())?.items.iter().filter_map(finding)))
}
