//! `--socket-lb`, as [`Config::pod_sockets`] records it for the programs and for `weir status`.

use weir_abi::Config;

use crate::config::SocketMode;

/// No program reads this value, since the ones that would are detached before it is written.
const OFF: u8 = 2;

pub(super) fn pod_sockets(mode: SocketMode) -> u8 {
    match mode {
        SocketMode::Host => 0,
        SocketMode::All => 1,
        SocketMode::Off => OFF,
    }
}

pub fn socket_lb_of(config: &Config) -> SocketMode {
    match config.pod_sockets {
        0 => SocketMode::Host,
        OFF => SocketMode::Off,
        _ => SocketMode::All,
    }
}
