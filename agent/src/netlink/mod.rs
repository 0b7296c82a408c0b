//! The netlink protocol. It knows nothing of the rest of the agent.

pub mod netfilter;
mod socket;

pub use socket::*;
