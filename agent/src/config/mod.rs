//! kube-proxy's flags and configuration file, and weir's own flags.
//!
//! Flags and file both fill in [`options::Options`], which is then checked and becomes
//! [`Settings`].

mod additions;
pub mod duration;
mod file;
mod flags;
mod ipvs;
mod options;
mod resolve;
mod settings;
mod socket_mode;
#[cfg(test)]
mod tests;
mod value;
mod watch;

pub(crate) use additions::{Additions, Offload};
pub use flags::{Flags, NodeFlags, PinFlags};
pub use resolve::Loaded;
pub use settings::*;
pub(crate) use socket_mode::SocketMode;
pub use value::parse_bool;
pub use watch::FileWatch;
