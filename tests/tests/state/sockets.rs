//! Connected UDP sockets that were translated in `connect`, when their backend leaves.

use std::io::ErrorKind;

use anyhow::ensure;
use weir_tests::{Family, Protocol, eventually};

use crate::support::serving;

#[test]
fn a_pods_socket_is_closed_when_its_backend_leaves_and_the_nodes_is_moved() {
    let (lab, _) = serving(&["--socket-lb=all"]);
    let node = &lab.n1;
    // A container runtime keeps its pods' namespaces here.
    node.sh(&format!(
        "mkdir -p /run/netns; touch /run/netns/c1; mount --bind {} /run/netns/c1",
        lab.c1.netns().display()
    ));
    let moving = lab.deploy(lab.service().backends(&[&lab.a1]).with_node_ports());
    let staying = lab.deploy(lab.service().backends(&[&lab.a1]).with_node_ports());
    let sockets = |service: &weir_tests::Service| {
        Family::ALL.map(|family| lab.c1.udp(service.cluster_ip(family)).hold().0)
    };
    let (stale, sound) = (sockets(&moving), sockets(&staying));
    let own = lab.probes(&[node], moving.on(node)).only(Protocol::Udp).hold();
    let (direct, _) = node.udp(lab.a1.at(Family::V4, 8080)).hold();

    lab.deploy(moving.backends(&[&lab.a2]));
    own.end_up_at("a2");
    for flow in &stale {
        eventually(|| {
            let error = flow.socket.take_error()?.map(|error| error.kind());
            ensure!(error == Some(ErrorKind::ConnectionAborted), "the socket has {error:?}");
            Ok(())
        });
    }
    for flow in sound.iter().chain([&direct]) {
        assert_eq!(flow.ask().unwrap().by, "a1");
    }
}

#[test]
fn the_nodes_socket_is_closed_once_its_packets_cannot_reach_a_device() {
    let (lab, _) = serving(&[]);
    let service = lab.deploy(lab.service().backends(&[&lab.a1]));
    let flows = Family::ALL.map(|family| lab.n1.udp(service.cluster_ip(family)).hold().0);
    lab.deploy(service.backends(&[&lab.a2]));
    for (flow, address) in flows.iter().zip(lab.a1.addresses.both()) {
        lab.n1.ip(&format!("route del {address}\nroute add blackhole {address}"));
        eventually(|| {
            let error = flow.socket.take_error()?.map(|error| error.kind());
            ensure!(error == Some(ErrorKind::ConnectionAborted), "the socket has {error:?}");
            Ok(())
        });
    }
}
