//! Frontends and backends at unusual addresses.

use serde_json::json;
use weir_tests::addresses::{ECHO_PORT, ROUTER};
use weir_tests::matrix::everywhere;
use weir_tests::{Addresses, Endpoint, Lab, join};

use crate::everyone;

/// As with MetalLB in layer 2 mode, nobody answers the node's own ARP for it.
#[test]
fn a_balancer_address_may_be_on_the_nodes_own_subnet() {
    everywhere(|lab| {
        let service = lab.service().backends(&[&lab.a1, &lab.b1]).balancer(ROUTER.plus(230));
        let service = lab.deploy(service);
        lab.probes(&[&lab.c1, &lab.n1], service.external()).reach(&["a1", "b1"]);
    });
}

#[test]
fn a_route_may_make_a_whole_prefix_local() {
    let lab = Lab::builder().start_n1();
    let vip = lab.n1.vip();
    lab.n1
        .ip("route add local 10.201.0.0/24 dev eth0\nroute add local 2001:db8:1b:1::/96 dev eth0");
    let service = lab.deploy(lab.service().backends(&[&lab.a1, &lab.b1]).balancer(vip));
    everyone(&lab, &service).reach(&["a1", "b1"]);
    let node_port = vip.plus(7).port(service.ports[0].node_port);
    lab.probes(&lab.clients(), node_port).reach(&["a1", "b1"]);
}

#[test]
fn a_backend_on_a_second_subnet_sees_the_nodes_address_there() {
    const STORE: Addresses = Addresses::new([10, 254, 0, 1], [0xfd00, 0x254, 0, 0, 0, 0, 0, 1]);
    let lab = Lab::builder().start_n1();
    lab.switch.ip(&join("br0", STORE));
    lab.n1.ip(&join("eth0", STORE.plus(1)));
    lab.serve(&lab.switch, "store", STORE, ECHO_PORT);
    let backend = Endpoint { addresses: STORE, ..lab.switch.endpoint() };
    let service = lab.deploy(lab.service().endpoints([backend]).balancer(lab.n1.vip()));
    let probes = everyone(&lab, &service);
    probes.get_through("store");
    probes.are_seen_as(STORE.plus(1));
}

#[test]
fn an_external_ip_may_be_another_nodes_address() {
    let lab = Lab::builder().start();
    let at_n2 = |service: weir_tests::Service| {
        lab.deploy(service.with("externalIPs", json!(lab.n2.addresses.both())))
    };
    let clients = [&lab.client, &lab.c1, &lab.n1, &lab.c2, &lab.n2];
    at_n2(lab.service().backends(&[&lab.a1, &lab.b1]));
    lab.probes(&clients, lab.n2.addresses.port(80)).reach(&["a1", "b1"]);
    lab.probes(&clients, lab.n2.addresses.port(ECHO_PORT)).reach(&["n2"]);

    // The frontend is its own backend.
    at_n2(lab.service().backends(&[&lab.n2]).on_port(ECHO_PORT));
    lab.probes(&clients, lab.n2.addresses.port(ECHO_PORT)).reach(&["n2"]);
}
