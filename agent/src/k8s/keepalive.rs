//! TCP keepalive, for which `kube::Client` has no setting. Without it, a watch of a server that has
//! vanished looks like a quiet one for minutes.

use std::os::fd::BorrowedFd;
use std::time::Duration;
use std::{fs, io};

use hyper_util::client::legacy::connect::HttpInfo;
use socket2::{SockRef, TcpKeepalive};

/// Ends each connection to this one's peer half a minute after that was last heard. The pool's spare
/// ones count too, since a later watch may get one. The client keeps its sockets to itself, so this
/// finds them among the process's descriptors.
pub(super) fn enable(connection: &HttpInfo) -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let Ok(number) = entry?.file_name().to_string_lossy().parse() else { continue };
        // SAFETY: other descriptors are only asked for their peer, which is harmless even if one has
        // just been closed. Those that match are the client's, which runs on this thread alone.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = SockRef::from(&descriptor);
        if socket.peer_addr().is_ok_and(|peer| peer.as_socket() == Some(connection.remote_addr())) {
            let probes = TcpKeepalive::new()
                .with_time(Duration::from_secs(15))
                .with_interval(Duration::from_secs(5));
            socket.set_tcp_keepalive(&probes)?;
            socket.set_tcp_user_timeout(Some(Duration::from_secs(30)))?;
        }
    }
    Ok(())
}
