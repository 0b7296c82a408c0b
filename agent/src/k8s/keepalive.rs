//! TCP keepalive, for which `kube::Client` has no setting. Without it, a watch of a server that has
//! vanished looks like a quiet one for minutes.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;
use std::{fs, io};

use hyper_util::client::legacy::connect::HttpInfo;
use socket2::{SockAddr, SockRef, TcpKeepalive};

/// Ends the connection half a minute after its peer was last heard. The client keeps the socket to
/// itself, so this finds it among the process's descriptors by its addresses.
pub(super) fn enable(connection: &HttpInfo) -> io::Result<()> {
    let is = |found: io::Result<SockAddr>, wanted: SocketAddr| {
        found.is_ok_and(|found| found.as_socket() == Some(wanted))
    };
    for entry in fs::read_dir("/proc/self/fd")? {
        let Ok(number) = entry?.file_name().to_string_lossy().parse() else { continue };
        // SAFETY: other descriptors are only asked for their addresses, which is harmless even if
        // one has just been closed. The one that matches is held open by the response being read.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = SockRef::from(&descriptor);
        if is(socket.peer_addr(), connection.remote_addr())
            && is(socket.local_addr(), connection.local_addr())
        {
            let probes = TcpKeepalive::new()
                .with_time(Duration::from_secs(15))
                .with_interval(Duration::from_secs(5));
            socket.set_tcp_keepalive(&probes)?;
            return socket.set_tcp_user_timeout(Some(Duration::from_secs(30)));
        }
    }
    Ok(())
}
