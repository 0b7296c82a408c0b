//! Reconciles weir's hooks, and the maps that describe the node, with what `host` sees.

mod attachments;
mod facts;
mod grace;
mod map_cache;
mod maps;
mod prefixes;
mod reconciler;
mod status;
mod thread;

pub use status::{DeviceStatus, Status};
pub use thread::ReconcilerThread;
