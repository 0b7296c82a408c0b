//! Pods with a `macvlan` or `ipvlan` link, whose frames cross the uplink and are not the node's.

use weir_tests::addresses::ECHO_PORT;
use weir_tests::matrix::with_and_without_xdp;
use weir_tests::parts::plugins::{SECOND_GATEWAY, second_addresses};
use weir_tests::{Builder, Part};

use crate::assert_everything_is_served;

/// `owner` answers for an address that is both a guest's and a frontend's.
fn guests_are_strangers(builder: Builder, owner: &str) {
    let lab = builder.start();
    assert_everything_is_served(&lab);

    // A guest's request goes to the router, and comes to its own node like any outsider's.
    let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
    lab.probes(&[&lab.c1, &lab.c2], service.external()).get_through("b1");

    // The router sends this address to the guest, whatever a Service on the guest's node says.
    let (guest, address) = (second_addresses(&lab.a2), lab.n2.vip());
    for (address, guest) in address.both().into_iter().zip(guest.both()) {
        lab.a2.ip(&format!("addr add {address} dev net1 nodad"));
        lab.router.ip(&format!("route add {address} via {guest}"));
    }
    lab.serve(&lab.a2, "guest", address, ECHO_PORT);
    let service = lab.service().on_port(ECHO_PORT).backends(&[&lab.a1]).balancer(address);
    let service = lab.deploy(service);
    lab.probes(&[&lab.router], service.external()).source(SECOND_GATEWAY).reach(&[owner]);
}

#[test]
fn macvlan_guests_are_left_alone_and_served_like_outsiders() {
    with_and_without_xdp(|builder| guests_are_strangers(builder.beside(&[Part::Macvlan]), "guest"));
}

#[test]
#[ignore = "needs a kernel with ipvlan"]
fn ipvlan_guests_are_left_alone_and_served_like_outsiders() {
    // They share the node's link address, which the compatibility page lists as a limit.
    with_and_without_xdp(|builder| guests_are_strangers(builder.beside(&[Part::Ipvlan]), "a1"));
}
