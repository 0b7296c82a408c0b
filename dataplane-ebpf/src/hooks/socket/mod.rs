//! The socket programs.

mod incoming;
mod outgoing;

use aya_ebpf::{macros::cgroup_sock_addr, programs::SockAddrContext};
use weir_abi::family::{IPV4, IPV6};

use crate::{context::SocketCall, sys};

const REFUSE: i32 = 0;
const PROCEED: i32 = 1;
const ECONNREFUSED: i32 = 111;

#[cgroup_sock_addr(connect4)]
fn weir_connect4(context: SockAddrContext) -> i32 {
    send_to::<IPV4, false>(&context)
}

#[cgroup_sock_addr(connect6)]
fn weir_connect6(context: SockAddrContext) -> i32 {
    send_to::<IPV6, false>(&context)
}

#[cgroup_sock_addr(sendmsg4)]
fn weir_sendmsg4(context: SockAddrContext) -> i32 {
    send_to::<IPV4, true>(&context)
}

#[cgroup_sock_addr(sendmsg6)]
fn weir_sendmsg6(context: SockAddrContext) -> i32 {
    send_to::<IPV6, true>(&context)
}

#[cgroup_sock_addr(recvmsg4)]
fn weir_recvmsg4(context: SockAddrContext) -> i32 {
    incoming::show_sender(SocketCall::<IPV4>(&context));
    PROCEED
}

#[cgroup_sock_addr(recvmsg6)]
fn weir_recvmsg6(context: SockAddrContext) -> i32 {
    incoming::show_sender(SocketCall::<IPV6>(&context));
    PROCEED
}

#[cgroup_sock_addr(getpeername4)]
fn weir_peername4(context: SockAddrContext) -> i32 {
    incoming::show_peer(SocketCall::<IPV4>(&context));
    PROCEED
}

#[cgroup_sock_addr(getpeername6)]
fn weir_peername6(context: SockAddrContext) -> i32 {
    incoming::show_peer(SocketCall::<IPV6>(&context));
    PROCEED
}

#[inline(always)]
fn send_to<const FAMILY: u8, const SENDS: bool>(context: &SockAddrContext) -> i32 {
    if outgoing::translate::<FAMILY, SENDS>(SocketCall(context)) {
        return PROCEED;
    }
    // As a closed port would; the default, `EPERM`, makes NFS clients spin.
    sys::set_errno(ECONNREFUSED);
    REFUSE
}
