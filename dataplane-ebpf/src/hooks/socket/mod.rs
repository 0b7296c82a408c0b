//! The socket programs.

mod outgoing;

use aya_ebpf::{macros::cgroup_sock_addr, programs::SockAddrContext};
use weir_abi::{
    family::{IPV4, IPV6},
    protocol,
};

use self::outgoing::Kind;
use crate::{
    conntrack::socket::{self, Translation},
    context::SocketCall,
    sys,
};

const REFUSE: i32 = 0;
const PROCEED: i32 = 1;
const ECONNREFUSED: i32 = 111;

#[cgroup_sock_addr(connect4)]
fn weir_connect4(context: SockAddrContext) -> i32 {
    send_to::<IPV4>(&context, Kind::Connect)
}

#[cgroup_sock_addr(connect6)]
fn weir_connect6(context: SockAddrContext) -> i32 {
    send_to::<IPV6>(&context, Kind::Connect)
}

#[cgroup_sock_addr(sendmsg4)]
fn weir_sendmsg4(context: SockAddrContext) -> i32 {
    send_to::<IPV4>(&context, Kind::Send)
}

#[cgroup_sock_addr(sendmsg6)]
fn weir_sendmsg6(context: SockAddrContext) -> i32 {
    send_to::<IPV6>(&context, Kind::Send)
}

#[cgroup_sock_addr(recvmsg4)]
fn weir_recvmsg4(context: SockAddrContext) -> i32 {
    show_frontend::<IPV4>(&context)
}

#[cgroup_sock_addr(recvmsg6)]
fn weir_recvmsg6(context: SockAddrContext) -> i32 {
    show_frontend::<IPV6>(&context)
}

#[cgroup_sock_addr(getpeername4)]
fn weir_peername4(context: SockAddrContext) -> i32 {
    show_frontend::<IPV4>(&context)
}

#[cgroup_sock_addr(getpeername6)]
fn weir_peername6(context: SockAddrContext) -> i32 {
    show_frontend::<IPV6>(&context)
}

#[inline(always)]
fn send_to<const FAMILY: u8>(context: &SockAddrContext, kind: Kind) -> i32 {
    if outgoing::translate(SocketCall::<FAMILY>(context), kind) {
        return PROCEED;
    }
    // As a closed port would; the default, `EPERM`, makes NFS clients spin.
    sys::set_errno(ECONNREFUSED);
    REFUSE
}

/// Shows the frontend where the kernel would show the backend.
#[inline(always)]
fn show_frontend<const FAMILY: u8>(context: &SockAddrContext) -> i32 {
    let call = SocketCall::<FAMILY>(context);
    let Some(last) = Translation::of(call.socket()) else { return PROCEED };
    let (address, port) = call.peer();
    if call.protocol() == protocol::UDP
        && let Some(peer) = socket::frontend_of(call.cookie(), address, port)
    {
        call.set_peer(peer.address, peer.port);
    } else if last.leads_to(address, port) {
        call.set_peer(last.frontend, last.frontend_port);
    }
    PROCEED
}
