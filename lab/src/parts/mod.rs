//! Real network software that a lab's nodes may run beside the proxy.

pub mod bird;
pub mod keepalived;
mod ovs;
pub mod plugins;

use std::fs;
use std::process::Command;
use std::sync::PoisonError;

use crate::{Cni, Host, Lab, Node, Process};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, clap::ValueEnum)]
pub enum Part {
    /// The CNI plugin `ptp` links the pods, or `bridge` on the overlay
    Plugins,
    /// Those, and `portmap` gives each pod a hostPort
    Portmap,
    /// Those, and `bandwidth` shapes each pod's traffic
    Bandwidth,
    /// n1's addresses are on an Open vSwitch bridge, with the datapath in user space
    Ovs,
    /// The same with the kernel's datapath
    OvsKernel,
    /// Pods reach balancer addresses through a second link, a macvlan of the uplink
    Macvlan,
    /// The same with an ipvlan
    Ipvlan,
    /// BIRD learns the routes to pods and balancer addresses over BGP
    Bird,
    /// keepalived gives n1 the router's next hop for its balancer addresses, on a virtual MAC
    Keepalived,
}

impl Part {
    pub fn works_on(self, cni: Cni) -> bool {
        cni == Cni::Routed || !matches!(self, Self::Ovs | Self::OvsKernel | Self::Bird)
    }

    /// Whether the CNI plugins, and not the lab, link the pods.
    pub(crate) fn links_pods(self) -> bool {
        matches!(self, Self::Plugins | Self::Portmap | Self::Bandwidth)
    }

    /// Sets the part up in a lab whose links carry traffic.
    pub(crate) fn install(self, lab: &Lab) {
        assert!(self.works_on(lab.cni), "{self:?} needs the routed CNI");
        match self {
            Self::Plugins | Self::Portmap | Self::Bandwidth => {}
            Self::Ovs => ovs::bridge_uplink(lab, "netdev"),
            Self::OvsKernel => ovs::bridge_uplink(lab, "system"),
            Self::Macvlan => plugins::add_second_links(lab, "macvlan"),
            Self::Ipvlan => plugins::add_second_links(lab, "ipvlan"),
            Self::Bird => bird::start(lab),
            Self::Keepalived => keepalived::become_next_hop(lab),
        }
    }
}

impl Lab {
    /// The device that holds the node's addresses.
    fn uplink(&self, node: &Node) -> &'static str {
        let has_ovs = self.parts.iter().any(|part| matches!(part, Part::Ovs | Part::OvsKernel));
        if has_ovs && node.number == 1 { ovs::BRIDGE } else { "eth0" }
    }

    /// Runs a program for as long as the lab lasts.
    pub fn run_daemon(&self, name: &str, command: Command) {
        let daemon = Process::start(command, &self.folder().join(format!("{name}.log")));
        self.daemons.lock().unwrap_or_else(PoisonError::into_inner).push((name.into(), daemon));
    }
}

/// Writes a file in the host's own `/run`.
fn write(host: &Host, path: &str, text: &str) {
    fs::write(host.reach(path), text).expect("a host's /run is writable");
}
