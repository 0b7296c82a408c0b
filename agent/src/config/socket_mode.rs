//! `--socket-lb`. [`SocketLb`] and [`Settings`] are released as exhaustive types, so `off` is
//! neither a variant of the one nor a field of the other: it is an empty `cgroup_root`.

use std::path::PathBuf;

use clap::ValueEnum;

use super::{Settings, SocketLb};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, ValueEnum)]
pub(crate) enum SocketMode {
    /// Only the node's own sockets
    #[default]
    Host,
    /// Pods' sockets too
    All,
    /// Nobody's; no program is attached to a cgroup
    Off,
}

impl SocketMode {
    /// The values of [`Settings::socket_lb`] and [`Settings::cgroup_root`].
    pub(super) fn settings(self, cgroup_root: Option<PathBuf>) -> (SocketLb, Option<PathBuf>) {
        match self {
            Self::Host => (SocketLb::Host, cgroup_root),
            Self::All => (SocketLb::All, cgroup_root),
            Self::Off => (SocketLb::Host, Some(PathBuf::new())),
        }
    }
}

impl Settings {
    pub(crate) fn socket_mode(&self) -> SocketMode {
        match (self.socket_lb, &self.cgroup_root) {
            (_, Some(root)) if root.as_os_str().is_empty() => SocketMode::Off,
            (SocketLb::Host, _) => SocketMode::Host,
            (SocketLb::All, _) => SocketMode::All,
        }
    }
}
