//! The first stage: from headers to a `Packet`.

mod early;
pub mod fragment;
mod general;
mod plain;
mod sctp;

pub use self::{general::general, plain::plain};
