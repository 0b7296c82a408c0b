//! What the node's reconciler is asked for.

use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use weir_abi::{Config, tick};

use super::offload;
use crate::config::Additions;
use crate::host::DevicePolicy;

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct NodeSettings {
    /// `None` to find the node's own.
    pub cgroup_root: Option<PathBuf>,
    pub devices: DevicePolicy,
    /// Where NodePorts answer; on every address of a family that has no network here.
    pub node_port_networks: Vec<IpNet>,
    /// The Node's addresses, which are preferred as sources.
    pub node_ips: Vec<IpAddr>,
    /// Written with what the node tells filled in: its namespace, addresses and default routes,
    /// and the source ports if none are given.
    pub config: Config,
}

impl NodeSettings {
    pub(crate) fn with(mut self, additions: &Additions) -> Self {
        offload::record(&mut self.config, additions.offload);
        self.config.set_default_balancing(additions.balancing());
        let (timeouts, ipvs) = (&mut self.config.timeouts, &additions.ipvs);
        for (timeout, given) in [
            (&mut timeouts.established, ipvs.tcp),
            (&mut timeouts.half_closed, ipvs.tcp_fin),
            (&mut timeouts.udp, ipvs.udp),
            (&mut timeouts.udp_stream, ipvs.udp),
        ] {
            *timeout = given.map_or(*timeout, tick::from_duration);
        }
        self
    }
}
