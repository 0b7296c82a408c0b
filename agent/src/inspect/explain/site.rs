//! What an explanation needs to know of the node, beyond the cluster's objects.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use ipnet::IpNet;
use weir_abi::tunnel::{self, Peer};
use weir_abi::{AffinityKey, Backend, Config, LocalAddress, detector, family, names, tick};

use super::Client;
use crate::config::Settings;
use crate::dataplane::{self, Maps};
use crate::host::Snapshot;
use crate::inspect::backends::{self, Failing};
use crate::inspect::routes::Routes;
use crate::inspect::verify::Contents;
use crate::model::Model;
use crate::node_config::NodeFacts;

pub struct Site {
    pub(super) config: Config,
    pub(super) addresses: BTreeMap<IpAddr, LocalAddress>,
    /// The networks that the node is attached to, each with its device's name if that is known.
    pub(super) networks: Vec<(IpNet, Option<String>)>,
    pub(super) live: Option<Live>,
    /// `None` if the maps were not read.
    pub(super) tunnel: Option<TunnelState>,
    pub(super) failing: Vec<Failing>,
    pub(super) routes: Routes,
}

#[derive(Default)]
pub(super) struct TunnelState {
    pub has_key: bool,
    pub answering: BTreeSet<Peer>,
}

/// What only the node's maps can tell.
#[derive(Default)]
pub struct Live {
    pub(super) contents: Contents,
    pub(super) draining: bool,
    /// For the client in question: by Service port, its backend and the ticks since its last use.
    pub(super) affinity: BTreeMap<u64, (Backend, u32)>,
}

impl Site {
    /// As an agent with these settings would find the node that the Node object describes.
    pub fn described(settings: &Settings, model: &Model) -> Self {
        let facts = NodeFacts::of(model);
        let reported = model.node().into_iter().flat_map(|node| &node.addresses);
        let entry = |&ip: &IpAddr| {
            let node_ports = settings.node_port_addresses.admits(ip, &facts.addresses).into();
            (ip, LocalAddress { node_ports, owned: 1, ..LocalAddress::default() })
        };
        let addresses: BTreeMap<_, _> = reported.chain(&facts.addresses).map(entry).collect();
        Self {
            config: facts.host_settings(settings).config,
            networks: addresses.keys().map(|&ip| (ip.into(), None)).collect(),
            addresses,
            live: None,
            tunnel: None,
            failing: Vec::new(),
            routes: Routes::default(),
        }
    }

    /// As the programs on this machine find it.
    pub fn observed(maps: &Maps, model: &Model, from: Option<IpAddr>) -> Result<Self> {
        let mut live = Live {
            contents: Contents::read(maps)?,
            draining: maps.runtime.only()?.draining != 0,
            affinity: BTreeMap::new(),
        };
        if let Some(client) = from {
            for entry in maps.affinity.entries() {
                let (AffinityKey { service_port, client: known }, record) = entry?;
                if known == client.into() {
                    let idle = tick::since(record.used, dataplane::now());
                    live.affinity.insert(service_port, (record.backend, idle));
                }
            }
        }
        let host = Snapshot::read().context("cannot read the node's addresses")?;
        let addresses = maps.addresses.entries().map(|entry| entry.map(|(ip, it)| (ip.into(), it)));
        let config = maps.config.only()?;
        Ok(Self {
            config,
            addresses: addresses.collect::<Result<_, _>>()?,
            networks: uplink_networks(&host, model),
            live: Some(live),
            tunnel: None,
            failing: Vec::new(),
            routes: Routes::new(&config),
        })
    }

    /// Adds what [`Maps`] has no field for.
    pub(crate) fn with_pins(self, pin_dir: &Path, maps: &Maps) -> Result<Self> {
        let settings: tunnel::Settings = Maps::open_other(pin_dir, names::TUNNEL)?.only()?;
        let nodes = Maps::open_other::<Peer, u32>(pin_dir, names::NODES)?;
        let answering = nodes.entries().map(|entry| entry.map(|(peer, _)| peer));
        let state = TunnelState {
            has_key: settings.is_on(),
            answering: answering.collect::<Result<_, _>>()?,
        };
        Ok(Self { tunnel: Some(state), failing: backends::read(pin_dir, maps)?, ..self })
    }

    pub fn node_port_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter(|(_, address)| address.node_ports == 1).map(|(ip, _)| *ip)
    }

    pub(super) fn answers_node_ports(&self, ip: IpAddr) -> bool {
        if ip.is_loopback() {
            return self.config.families[family::index(family::of(ip))].loopback_node_ports == 1;
        }
        ip.is_unspecified() || self.addresses.get(&ip).is_some_and(|it| it.node_ports == 1)
    }

    pub(super) fn is_own(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.addresses.get(&ip).is_some_and(|address| address.owned == 1)
    }

    pub(super) fn pod_networks(&self) -> Vec<IpNet> {
        NodeFacts::remembered(&self.config).pod_networks
    }

    /// Whether the programs can tell pods from other clients.
    pub(super) fn detects_pods(&self, family: u8) -> bool {
        self.config.families[family::index(family)].detector != detector::NONE
    }

    /// What the programs take a client with this address for.
    pub(super) fn classify(&self, ip: IpAddr, model: &Model) -> Client {
        let by_address =
            self.config.families[family::index(family::of(ip))].detector == detector::CIDR;
        let pods = match model.node() {
            Some(node) if !by_address => node.pod_cidrs.clone(),
            _ => self.pod_networks(),
        };
        if self.is_own(ip) {
            Client::Node
        } else if pods.iter().any(|network| network.contains(&ip)) {
            Client::Pod
        } else {
            Client::Outside
        }
    }
}

/// The CNI's own devices lie in the pod range by design, so only those count that hold a default
/// route or an address of the Node. Of their single addresses, the rest are virtual ones.
fn uplink_networks(host: &Snapshot, model: &Model) -> Vec<(IpNet, Option<String>)> {
    let reported = |ip| model.node().is_some_and(|node| node.addresses.contains(&ip));
    let defaults = [true, false].map(|ipv4| host.default_device(ipv4));
    let mut networks = Vec::new();
    for link in host.links() {
        let addresses = host.addresses(link.index);
        if defaults.contains(&Some(link.index)) || addresses.iter().any(|it| reported(it.ip())) {
            let own =
                addresses.iter().filter(|it| it.global && (!it.is_single() || reported(it.ip())));
            networks.extend(own.map(|it| (it.network.trunc(), Some(link.name.clone()))));
        }
    }
    networks
}
