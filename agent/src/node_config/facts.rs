//! What the settings and the Node together say about how this host is to be hooked.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;
use weir_abi::{Address, Config, FamilyConfig, Timeouts, detector, family, tick};

use super::settings::NodeSettings;
use super::socket_lb::pod_sockets;
use crate::config::{Conntrack, DetectLocal, Forward, Mode, Settings};
use crate::host::{DevicePolicy, PodTraffic};
use crate::model::Model;

const ANSWERS_PER_TICK: u32 = 1000;
const FAMILIES: [u8; 2] = [family::IPV4, family::IPV6];

/// What the hooks depend on of the Node.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct NodeFacts {
    pub addresses: Vec<IpAddr>,
    pub pod_networks: Vec<IpNet>,
}

impl NodeFacts {
    pub fn of(model: &Model) -> Self {
        let ips = model.node_ips();
        let pod_network = |family| model.node()?.pod_cidr(family);
        Self {
            addresses: ips.primary.into_iter().chain(ips.secondary).collect(),
            pod_networks: FAMILIES.into_iter().filter_map(pod_network).collect(),
        }
    }

    /// What the last agent knew, for as long as the API server does not answer.
    pub fn remembered(config: &Config) -> Self {
        let network = |it: &FamilyConfig| {
            let network = IpAddr::from(it.pod_network);
            let ones = u128::from_be_bytes(it.pod_mask.octets).count_ones();
            let length = ones.checked_sub(if network.is_ipv4() { 96 } else { 0 })?;
            IpNet::new(network, length.try_into().ok()?).ok()
        };
        let addresses = config.families.iter().map(|it| IpAddr::from(it.node_address));
        let detected = config.families.iter().filter(|it| it.detector == detector::CIDR);
        Self {
            addresses: addresses.filter(|ip| !ip.is_unspecified() && !ip.is_loopback()).collect(),
            pod_networks: detected.filter_map(network).collect(),
        }
    }

    pub fn host_settings(&self, settings: &Settings) -> NodeSettings {
        let networks = |ipv6| settings.node_port_addresses.networks(ipv6, &self.addresses);
        let devices = &settings.devices;
        NodeSettings {
            cgroup_root: settings.cgroup_root.clone(),
            devices: DevicePolicy {
                xdp: devices.xdp.clone(),
                exclude: devices.exclude.clone(),
                uplinks: devices.uplinks.clone(),
                pod_links: devices.pod_links.clone(),
                pod_traffic: match &settings.detect_local {
                    DetectLocal::BridgeInterface(name) => PodTraffic::Bridge(name.clone()),
                    DetectLocal::InterfaceNamePrefix(it) => PodTraffic::NamePrefix(it.clone()),
                    DetectLocal::ClusterCidr(_) | DetectLocal::NodeCidr => PodTraffic::None,
                },
            },
            node_port_networks: [false, true].into_iter().filter_map(networks).flatten().collect(),
            node_ips: self.addresses.clone(),
            config: self.config(settings),
        }
    }

    /// Where health-check ports listen, by family; `None` is everywhere.
    pub fn check_addresses(
        &self,
        settings: &Settings,
        local: &[IpAddr],
    ) -> [Option<Vec<IpAddr>>; 2] {
        [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|loopback| {
            let networks =
                settings.node_port_addresses.networks(loopback.is_ipv6(), &self.addresses)?;
            let admitted = |ip: &IpAddr| networks.iter().any(|network| network.contains(ip));
            Some(local.iter().copied().chain([loopback]).filter(admitted).collect())
        })
    }

    fn config(&self, settings: &Settings) -> Config {
        let snat = settings.snat_ports.as_ref();
        Config {
            families: FAMILIES.map(|family| self.family_config(settings, family)),
            timeouts: timeouts(&settings.conntrack),
            answers_per_tick: ANSWERS_PER_TICK,
            snat_first_port: snat.map_or(0, |ports| *ports.start()),
            snat_port_count: snat.map_or(0, |ports| ports.len().try_into().unwrap_or(u16::MAX)),
            masquerade_all: settings.masquerade_all.into(),
            forward_direct: (settings.forward == Forward::Direct).into(),
            pod_sockets: pod_sockets(settings.socket_mode()),
            guard_service_ranges: (settings.mode == Mode::Nftables).into(),
            ..Config::default()
        }
    }

    fn family_config(&self, settings: &Settings, wanted: u8) -> FamilyConfig {
        let loopback = wanted == family::IPV4
            && settings.mode == Mode::Iptables
            && settings.localhost_node_ports
            && settings.node_port_addresses.admits(Ipv4Addr::LOCALHOST.into(), &self.addresses);
        let config =
            FamilyConfig { loopback_node_ports: loopback.into(), ..FamilyConfig::default() };
        let networks = match &settings.detect_local {
            DetectLocal::ClusterCidr(networks) => networks,
            DetectLocal::NodeCidr => &self.pod_networks,
            DetectLocal::BridgeInterface(_) | DetectLocal::InterfaceNamePrefix(_) => {
                return FamilyConfig { detector: detector::INTERFACE, ..config };
            }
        };
        let network = networks.iter().find(|network| family::of(network.addr()) == wanted);
        network.map_or(config, |network| {
            let host_bits = network.max_prefix_len() - network.prefix_len();
            let mask = u128::MAX.checked_shl(host_bits.into()).unwrap_or(0);
            FamilyConfig {
                detector: detector::CIDR,
                pod_network: network.network().into(),
                pod_mask: Address { octets: mask.to_be_bytes() },
                ..config
            }
        })
    }
}

/// Where kube-proxy's settings name none, these are conntrack's.
fn timeouts(conntrack: &Conntrack) -> Timeouts {
    let ticks = |given: Option<Duration>, seconds| {
        tick::from_duration(given.unwrap_or(Duration::from_secs(seconds)))
    };
    Timeouts {
        opening: ticks(None, 120),
        established: ticks(conntrack.tcp_established, 24 * 3600),
        half_closed: ticks(conntrack.tcp_close_wait, 3600),
        closed: ticks(None, 120),
        reset: ticks(None, 10),
        udp: ticks(conntrack.udp, 30),
        udp_stream: ticks(conntrack.udp_stream, 120),
    }
}
