//! Full-size packets, fragments and narrow paths, with no MTU set.

use std::time::Duration;

use weir_abi::Reason;
use weir_tests::matrix::{everywhere, on_each_cni, with_and_without_xdp};
use weir_tests::raw::Sender;
use weir_tests::{Family, Protocol, craft, request};

use super::*;

fn assert_large_messages_cross(lab: &Lab, service: &Service) {
    let probes = from_outside(lab, service);
    assert_client_is_seen(&probes.clone().only(Protocol::Tcp).sizes(2_000_000, 2_000_000), "b1");
    for size in [1400, 5000, 20_000] {
        probes.clone().only(Protocol::Udp).sizes(size, size).get_through("b1");
    }
}

#[test]
fn large_messages_cross_in_both_directions() {
    everywhere(|lab| {
        for mode in MODES {
            assert_large_messages_cross(lab, &deploy(lab, service(lab, mode, &[&lab.b1])));
        }
    });
}

#[test]
fn neither_tcp_nor_fragments_need_icmp() {
    on_each_cni(|builder| {
        let lab = builder.start();
        for mode in MODES {
            let probes = from_outside(&lab, &deploy(&lab, service(&lab, mode, &[&lab.b1])));
            let streams = probes.clone().only(Protocol::Tcp).sizes(500_000, 500_000);
            assert_client_is_seen(&streams, "b1");
            let datagrams = probes.only(Protocol::Udp);
            // The last fragment has one to eight bytes, or is full.
            for size in (2850..2960).chain([9000]) {
                assert_client_is_seen(&datagrams.clone().sizes(size, size), "b1");
            }
        }
        assert_eq!(lab.nodes().map(|node| node.total(Reason::TooBig)), [0, 0]);
        assert!(lab.nodes().iter().all(|node| node.total(Reason::PacketSplit) > 0));
    });
}

#[test]
fn fragments_may_come_in_any_order() {
    everywhere(|lab| {
        let service = deploy(lab, service(lab, "tunnel", &[&lab.b1]));
        for probe in from_outside(lab, &service).only(Protocol::Udp) {
            let flow = probe.connect().unwrap();
            let whole = craft::udp(flow.local(), probe.target, &request(4000, 0));
            let sender = Sender::new(&lab.client, probe.target.ip());
            for (id, order) in (1..).zip([[3, 2, 1, 0], [1, 0, 3, 2]]) {
                let pieces = craft::fragments(&whole, id);
                for index in order {
                    sender.send(&pieces[index]);
                }
                assert_eq!(flow.receive().map(|answer| answer.peer), Ok(flow.local()), "{probe}");
            }
        }
    });
}

#[test]
fn the_backend_learns_of_a_narrow_path_to_the_client() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let narrow =
            |family| format!("route add {} dev lan mtu lock 1280\n", lab.client.address(family));
        lab.router.ip(&Family::ALL.map(narrow).concat());
        for (mode, backend) in MODES.into_iter().zip([&lab.b1, &lab.b2]) {
            let probes = from_outside(&lab, &deploy(&lab, service(&lab, mode, &[backend])));
            assert_client_is_seen(&probes.only(Protocol::Tcp).sizes(0, 500_000), &backend.name);
        }
    });
}

#[test]
fn the_nodes_learn_of_a_narrow_path_between_them() {
    with_and_without_xdp(|builder| {
        let lab = builder.start();
        for family in Family::ALL {
            let [router, n1, n2, pod] =
                [&lab.router, &lab.n1, &lab.n2, &lab.b1].map(|it| it.address(family));
            lab.n1.ip(&format!("route add {pod} via {router}"));
            lab.n2.ip(&format!("route add {n1} via {router}"));
            lab.router.ip(&format!(
                "route add {pod} via {n2} mtu lock 1400\nroute add {n1} dev eth0 mtu lock 1400"
            ));
        }
        // The client's own packets to the entry node go by the route to its balancer addresses.
        let service = deploy(&lab, service(&lab, "tunnel", &[&lab.b1]));
        let probes = from_outside(&lab, &service).only(Protocol::Tcp).sizes(300_000, 300_000);
        assert_client_is_seen(&probes.map(|it| it.timeout(Duration::from_secs(20))), "b1");
        assert!(lab.nodes().iter().all(|node| node.total(Reason::TooBig) > 0));
    });
}
