//! What each socket was translated to, so that it sees frontends where the kernel sees backends.

use aya_ebpf::{bindings::BPF_ANY, btf_maps::SkStorage, macros::btf_map};
use weir_abi::{
    Address, Backend, FlowKey, SocketKey, SocketPeer, protocol,
    socket_direction::{RECEIVE, SEND},
};

use crate::{
    context::{FullSocket, Skb},
    maps::{Lookup, Only, RUNTIME, SOCKETS},
    sys,
};

#[btf_map(name = "weir_peers")]
static PEERS: SkStorage<Translation> = SkStorage::new();

/// What tc egress must know of a translated socket.
pub mod flag {
    /// It is a pod's, and none of tc's business.
    pub const POD: u8 = 1 << 0;
    /// kube-proxy would masquerade it.
    pub const MASQUERADE: u8 = 1 << 1;
    /// Its owner chose its source address, so the route did not.
    pub const BOUND: u8 = 1 << 2;
    /// Its peer is a loopback address that stands in for the frontend.
    pub const STAND_IN: u8 = 1 << 3;
}

/// A socket's last translation, which lives as long as the socket does.
#[repr(C)]
pub struct Translation {
    pub frontend: Address,
    pub backend: Address,
    pub frontend_port: u16,
    /// Zero once the socket has been pointed elsewhere.
    pub backend_port: u16,
    /// The low half of the generation in which tc last found nothing to do for it.
    checked_in: u16,
    checked: bool,
    flags: u8,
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

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub fn set_checked(&mut self, generation: u32) {
        (self.checked_in, self.checked) = (generation as u16, true);
    }
}

/// The translation that gave this packet its destination, if the packet's own socket has one.
#[inline(never)]
pub fn of_packet<'run>(skb: Skb, key: &FlowKey) -> Option<&'run mut Translation> {
    let last = Translation::of(skb.socket()?)?;
    last.leads_to(key.destination, key.destination_port).then_some(last)
}

/// Whether the packet's socket was translated, and tc has yet to look at it since the last change.
#[inline(always)]
pub fn awaits_check(skb: Skb, key: &FlowKey) -> bool {
    skb.has_socket()
        && of_packet(skb, key).is_some_and(|last| {
            !last.checked || last.checked_in != RUNTIME.only().generation as u16
        })
}

#[inline(always)]
pub fn remember(socket: FullSocket, tuple: &FlowKey, backend: &Backend, flags: u8) {
    let Some(last) = socket.storage(&PEERS, true) else { return };
    // Only a UDP socket that goes on as before can keep its check.
    last.checked &= tuple.protocol == protocol::UDP
        && last.leads_to(backend.address, backend.port)
        && last.flags == flags;
    (last.frontend, last.frontend_port) = (tuple.destination, tuple.destination_port);
    (last.backend, last.backend_port, last.flags) = (backend.address, backend.port, flags);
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

/// The backend that a UDP socket last sent to in place of this tuple's frontend. Its port is zero
/// if the socket has been left to tc.
#[inline(never)]
pub fn backend_of<'run>(cookie: u64, tuple: &FlowKey) -> Option<&'run mut SocketPeer> {
    SOCKETS.find(&SocketKey::new(cookie, tuple.destination, tuple.destination_port, SEND))
}

/// The frontend that a backend's datagrams should seem to come from.
#[inline(always)]
pub fn frontend_of<'run>(cookie: u64, address: Address, port: u16) -> Option<&'run mut SocketPeer> {
    SOCKETS.find(&SocketKey::new(cookie, address, port, RECEIVE))
}

/// Leaves a UDP socket's datagrams for this tuple's frontend to tc, from now on.
#[inline(never)]
pub fn leave_to_tc(cookie: u64, tuple: &FlowKey) {
    remember_direction(cookie, tuple, &Backend::default(), 0, SEND);
    sys::clear_return_register();
}

/// Whether the socket already knows this backend as another frontend. Their replies would look alike.
#[inline(never)]
pub fn is_ambiguous(cookie: u64, tuple: &FlowKey, backend: &Backend) -> bool {
    frontend_of(cookie, backend.address, backend.port).is_some_and(|known| {
        known.address != tuple.destination || known.port != tuple.destination_port
    })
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
