//! Whether the node's packets for an address still get as far as a device's egress.

use std::io;
use std::net::IpAddr;

use netlink_bindings::{rt_neigh, rt_route};
use nix::sys::socket::AddressFamily;

use crate::netlink::Socket;

/// They do not if there is no route, or if its next hop does not answer.
pub fn leaves_by_a_device(kernel: &mut Socket, destination: IpAddr) -> bool {
    let Ok(Some((ifindex, next_hop))) = route(kernel, destination) else { return false };
    // A neighbour with no entry has yet to be asked.
    !has_failed(kernel, ifindex, next_hop).unwrap_or(false)
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }) as u8
}

fn route(kernel: &mut Socket, destination: IpAddr) -> io::Result<Option<(u32, IpAddr)>> {
    let header = rt_route::Rtmsg { rtm_family: family(destination), ..rt_route::Rtmsg::new() };
    let mut request = rt_route::Request::new().op_getroute_do(&header);
    request.encode().push_dst(destination);
    let mut found = None;
    kernel.ask(&request, |(_, route)| {
        found = route.get_oif().ok().map(|oif| (oif, route.get_gateway().unwrap_or(destination)));
    })?;
    Ok(found)
}

fn has_failed(kernel: &mut Socket, ifindex: u32, neighbour: IpAddr) -> io::Result<bool> {
    let header = rt_neigh::Ndmsg {
        ndm_family: family(neighbour),
        ndm_ifindex: ifindex.cast_signed(),
        ..rt_neigh::Ndmsg::new()
    };
    let mut request = rt_neigh::Request::new().op_getneigh_do(&header);
    request.encode().push_dst(neighbour);
    let (mut state, mut probes) = (0, 0);
    kernel.ask(&request, |(header, entry)| {
        (state, probes) = (header.ndm_state, entry.get_probes().unwrap_or(0));
    })?;
    // Each packet starts a failed neighbour's resolution afresh. The kernel counts a first request
    // as the fourth probe, since it skips the unicast ones.
    Ok(state == libc::NUD_FAILED || state == libc::NUD_INCOMPLETE && probes > 4)
}
