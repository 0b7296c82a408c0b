//! weir's agent. Data flows one way: `k8s -> model -> plan -> dataplane`.
//!
//! `docs/architecture.md` describes the layers, and `tests/layers` holds them apart.

pub mod cli;
mod compat;
pub mod config;
mod conntrack;
pub mod dataplane;
mod failover;
pub mod host;
pub mod http;
pub mod inspect;
pub mod k8s;
mod logging;
#[cfg(test)]
mod manual;
pub mod metrics;
mod migrate;
pub mod model;
mod netlink;
mod node;
mod node_config;
pub mod plan;
pub mod run;
pub mod suggest;
pub mod text;
mod tunnel;
pub mod units;

pub use compat::root::*;
