//! The node's own sockets, of every kind.

use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, Type};
use weir_tests::addresses::POD_CIDRS;
use weir_tests::{Addresses, Answer, Family, Lab, Protocol, request};

#[test]
fn an_output_firewall_sees_only_backends() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(lab.service().backends(&[&lab.a1, &lab.b1]).balancer(lab.n1.vip()));
    let (v4, v6) = POD_CIDRS.split_once(',').unwrap();
    lab.n1.nft(&format!(
        "table inet host {{ chain output {{
            type filter hook output priority filter; policy drop
            meta l4proto icmpv6 accept
            ip daddr {v4} accept
            ip6 daddr {v6} accept
        }}; }}"
    ));
    for target in [service.internal(), service.external(), service.on(&lab.n1)] {
        lab.probes(&[&lab.n1], target).reach(&["a1", "b1"]);
    }
}

#[test]
fn a_socket_may_be_bound_to_an_address_that_backends_cannot_answer() {
    const PRIVATE: Addresses = Addresses::new([10, 255, 0, 1], [0xfd00, 0x255, 0, 0, 0, 0, 0, 1]);
    let lab = Lab::builder().start_n1();
    lab.n1.ip(&format!("addr add {} dev lo\naddr add {} dev lo", PRIVATE.v4, PRIVATE.v6));
    let service = lab.deploy(lab.service().backends(&[&lab.n2, &lab.b1]).with_node_ports());
    for target in [service.internal(), service.on(&lab.n1)] {
        lab.probes(&[&lab.n1], target).source(PRIVATE).reach(&["n2", "b1"]);
    }
    let on_loopback = SocketAddr::from((Ipv4Addr::LOCALHOST, service.ports[0].node_port));
    for protocol in Protocol::COMMON {
        let probe = lab.n1.probe(protocol, on_loopback);
        probe.reaches(&["n2", "b1"]);
        probe.source(on_loopback.ip()).reaches(&["n2", "b1"]);
    }
}

#[test]
fn a_socket_may_be_bound_to_the_device_that_leads_to_its_backend() {
    let lab = Lab::builder().shared();
    let service = lab.deploy(lab.service().backends(&[&lab.b1]));
    for probe in lab.probes(&[&lab.n1, &lab.c1], service.internal()) {
        let flow = probe.connect_with(|socket| socket.bind_device(Some(b"eth0"))).unwrap();
        assert_eq!(flow.ask().map(|answer| answer.by).as_deref(), Ok("b1"), "{probe}");
    }
}

#[test]
fn a_multipath_socket_sees_the_service_as_its_peer() {
    let lab = Lab::builder().shared();
    let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
    for (client, family) in lab.clients().into_iter().flat_map(|it| Family::ALL.map(|f| (it, f))) {
        let (target, protocol) = (service.vip(family), socket2::Protocol::MPTCP);
        let socket = client.socket(Domain::for_address(target), Type::STREAM, protocol).unwrap();
        socket.connect(&target.into()).unwrap();
        socket.send(&request(0, 0)).unwrap();
        assert_eq!(Answer::read(std::io::BufReader::new(&socket), 0).unwrap().by, "b1");
        assert_eq!(socket.peer_addr().unwrap().as_socket(), Some(target), "{}", client.name);
    }
}
