//! The second stage, connection tracking: the flow table, each flow's state, and source ports.

pub mod create;
pub mod demote;
mod entry;
pub mod evict;
pub mod foreign;
pub mod null_binding;
pub mod ports;
pub mod presence;
pub mod socket;
pub mod stall;
pub mod state;
pub mod table;
pub mod update;

pub use self::{entry::Connection, ports::Draft, ports::SourcePort};
