//! What each socket was translated to, so that it sees frontends where the kernel sees backends.

use aya_ebpf::{bindings::BPF_ANY, btf_maps::SkStorage, macros::btf_map};
use weir_abi::{
    Address, Backend, FlowKey, SocketKey, SocketPeer,
    socket_direction::{RECEIVE, SEND},
};

use crate::{
    context::FullSocket,
    maps::{Lookup, SOCKETS},
};

#[btf_map(name = "weir_peers")]
static PEERS: SkStorage<Translation> = SkStorage::new();

/// A socket's last translation, which lives as long as the socket does.
#[repr(C)]
pub struct Translation {
    pub frontend: Address,
    backend: Address,
    pub frontend_port: u16,
    /// Zero once the socket has been pointed elsewhere.
    backend_port: u16,
}

impl Translation {
    #[inline(always)]
    pub fn of<'run>(socket: FullSocket) -> Option<&'run mut Self> {
        socket.storage(&PEERS, false)
    }

    #[inline(always)]
    pub fn leads_to(&self, address: Address, port: u16) -> bool {
        self.backend == address && self.backend_port == port
    }
}

#[inline(always)]
pub fn remember(socket: FullSocket, tuple: &FlowKey, backend: &Backend) {
    if let Some(last) = socket.storage(&PEERS, true) {
        (last.frontend, last.frontend_port) = (tuple.destination, tuple.destination_port);
        (last.backend, last.backend_port) = (backend.address, backend.port);
    }
}

/// A socket that now names a backend itself must see that backend's own address.
#[inline(never)]
pub fn forget(last: &mut Translation, cookie: u64, tuple: &FlowKey) {
    if last.leads_to(tuple.destination, tuple.destination_port) {
        last.backend_port = 0;
    }
    let _ =
        SOCKETS.remove(SocketKey::new(cookie, tuple.destination, tuple.destination_port, RECEIVE));
}

/// The backend that a UDP socket last sent to in place of this tuple's frontend.
#[inline(never)]
pub fn backend_of<'run>(cookie: u64, tuple: &FlowKey) -> Option<&'run mut SocketPeer> {
    SOCKETS.find(&SocketKey::new(cookie, tuple.destination, tuple.destination_port, SEND))
}

/// The frontend that a backend's datagrams should seem to come from.
#[inline(always)]
pub fn frontend_of<'run>(cookie: u64, address: Address, port: u16) -> Option<&'run mut SocketPeer> {
    SOCKETS.find(&SocketKey::new(cookie, address, port, RECEIVE))
}

/// A UDP socket may talk to many frontends at once, so each has entries of its own.
#[inline(always)]
pub fn remember_datagrams(cookie: u64, tuple: &FlowKey, backend: &Backend, service_port: u64) {
    remember_direction(cookie, tuple, backend, service_port, RECEIVE);
    remember_direction(cookie, tuple, backend, service_port, SEND);
}

#[inline(never)]
fn remember_direction(
    cookie: u64,
    tuple: &FlowKey,
    backend: &Backend,
    service_port: u64,
    direction: u8,
) {
    let frontend = (&tuple.destination, tuple.destination_port);
    let backend = (&backend.address, backend.port);
    let (from, to) = if direction == SEND { (frontend, backend) } else { (backend, frontend) };
    let key = SocketKey::new(cookie, *from.0, from.1, direction);
    let known = SOCKETS.find(&key).is_some_and(|peer| {
        peer.address == *to.0 && peer.port == to.1 && peer.service_port == service_port
    });
    if !known {
        let peer = SocketPeer { service_port, address: *to.0, port: to.1, reserved: [0; 6] };
        // An LRU makes room; should it fail, the socket's last translation stands in.
        let _ = SOCKETS.insert(key, peer, BPF_ANY.into());
    }
}
