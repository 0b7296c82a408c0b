//! Sends an RST in another host's name.
//!
//! A raw socket would need `CAP_NET_RAW`. In repair mode, which needs only `CAP_NET_ADMIN`, a TCP socket
//! can be given a connection's addresses and numbers, and then be aborted.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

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
        set(&socket, libc::SOL_IP, libc::IP_TRANSPARENT, 1)?;
    } else {
        set(&socket, libc::SOL_IPV6, libc::IPV6_TRANSPARENT, 1)?;
    }
    set(&socket, libc::SOL_TCP, libc::TCP_REPAIR, 1)?;
    set(&socket, libc::SOL_TCP, libc::TCP_REPAIR_QUEUE, SEND_QUEUE)?;
    set(&socket, libc::SOL_TCP, libc::TCP_QUEUE_SEQ, sequence)?;
    socket.bind(&server.into())?;
    socket.connect(&client.into())?;
    set(&socket, libc::SOL_TCP, libc::TCP_REPAIR, OFF_QUIETLY)?;
    socket.set_linger(Some(Duration::ZERO))
}

fn set(socket: &Socket, level: i32, name: i32, value: u32) -> io::Result<()> {
    // SAFETY: the pointer and the length are those of `value`.
    let result =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) };
    nix::errno::Errno::result(result).map(drop).map_err(Into::into)
}
