//! Connection tracking in user space: garbage collection of weir's flow table, sockets whose
//! backend has left, and the kernel's own conntrack.

mod census;
mod gc;
mod growth;
pub mod kernel;
mod pass;
mod permits;
mod reach;
mod schedule;
mod sockets;

pub use gc::GarbageCollector;
pub use pass::{GcStats, collect_garbage};
pub(crate) use permits::Permits;
pub use sockets::StaleSockets;
