//! Routes that lead nowhere, and several that lead to one place.

use std::time::Duration;

use weir_tests::addresses::{ECHO_PORT, ROUTER, SERVICE_CIDRS, pod_network};
use weir_tests::matrix::{in_parallel, with_and_without_xdp};
use weir_tests::{Addresses, Endpoint, Failure, Lab, Protocol, join};

use crate::everyone;

#[test]
fn the_service_range_may_be_routed_anywhere() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(lab.service().backends(&[&lab.a1, &lab.b1]));
    let placeholder = ROUTER.plus(200).both();
    for way in ["dev eth0", "dev lo", "via GATEWAY"] {
        for (range, gateway) in SERVICE_CIDRS.split(',').zip(placeholder) {
            let way = way.replace("GATEWAY", &gateway.to_string());
            lab.n1.ip(&format!("route replace {range} {way}"));
        }
        lab.probes(&[&lab.c1, &lab.n1], service.internal()).reach(&["a1", "b1"]);
    }
}

#[test]
fn forwarding_may_be_off_on_loopback() {
    let lab = Lab::builder().start_n1();
    lab.n1.sysctls(&[("ipv4/conf/lo/forwarding", "0"), ("ipv6/conf/lo/forwarding", "0")]);
    let service = lab.deploy(lab.service().backends(&[&lab.a1, &lab.b1]).balancer(lab.n1.vip()));
    everyone(&lab, &service).reach(&["a1", "b1"]);
}

#[test]
fn a_backend_that_cannot_be_reached_is_reported_to_the_client() {
    let lab = Lab::builder().start_n1();
    let (dead, unrouted) = (ROUTER.plus(200), pod_network(9).plus(10));
    for address in unrouted.both() {
        lab.n1.ip(&format!("route add unreachable {address}"));
    }
    let services = [dead, unrouted].map(|addresses| {
        let backend = Endpoint { addresses, ..lab.b1.endpoint() };
        lab.deploy(lab.service().endpoints([backend]).balancer(lab.n1.vip()))
    });
    let probes = services.iter().flat_map(|service| everyone(&lab, service).only(Protocol::Tcp));
    in_parallel(probes, |probe| assert_eq!(probe.ask(), Err(Failure::Unreachable), "{probe}"));
}

#[test]
fn a_flow_keeps_to_one_of_two_equal_uplinks() {
    const FAR: Addresses = Addresses::new([10, 253, 0, 1], [0xfd00, 0x253, 0, 0, 0, 0, 0, 1]);
    with_and_without_xdp(|builder| {
        let lab = builder.build();
        let (node, router) = (&lab.n1, &lab.router);
        let leaves = [1, 2].map(|number: u8| {
            let leaf =
                Addresses::new([10, 252, number, 1], [0xfd00, 0x252, number.into(), 0, 0, 0, 0, 1]);
            let (name, Addresses { v4, v6 }) = (format!("leaf{number}"), leaf.plus(1));
            router.ip(&format!(
                "link add {name} index 20{number} type veth peer name eth{number} netns {}\n{}",
                node.netns().display(),
                join(&name, leaf),
            ));
            router.sh(&format!("ethtool -K {name} tx off gro on"));
            node.ip(&join(&format!("eth{number}"), leaf.plus(1)));
            router.nft(&format!(
                "table inet {name} {{ chain only_its_own_link {{
                    type filter hook prerouting priority raw
                    iifname != {name} ip saddr {v4} th dport {ECHO_PORT} drop
                    iifname != {name} ip6 saddr {v6} th dport {ECHO_PORT} drop
                }}; }}"
            ));
            leaf.both()
        });
        node.sysctls(&[
            ("ipv4/fib_multipath_hash_policy", "1"),
            ("ipv6/fib_multipath_hash_policy", "1"),
            ("ipv4/conf/all/rp_filter", "2"),
        ]);
        for (index, far) in FAR.both().into_iter().enumerate() {
            let [one, other] = leaves.map(|leaf| leaf[index]);
            node.ip(&format!("route add {far} nexthop via {one} nexthop via {other}"));
            router.ip(&format!("addr add {far} dev lo"));
        }
        lab.serve(router, "far", FAR, ECHO_PORT);
        node.start(&[]);
        let backend = Endpoint { addresses: FAR, ..router.endpoint() };
        let service = lab.deploy(lab.service().endpoints([backend]).balancer(node.vip()));
        let probes = everyone(&lab, &service);
        probes.reach(&["far"]);
        let held: Vec<_> = (0..6).map(|_| probes.hold()).collect();
        // Long enough for each flow to look its route up again.
        std::thread::sleep(Duration::from_millis(1500));
        held.iter().for_each(weir_tests::Flows::are_intact);
    });
}
