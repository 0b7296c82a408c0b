//! The public paths of release 0.1.0 whose items live elsewhere or have other names.
//!
//! The agent itself uses none of them. A module that kept its name re-exports its part from here.

pub mod netlink;

pub mod dataplane {
    pub use crate::conntrack::{SweepStats, Sweeper, sweep_once};
}

pub mod host {
    pub use super::netlink;
    pub use crate::conntrack::StaleSockets;
    pub use crate::node::{DeviceStatus, Hooks, Status};
    pub use crate::node_config::NodeSettings as Settings;
}

pub mod root {
    pub use crate::inspect::{explain, verify};

    /// Switching a node from kube-proxy to weir and back.
    pub mod switch {
        pub use crate::migrate::{
            Drain, Migration, RETIRED, StaleFlows, Tuning, cancel_drain, import_flows, mount_bpffs,
        };
    }
}

pub mod run {
    pub use crate::node_config::{NodeFacts, policy};
}
