//! `weir::host::netlink`.

pub use crate::netlink::{Attributes, Message, Request, Socket, after, flag, read};
