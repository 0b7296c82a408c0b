//! A small Kubernetes network in namespaces, for the tests, the demo and the benchmarks.
//!
//! ```text
//! client -- router -- switch (API server) -- n1: pods a1, a2, c1
//!                                         -- n2: pods b1, b2, c2
//! ```
//!
//! The lab has no link to the outside, and goes when its process does. Whatever cannot be set up is
//! a panic that says why: a test without its lab has failed.

pub mod addresses;
mod api_server;
mod capabilities;
mod client;
mod cluster;
pub mod craft;
mod echo;
mod host;
mod http;
mod lab;
mod load;
pub mod matrix;
mod metrics;
mod namespace;
mod network;
mod node;
pub mod parts;
mod probes;
mod process;
pub mod progress;
pub mod raw;
mod relay;
mod sandbox;
mod service;
mod socket_maker;
pub mod tools;
pub mod tunnel;
pub mod usage;
mod wait;

pub use addresses::{Addresses, Family, Target};
pub use api_server::{ApiError, ApiServer};
pub use capabilities::{POD_CAPABILITIES, with_capabilities};
pub use client::{Answer, Failure, Flow, Probe, Protocol};
pub use cluster::Cluster;
pub use echo::{Server, request};
pub use host::Host;
pub use http::Response;
pub use lab::{Builder, Lab, SharedLab};
pub use load::{Load, Tally};
pub use metrics::Metrics;
pub use network::{Cni, join};
pub use nix::sys::signal::Signal;
pub use node::{Node, Proxy};
pub use parts::Part;
pub use probes::{Flows, Probes};
pub use process::{Process, stdout_of};
pub use relay::Relay;
pub use service::{Endpoint, Port, Service, Slice};
pub use wait::{eventually, eventually_within, scaled};
