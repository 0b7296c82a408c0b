//! Closes connected UDP sockets whose backend has left, where tc cannot move them.
//!
//! A socket that was translated in `connect` holds its backend's address. The node's own are moved at
//! tc egress, for as long as their packets get there. Any other is closed: its next call fails with
//! `ECONNABORTED`, so its owner reconnects.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use netlink_bindings::inet_diag::{ReqV2, Request, Sockid};
use netlink_bindings::utils::{find_attr, parse_i32};
use nix::sched::{CloneFlags, setns};
use weir_abi::{MemberKey, SocketKey, protocol, socket_direction};

use super::reach::leaves_by_a_device;
use crate::dataplane::Maps;
use crate::netlink::{Raw, Socket, errno};

const SOCK_DESTROY: u16 = 21;
const IPV4: u8 = 2;
const IPV6: u8 = 10;
const CONNECTED: u32 = 1 << 1;
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
/// Where container runtimes keep their pods' network namespaces.
const NAMESPACE_DIRECTORIES: [&str; 2] = ["/run/netns", "/run/docker/netns"];

/// The key that a socket has in `weir_sockets` if weir chose its peer.
fn key(id: &Sockid, family: u8) -> SocketKey {
    let [a, b, c, d, ..] = id.dst;
    let peer: IpAddr = if family == IPV4 { [a, b, c, d].into() } else { id.dst.into() };
    let [low, high]: [u32; 2] = bytemuck::cast(id.cookie);
    let cookie = u64::from(high) << 32 | u64::from(low);
    SocketKey::new(cookie, peer.into(), id.dport(), socket_direction::RECEIVE)
}

#[derive(Default)]
pub struct StaleSockets {
    /// Entries outlive their sockets, so these have been looked for already.
    handled: HashSet<SocketKey>,
    /// The old backends of sockets that tc is moving.
    watched: HashSet<IpAddr>,
}

impl StaleSockets {
    /// How soon [`Self::has_stranded`] should be asked.
    pub fn patience(&self) -> Duration {
        if self.watched.is_empty() { Duration::MAX } else { Duration::from_millis(500) }
    }

    /// Whether the packets of a socket that tc was moving no longer get there.
    pub fn has_stranded(&self) -> bool {
        !self.watched.is_empty()
            && Socket::open(libc::NETLINK_ROUTE).is_ok_and(|mut kernel| {
                self.watched.iter().any(|backend| !leaves_by_a_device(&mut kernel, *backend))
            })
    }

    /// Returns how many it closed.
    pub fn close(&mut self, maps: &Maps) -> Result<u64> {
        let mut stale = HashSet::new();
        for entry in maps.sockets.entries() {
            let (key, peer) = entry?;
            let member = MemberKey::new(peer.service_port, key.address, key.port);
            // A loopback address only stands in for a backend.
            if key.direction == socket_direction::RECEIVE
                && !IpAddr::from(key.address).is_loopback()
                && maps.members.get(&member)?.is_none()
                // A range's members have no port.
                && maps.members.get(&MemberKey { port: 0, ..member })?.is_none()
            {
                stale.insert(key);
            }
        }
        let mut wanted: HashSet<_> = stale.difference(&self.handled).copied().collect();
        self.handled = stale;
        self.watched.clear();
        if wanted.is_empty() {
            return Ok(0);
        }
        let mut kernel = Socket::open(libc::NETLINK_ROUTE)?;
        let is_moved = |key: &SocketKey| {
            let backend = key.address.into();
            let moved = self.watched.contains(&backend) || leaves_by_a_device(&mut kernel, backend);
            if moved {
                self.watched.insert(backend);
                self.handled.remove(key);
            }
            moved
        };
        let mut closed = destroy(&mut wanted, is_moved)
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

/// Closes the wanted sockets of the calling thread's namespace, except those to `spare`, and strikes
/// them all off.
fn destroy(
    wanted: &mut HashSet<SocketKey>,
    mut spare: impl FnMut(&SocketKey) -> bool,
) -> io::Result<u64> {
    let mut socket = Socket::open(libc::NETLINK_SOCK_DIAG)?;
    let mut closed = 0;
    for family in [IPV4, IPV6] {
        let query = ReqV2 { family, protocol: protocol::UDP, states: CONNECTED, ..ReqV2::new() };
        let mut found = Vec::new();
        socket.ask(&Request::new().op_udp_diag_dump(&query), |(answer, _)| {
            found.extend(Some(answer.sockid).filter(|id| wanted.remove(&key(id, family))));
        })?;
        for sockid in found.into_iter().filter(|id| !spare(&key(id, family))) {
            let one = ReqV2 { sockid, ..query };
            let request = Raw::new(libc::NETLINK_SOCK_DIAG, SOCK_DESTROY, 0, one.as_slice());
            match socket.execute(&request) {
                Ok(()) => closed += 1,
                // Its owner was quicker.
                Err(error) if matches!(errno(&error), Some(libc::ENOENT | libc::ESTALE)) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(closed)
}

/// Needs `CAP_SYS_ADMIN` and the runtime's namespaces in view; without them it finds nothing.
fn destroy_in_pods(wanted: &mut HashSet<SocketKey>) -> io::Result<u64> {
    let mut node = Socket::open(libc::NETLINK_ROUTE)?;
    let listings = NAMESPACE_DIRECTORIES.iter().filter_map(|path| std::fs::read_dir(path).ok());
    let mut closed = 0;
    for entry in listings.flatten().flatten() {
        let Ok(namespace) = File::open(entry.path()) else { continue };
        if !wanted.is_empty()
            && is_linked(&mut node, &namespace)
            && setns(&namespace, CloneFlags::CLONE_NEWNET).is_ok()
        {
            closed += destroy(wanted, |_| false)?;
        }
    }
    Ok(closed)
}

/// The node has an ID for a namespace only if a device connects the two, or once did.
fn is_linked(node: &mut Socket, namespace: &File) -> bool {
    let header = [0; 4];
    let request = Raw::new(libc::NETLINK_ROUTE, libc::RTM_GETNSID, 0, &header)
        .attribute(NETNSA_FD, &namespace.as_raw_fd().to_ne_bytes());
    let mut id = None;
    let asked = node.ask(&request, |answer| {
        id = answer.get(header.len()..).and_then(|it| parse_i32(find_attr(it, NETNSA_NSID)?));
    });
    asked.is_ok() && id.is_some_and(|id| id >= 0)
}
