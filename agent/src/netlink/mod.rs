//! The netlink protocol. It knows nothing of the rest of the agent.
//!
//! `netlink-bindings` encodes and decodes the messages. It reads them in place and skips what it
//! does not know, so an attribute that a newer kernel has added cannot hide a device.

mod error;
mod message;
pub mod netfilter;
mod raw;
mod socket;

pub use error::errno;
pub use message::{Message, flag, text};
pub use raw::Raw;
pub use socket::Socket;
