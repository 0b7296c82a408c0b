//! BIRD, keepalived and Open vSwitch.

use weir_tests::matrix::{in_parallel, with_and_without_xdp};
use weir_tests::parts::bird::{self, ANYCAST};
use weir_tests::parts::keepalived::{self, VIRTUAL};
use weir_tests::{Lab, Part};

use crate::assert_everything_is_served;

#[test]
fn routes_from_bird_are_followed_and_an_anycast_address_is_served_by_either_node() {
    with_and_without_xdp(|builder| {
        let lab = builder.beside(&[Part::Bird]).start();
        assert_everything_is_served(&lab);
        let service = lab.service().backends(&[&lab.a1, &lab.b1]).balancer(ANYCAST.plus(1)).local();
        let probes = lab.probes(&[&lab.client], lab.deploy(service).external());
        probes.reach(&["a1", "b1"]);
        bird::withdraw(&lab, &lab.n1);
        probes.reach(&["b1"]);
    });
}

#[test]
fn keepaliveds_address_is_served_wherever_it_moves() {
    in_parallel([false, true], |virtual_mac| {
        let lab = Lab::builder().xdp().start();
        let service = lab.service().backends(&[&lab.a1, &lab.b1]);
        let spread = lab.deploy(service.balancer(VIRTUAL));
        let service = lab.service().backends(&[&lab.a1, &lab.b1]);
        let local = lab.deploy(service.on_port(81).balancer(VIRTUAL).local());
        let is_served_by = |backend| {
            lab.probes(&lab.clients(), spread.external()).reach(&["a1", "b1"]);
            lab.probes(&[&lab.client], local.external()).reach(&[backend]);
        };
        keepalived::start(&lab, virtual_mac);
        is_served_by("a1");
        lab.probes(&[&lab.client], VIRTUAL.port(spread.ports[0].node_port)).reach(&["a1", "b1"]);
        keepalived::fail_over(&lab);
        is_served_by("b1");
    });
}

#[test]
fn frames_for_keepaliveds_virtual_mac_are_the_nodes() {
    with_and_without_xdp(|builder| {
        assert_everything_is_served(&builder.beside(&[Part::Keepalived]).start());
    });
}

#[test]
fn the_uplink_may_be_a_port_of_open_vswitch() {
    assert_everything_is_served(&Lab::builder().beside(&[Part::Ovs]).start());
}

#[test]
#[ignore = "needs a kernel with Open vSwitch"]
fn the_uplink_may_be_a_port_of_the_kernels_open_vswitch() {
    assert_everything_is_served(&Lab::builder().beside(&[Part::OvsKernel]).start());
}
