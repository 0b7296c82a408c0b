//! Shows a socket the frontend where the kernel would show the backend.

use weir_abi::{FlowKey, Frontend, family, protocol};

use crate::{
    conntrack::socket::{self, Translation},
    context::{FullSocket, SocketCall},
    lb, maps, sys,
};

const IPPROTO_MPTCP: u32 = 262;

/// For `recvmsg`.
#[inline(always)]
pub fn show_sender<const FAMILY: u8>(call: SocketCall<FAMILY>) {
    if !show_frontend(call, call.socket()) {
        let (address, port) = call.peer();
        if maps::may_be_served(&address, port) {
            note_untranslated_sender(call);
        }
    }
}

/// For `getpeername`.
#[inline(always)]
pub fn show_peer<const FAMILY: u8>(call: SocketCall<FAMILY>) {
    if call.protocol() == IPPROTO_MPTCP {
        // `connect` ran for the subflow, which has the translation.
        call.with_subflow(|subflow| {
            show_frontend(call, subflow);
        });
    } else {
        show_frontend(call, call.socket());
    }
}

#[inline(always)]
fn show_frontend<const FAMILY: u8>(call: SocketCall<FAMILY>, socket: FullSocket) -> bool {
    let Some(last) = Translation::of(socket) else { return false };
    let (address, port) = call.peer();
    if call.protocol() == protocol::UDP.into()
        && let Some(peer) = socket::frontend_of(call.cookie(), address, port)
    {
        call.set_peer(peer.address, peer.port);
    } else if last.leads_to(address, port) {
        call.set_peer(last.frontend, last.frontend_port);
    } else {
        return false;
    }
    true
}

/// A datagram that really comes from a frontend's address and port was translated by tc, or is a
/// client's, such as a balancer's probe. Either way what is sent there next must reach tc as it is.
#[inline(never)]
fn note_untranslated_sender<const FAMILY: u8>(call: SocketCall<FAMILY>) {
    let mut reply = FlowKey { protocol: protocol::UDP, ..FlowKey::default() };
    (reply.destination, reply.destination_port) = call.peer();
    reply.family = if reply.destination.is_ipv4() { family::IPV4 } else { family::IPV6 };
    if lb::frontend::find(&reply, &mut Frontend::default()) {
        socket::leave_to_tc(call.cookie(), &reply);
    }
    sys::clear_return_register();
}
