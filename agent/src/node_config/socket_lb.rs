//! `--socket-lb`, as [`Config::pod_sockets`] records it for the programs and for `weir status`.

use weir_abi::Config;

use crate::config::SocketLb;

/// No program reads this value, since the ones that would are detached before it is written.
const OFF: u8 = 2;

pub(super) fn pod_sockets(mode: SocketLb) -> u8 {
    match mode {
        SocketLb::Host => 0,
        SocketLb::All => 1,
        SocketLb::Off => OFF,
    }
}

pub fn socket_lb_of(config: &Config) -> SocketLb {
    match config.pod_sockets {
        0 => SocketLb::Host,
        OFF => SocketLb::Off,
        _ => SocketLb::All,
    }
}
