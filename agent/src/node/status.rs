//! What the node's reconciler reports.

use std::net::IpAddr;

use crate::host::Role;

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct DeviceStatus {
    pub index: u32,
    pub name: String,
    pub role: Role,
    /// Whether it runs weir's XDP program.
    pub xdp: bool,
    /// Why a hook is missing, each with its remedy.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Status {
    pub devices: Vec<DeviceStatus>,
    /// Hooks and map entries that something else had removed or changed, and that were put back.
    pub repairs: u64,
    pub node_port_addresses: Vec<IpAddr>,
    /// Why the last attempt to follow the node failed. It is tried again.
    pub failure: Option<String>,
}
