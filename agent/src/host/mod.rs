//! What the node looks like: devices, addresses, routes and firewall rules. It only reads.

pub(crate) mod classify;
pub(crate) mod firewall;
mod follow;
pub(crate) mod ipsec;
mod netns;
pub(crate) mod plain;
mod snapshot;
mod snat;
mod wire;
mod xdp;

pub use classify::{Class, DevicePolicy, PodTraffic, Role, classify};
pub use follow::{Changes, Follower};
pub use netns::netns_cookie;
pub use snapshot::{HostAddress, Link, Route, Snapshot};
pub use snat::{default_snat_ports, ephemeral_ports};
pub use xdp::{XdpFeatures, XdpProbe};

pub use crate::compat::host::*;
