//! Connection tracking in user space: garbage collection of weir's flow tables, sockets whose
//! backend has left, and the kernel's own conntrack.

mod gc;
pub mod kernel;
mod reach;
mod schedule;
mod sockets;

pub use gc::{GarbageCollector, GcStats, collect_garbage};
pub use sockets::StaleSockets;
