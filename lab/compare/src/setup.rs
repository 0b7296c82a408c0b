//! What a batch of cases shares: the network, the proxies' settings and the first node's labels.

use std::fmt;

use fastrand::Rng;
use weir_lab::{Cni, Family, Part, Proxy};

use super::case::{STEPS, pick};
use super::question::Frontend;

/// Keeps the lab from giving its own. kube-proxy takes no empty value, so it is not passed on.
pub const NO_CLUSTER_CIDR: &str = "--cluster-cidr=";
const IPV4_CLUSTER_CIDR: &str = "--cluster-cidr=10.244.0.0/16";
const IPV4_NODE_PORT_RANGES: &str = "--nodeport-addresses=192.0.2.0/24,127.0.0.0/8";
const PRIMARY_NODE_PORTS: &str = "--nodeport-addresses=primary";
const GATEWAY_NODE_PORTS: &str = "--nodeport-addresses=10.244.0.0/16,fd00:244::/32";
const NO_LOOPBACK_NODE_PORTS: &str = "--iptables-localhost-nodeports=false";
const USUAL_ZONES: [Option<&str>; STEPS] = [Some("zone-1"); STEPS];

/// What every other group of four batches runs beside, in turn. These need no unusual kernel.
const NEIGHBOURS: [&[Part]; 7] = [
    &[Part::Plugins],
    &[Part::Bird],
    &[Part::Portmap, Part::Bandwidth],
    &[Part::Keepalived],
    &[Part::Ovs],
    &[Part::Macvlan],
    &[Part::Bandwidth, Part::Bird, Part::Keepalived],
];

#[derive(Clone, Debug)]
pub struct Setup {
    /// kube-proxy's mode, which weir is told to follow.
    pub mode: Proxy,
    pub cni: Cni,
    pub parts: Vec<Part>,
    /// For both proxies; each entry is one setting, of one or more flags.
    settings: Vec<&'static str>,
    /// For weir alone. They must make no difference.
    tunings: Vec<&'static str>,
    /// The first node's zone label at each step.
    pub zones: [Option<&'static str>; STEPS],
}

impl Setup {
    /// `parts` replace those that the batch would have.
    pub fn generate(batch: u64, parts: &[Part]) -> Self {
        let rng = &mut Rng::with_seed(!batch);
        // Any four batches in a row cover both modes on both networks.
        let mode = if batch & 1 == 0 { Proxy::Iptables } else { Proxy::Nftables };
        let cni = if (batch + 1) & 2 == 0 { Cni::Routed } else { Cni::Overlay };
        let turn = usize::try_from(batch / 8 * 4 + batch % 4).unwrap_or(0) % NEIGHBOURS.len();
        let parts = if parts.is_empty() && batch & 4 != 0 { NEIGHBOURS[turn] } else { parts };
        let cni = if parts.iter().all(|part| part.works_on(cni)) { cni } else { Cni::Routed };
        let by_interface = match cni {
            Cni::Routed => {
                "--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=veth"
            }
            Cni::Overlay => "--detect-local-mode=BridgeInterface --pod-bridge-interface=cni0",
        };
        let detectors = [
            "",
            "",
            NO_CLUSTER_CIDR,
            IPV4_CLUSTER_CIDR,
            "--detect-local-mode=NodeCIDR",
            by_interface,
        ];
        let node_port_addresses = [
            "",
            "",
            PRIMARY_NODE_PORTS,
            "--nodeport-addresses=0.0.0.0/0",
            GATEWAY_NODE_PORTS,
            IPV4_NODE_PORT_RANGES,
            NO_LOOPBACK_NODE_PORTS,
        ];
        let mut choose = |lists: &[&[&'static str]]| -> Vec<_> {
            lists.iter().map(|list| pick(rng, list)).filter(|flag| !flag.is_empty()).collect()
        };
        let settings =
            choose(&[&detectors, &node_port_addresses, &["", "", "", "--masquerade-all"]]);
        let tunings = choose(&[&["", "--xdp=eth*"], &["", "", "", "--forward=stack"]]);
        let zones = USUAL_ZONES
            .map(|usual| pick(rng, &[usual, usual, usual, Some("zone-2"), Some("zone-3"), None]));
        Self { mode, cni, parts: parts.to_vec(), settings, tunings, zones }
    }

    pub fn flags(&self, proxy: Proxy) -> Vec<&'static str> {
        let mut flags: Vec<_> = self.settings.iter().flat_map(|flags| flags.split(' ')).collect();
        match (proxy, self.mode) {
            (Proxy::Weir, Proxy::Nftables) => flags.push("--proxy-mode=nftables"),
            (Proxy::Weir, _) => {}
            // A step is many writes, and a sync after each would take most of the run's time.
            _ => flags.push("--iptables-min-sync-period=400ms"),
        }
        if proxy == Proxy::Weir {
            flags.extend(&self.tunings);
        }
        flags
    }

    /// Whether NodePorts are not served on this frontend's address. They never are on `::1`.
    pub fn leaves_out(&self, frontend: Frontend, family: Family) -> bool {
        match frontend {
            Frontend::NodePort => self.settings.contains(&GATEWAY_NODE_PORTS),
            Frontend::GatewayNodePort => {
                self.settings.contains(&PRIMARY_NODE_PORTS)
                    || self.has_uneven_node_ports() && family == Family::V4
            }
            Frontend::LoopbackNodePort => {
                let without = [PRIMARY_NODE_PORTS, GATEWAY_NODE_PORTS, NO_LOOPBACK_NODE_PORTS];
                family == Family::V6 || without.iter().any(|it| self.settings.contains(it))
            }
            _ => false,
        }
    }

    /// Whether NodePorts are on chosen addresses in one family, and on all in the other.
    pub fn has_uneven_node_ports(&self) -> bool {
        self.settings.contains(&IPV4_NODE_PORT_RANGES)
    }

    /// The setup with nothing unusual in it, if this is not that one.
    pub fn plainest(&self) -> Option<Self> {
        let plain = Self {
            parts: Vec::new(),
            settings: Vec::new(),
            tunings: Vec::new(),
            zones: USUAL_ZONES,
            ..*self
        };
        (!self.simpler().is_empty()).then_some(plain)
    }

    /// The setups that have one unusual thing less.
    pub fn simpler(&self) -> Vec<Self> {
        let mut setups = Vec::new();
        for flag in self.settings.iter().chain(&self.tunings) {
            let mut setup = self.clone();
            setup.settings.retain(|other| other != flag);
            setup.tunings.retain(|other| other != flag);
            setups.push(setup);
        }
        for part in &self.parts {
            let mut setup = self.clone();
            setup.parts.retain(|other| other != part);
            setups.push(setup);
        }
        if self.zones != USUAL_ZONES {
            setups.push(Self { zones: USUAL_ZONES, ..self.clone() });
        }
        setups
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?} mode, {:?} CNI", self.mode, self.cni)?;
        for flag in self.settings.iter().chain(&self.tunings) {
            write!(formatter, " {flag}")?;
        }
        if !self.parts.is_empty() {
            write!(formatter, ", beside {:?}", self.parts)?;
        }
        if self.zones != USUAL_ZONES {
            write!(formatter, ", n1 in {:?}", self.zones.map(|zone| zone.unwrap_or("no zone")))?;
        }
        Ok(())
    }
}
