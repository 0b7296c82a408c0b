//! Closes connected UDP sockets whose backend has left.
//!
//! A socket that was translated in `connect` holds its backend's address, and no program runs when
//! it sends. Its next call fails with `ECONNABORTED` once it is closed, so its owner reconnects.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::SockProtocol;
use weir_abi::{MemberKey, SocketKey, protocol, socket_direction};

use crate::dataplane::Maps;
use crate::netlink::{Request, Socket, flag};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const IPV4: u8 = 2;
const IPV6: u8 = 10;
const CONNECTED: u32 = 1 << 1;
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
/// Where container runtimes keep their pods' network namespaces.
const NAMESPACE_DIRECTORIES: [&str; 2] = ["/run/netns", "/run/docker/netns"];

/// `struct inet_diag_sockid`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SocketId {
    source_port: u16,
    destination_port: u16,
    source: [u8; 16],
    destination: [u8; 16],
    ifindex: u32,
    cookie: [u32; 2],
}

/// `struct inet_diag_req_v2`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Query {
    family: u8,
    protocol: u8,
    unused: [u8; 2],
    states: u32,
    id: SocketId,
}

/// The start of `struct inet_diag_msg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Answer {
    unused: [u8; 4],
    id: SocketId,
}

impl SocketId {
    /// The key that the socket has in `weir_sockets` if weir chose its peer.
    fn key(&self, family: u8) -> SocketKey {
        let [a, b, c, d, ..] = self.destination;
        let peer: IpAddr =
            if family == IPV4 { [a, b, c, d].into() } else { self.destination.into() };
        let cookie = u64::from(self.cookie[1]) << 32 | u64::from(self.cookie[0]);
        let port = u16::from_be(self.destination_port);
        SocketKey::new(cookie, peer.into(), port, socket_direction::RECEIVE)
    }
}

#[derive(Default)]
pub struct StaleSockets {
    /// Entries outlive their sockets, so these have been looked for already.
    handled: HashSet<SocketKey>,
}

impl StaleSockets {
    /// Returns how many it closed.
    pub fn close(&mut self, maps: &Maps) -> Result<u64> {
        let mut stale = HashSet::new();
        for entry in maps.sockets.entries() {
            let (key, peer) = entry?;
            let member = MemberKey::new(peer.service_port, key.address, key.port);
            if key.direction == socket_direction::RECEIVE && maps.members.get(&member)?.is_none() {
                stale.insert(key);
            }
        }
        let mut wanted: HashSet<_> = stale.difference(&self.handled).copied().collect();
        self.handled = stale;
        if wanted.is_empty() {
            return Ok(0);
        }
        let mut closed = destroy(&mut wanted)
            .context("the kernel needs CONFIG_INET_UDP_DIAG and CONFIG_INET_DIAG_DESTROY")?;
        if !wanted.is_empty() {
            // Entering a namespace changes the thread for good.
            let in_pods = std::thread::scope(|scope| {
                scope.spawn(|| destroy_in_pods(&mut wanted)).join().unwrap_or(Ok(0))
            });
            closed += in_pods?;
        }
        Ok(closed)
    }
}

/// Closes the wanted sockets of the calling thread's namespace, and strikes them off.
fn destroy(wanted: &mut HashSet<SocketKey>) -> io::Result<u64> {
    let mut socket = Socket::open(SockProtocol::NetlinkSockDiag)?;
    let mut closed = 0;
    for family in [IPV4, IPV6] {
        let query = Query { family, protocol: protocol::UDP, states: CONNECTED, ..Query::zeroed() };
        let mut found = Vec::new();
        socket.exchange(Request::new(SOCK_DIAG_BY_FAMILY, flag::DUMP, &query), |message| {
            let id = message.split::<Answer>().map(|(answer, _)| answer.id);
            found.extend(id.filter(|id| wanted.remove(&id.key(family))));
        })?;
        for id in found {
            match socket.execute(Request::new(SOCK_DESTROY, 0, &Query { id, ..query })) {
                Ok(()) => closed += 1,
                // Its owner was quicker.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {
                }
                Err(error) => return Err(error),
            }
        }
    }
    Ok(closed)
}

/// Needs `CAP_SYS_ADMIN` and the runtime's namespaces in view; without them it finds nothing.
fn destroy_in_pods(wanted: &mut HashSet<SocketKey>) -> io::Result<u64> {
    let mut node = Socket::open(SockProtocol::NetlinkRoute)?;
    let listings = NAMESPACE_DIRECTORIES.iter().filter_map(|path| std::fs::read_dir(path).ok());
    let mut closed = 0;
    for entry in listings.flatten().flatten() {
        let Ok(namespace) = File::open(entry.path()) else { continue };
        if !wanted.is_empty()
            && is_linked(&mut node, &namespace)
            && setns(&namespace, CloneFlags::CLONE_NEWNET).is_ok()
        {
            closed += destroy(wanted)?;
        }
    }
    Ok(closed)
}

/// The node has an ID for a namespace only if a device connects the two, or once did.
fn is_linked(node: &mut Socket, namespace: &File) -> bool {
    let request = Request::new(libc::RTM_GETNSID, 0, &0_u8);
    let mut id = None;
    let asked = node.exchange(request.value(NETNSA_FD, &namespace.as_raw_fd()), |message| {
        id = message.split::<u8>().and_then(|(_, attributes)| attributes.get::<i32>(NETNSA_NSID));
    });
    asked.is_ok() && id.is_some_and(|id| id >= 0)
}
