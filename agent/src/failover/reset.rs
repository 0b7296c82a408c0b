//! Sends an RST in another host's name.
//!
//! A raw socket would need `CAP_NET_RAW`. In repair mode, which needs only `CAP_NET_ADMIN`, a TCP socket
//! can be given a connection's addresses and numbers, and then be aborted.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::TcpRepair;
use socket2::{Domain, Socket, Type};
use weir_abi::FlowKey;

const SEND_QUEUE: u32 = 2;
/// Leaves repair mode without a window probe.
const OFF_QUIETLY: u32 = u32::MAX;

/// To the sender of `request`, who expects `sequence` next.
pub(super) fn send(request: &FlowKey, sequence: u32) -> io::Result<()> {
    let client = SocketAddr::new(request.source.to_ip(request.family), request.source_port);
    let server =
        SocketAddr::new(request.destination.to_ip(request.family), request.destination_port);
    let socket = Socket::new(Domain::for_address(server), Type::STREAM.nonblocking(), None)?;
    if server.is_ipv4() {
        socket.set_ip_transparent_v4(true)?;
    } else {
        socket.set_ip_transparent_v6(true)?;
    }
    setsockopt(&socket, TcpRepair, &1)?;
    set_repair_option(&socket, libc::TCP_REPAIR_QUEUE, SEND_QUEUE)?;
    set_repair_option(&socket, libc::TCP_QUEUE_SEQ, sequence)?;
    socket.bind(&server.into())?;
    socket.connect(&client.into())?;
    setsockopt(&socket, TcpRepair, &OFF_QUIETLY)?;
    socket.set_linger(Some(Duration::ZERO))
}

/// Neither `socket2` nor `nix` has these.
fn set_repair_option(socket: &Socket, name: i32, value: u32) -> io::Result<()> {
    // SAFETY: the pointer and the length are those of `value`.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_TCP, name, (&raw const value).cast(), 4)
    };
    nix::errno::Errno::result(result).map(drop).map_err(Into::into)
}
