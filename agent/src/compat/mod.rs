//! The public paths of release 0.1.0 whose items live elsewhere or have other names.
//!
//! The agent itself uses none of them. A module that kept its name re-exports its part from here.

pub mod netlink;

pub mod dataplane {
    pub use crate::conntrack::{
        GarbageCollector as Sweeper, GcStats as SweepStats, collect_garbage as sweep_once,
    };
    pub use crate::dataplane::{KernelServiceMaps as ServiceTables, PresenceFilter as HintTable};

    impl crate::dataplane::Dataplane {
        /// The same as [`Self::presence_filter`].
        pub fn hints(&self) -> &HintTable {
            self.presence_filter()
        }
    }
}

pub mod host {
    pub use super::netlink;
    pub use crate::conntrack::StaleSockets;
    pub use crate::node::{DeviceStatus, ReconcilerThread as Hooks, Status};
    pub use crate::node_config::NodeSettings as Settings;
}

impl crate::metrics::Metrics {
    /// The same as [`Self::collected_garbage`].
    pub fn swept(&self, took: std::time::Duration, removed: u64) {
        self.collected_garbage(took, removed);
    }
}

pub mod output {
    pub use crate::cli::output::TextTable as Table;
}

pub mod plan {
    pub use crate::plan::ServiceTable as Table;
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
