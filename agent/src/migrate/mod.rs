//! Switching a node from kube-proxy to weir and back, with no connection lost.

mod drain;
mod flow_filter;
mod frontends;
mod import;
mod kube_proxy;
mod leftovers;
mod migration;
mod prepare;
mod progress;
mod stale;

pub use drain::{Drain, RETIRED, cancel_drain};
pub(crate) use import::import_connections;
pub use import::import_flows;
pub use migration::Migration;
pub use prepare::{Tuning, mount_bpffs};
pub use stale::StaleFlows;
