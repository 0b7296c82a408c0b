//! The slow path's steps for the tunnel.

pub mod backend;
pub mod entry;
pub mod mouth;
