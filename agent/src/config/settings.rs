//! What the agent runs with, after flags, file and defaults have been merged and checked.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use ipnet::IpNet;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Trimmed and in lower case.
    pub node_name: String,
    /// Replaces the Node's primary address.
    pub node_address: Option<IpAddr>,
    /// Where Services come from instead of the API server.
    pub manifests: Option<PathBuf>,
    pub api: ApiSettings,

    pub mode: Mode,
    pub detect_local: DetectLocal,
    pub masquerade_all: bool,
    pub node_port_addresses: NodePortAddresses,
    /// Whether NodePorts answer on 127.0.0.0/8, provided `node_port_addresses` covers it.
    pub localhost_node_ports: bool,
    /// Whether endpoints' `forNodes` hints count.
    pub node_hints: bool,
    /// A change that waits twice this long makes the proxy unhealthy.
    pub sync_period: Duration,
    pub conntrack: Conntrack,

    pub pin_dir: PathBuf,
    /// `None` to find the node's cgroup v2 root. An empty path attaches to no cgroup, which is
    /// `--socket-lb=off`.
    pub cgroup_root: Option<PathBuf>,
    pub devices: DeviceSettings,
    pub forward: Forward,
    pub socket_lb: SocketLb,
    /// `None` to choose a range beside the ephemeral ports and the NodePorts.
    pub snat_ports: Option<RangeInclusive<u16>>,
    pub limits: Limits,
    /// How many Services get traffic metrics of their own.
    pub service_metrics: u16,

    pub http: HttpSettings,
    pub log: LogSettings,
    pub oom_score_adj: i32,
}

#[derive(Clone, Debug, Default)]
pub struct ApiSettings {
    pub kubeconfig: Option<PathBuf>,
    /// Replaces the kubeconfig's server.
    pub master: Option<String>,
    pub qps: f64,
    pub burst: u32,
    /// Whether to ask for protobuf rather than JSON.
    pub protobuf: bool,
}

/// The mode of kube-proxy whose behaviour weir follows.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, ValueEnum)]
pub enum Mode {
    #[default]
    Iptables,
    Ipvs,
    Nftables,
}

impl Mode {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::Ipvs => "ipvs",
            Self::Nftables => "nftables",
        }
    }
}

/// How a pod's traffic is told from the rest.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum DetectLocal {
    /// At most one network of each family; a family without one has no detector.
    ClusterCidr(Vec<IpNet>),
    NodeCidr,
    BridgeInterface(String),
    InterfaceNamePrefix(String),
}

/// The local addresses on which NodePorts and health-check ports answer.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct NodePortAddresses {
    /// Whether the Node's own address of each family is among them.
    pub primary: bool,
    pub networks: Vec<IpNet>,
}

impl NodePortAddresses {
    /// The networks that admit addresses of one family, or `None` if all are admitted.
    pub fn networks(&self, ipv6: bool, node_addresses: &[IpAddr]) -> Option<Vec<IpNet>> {
        let primary = node_addresses.iter().filter(|ip| self.primary && !ip.is_loopback());
        let networks: Vec<IpNet> = (primary.map(|&ip| IpNet::from(ip)))
            .chain(self.networks.iter().copied())
            .filter(|network| network.addr().is_ipv6() == ipv6)
            .collect();
        let all = networks.is_empty() || networks.iter().any(|network| network.prefix_len() == 0);
        (!all).then_some(networks)
    }

    pub fn admits(&self, address: IpAddr, node_addresses: &[IpAddr]) -> bool {
        self.networks(address.is_ipv6(), node_addresses)
            .is_none_or(|networks| networks.iter().any(|network| network.contains(&address)))
    }
}

/// kube-proxy's settings for the kernel's conntrack. weir's own flows take the timeouts, and
/// `weir init` applies all of it to the kernel. `None` leaves a timeout at the kernel's value.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_be_liberal: bool,
    pub tcp_established: Option<Duration>,
    pub tcp_close_wait: Option<Duration>,
    pub udp: Option<Duration>,
    pub udp_stream: Option<Duration>,
}

/// Patterns for device names, with `*` and `?`.
#[derive(Clone, Debug, Default)]
pub struct DeviceSettings {
    pub xdp: Vec<String>,
    pub exclude: Vec<String>,
    pub uplinks: Vec<String>,
    pub pod_links: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, ValueEnum)]
pub enum Forward {
    /// Straight to the next hop, past the host's firewall
    #[default]
    Direct,
    /// Through the kernel's stack
    Stack,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, ValueEnum)]
pub enum SocketLb {
    /// Only the node's own sockets
    #[default]
    Host,
    /// Pods' sockets too
    All,
}

/// Sizes of the maps; `None` derives one from the machine's memory and the memory limit.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Limits {
    pub flows: Option<u32>,
    pub pending_flows: Option<u32>,
    pub frontends: Option<u32>,
    pub backends: Option<u32>,
    pub affinity: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct HttpSettings {
    pub healthz: Option<SocketAddr>,
    pub metrics: Option<SocketAddr>,
    pub readiness: Option<ProbeAddress>,
    /// Whether to exit, rather than retry, if the health or metrics port is taken.
    pub hard_fail: bool,
    /// The body of `/configz`.
    pub configz: String,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub enum ProbeAddress {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl std::str::FromStr for ProbeAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_prefix("unix:") {
            Some(path) if !path.is_empty() => Ok(Self::Unix(path.into())),
            _ => text.parse().map(Self::Tcp).map_err(|_| "expected IP:PORT or unix:PATH"),
        }
    }
}

impl fmt::Display for ProbeAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct LogSettings {
    pub json: bool,
    /// As in klog.
    pub verbosity: u32,
}

impl LogSettings {
    /// Whether debug records are written, among them those of the eBPF programs.
    pub const fn debug(self) -> bool {
        self.verbosity >= 4
    }
}
