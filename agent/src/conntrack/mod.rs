//! Connection tracking in user space: garbage collection of weir's flow tables, sockets whose
//! backend has left, and the kernel's own conntrack.

mod gc;
pub mod kernel;
mod sockets;

pub use gc::{SweepStats, Sweeper, sweep_once};
pub use sockets::StaleSockets;
