//! Where offloaded packets go, in which order and of which size.

use std::net::UdpSocket;

use weir_tests::addresses::unique_port;
use weir_tests::matrix::on_each_cni;
use weir_tests::{Family, Protocol};

use super::*;

#[test]
fn smoke_flows_from_pods_and_to_local_pods_skip_the_stack() {
    on_each_cni(|builder| {
        let lab = builder.start_n1();
        let remote = lab.deploy(lab.service().backends(&[&lab.b1]));
        for probe in to_local_pod(&lab).into_iter().chain(lab.probes(&[&lab.c1], remote.internal()))
        {
            hold_offloaded(&lab, &probe);
        }
    });
}

#[test]
fn a_masqueraded_flow_keeps_its_source_whichever_way_a_packet_takes() {
    on_each_cni(|builder| {
        let lab = builder.flags(&["--masquerade-all"]).start_n1();
        for backend in [&lab.a1, &lab.b1] {
            let service = lab.deploy(lab.service().backends(&[backend]));
            for probe in lab.probes(&[&lab.c1], service.internal()) {
                let (flow, first) = probe.hold();
                assert_ne!(first.peer.ip(), lab.c1.address(probe.family()));
                becomes_offloaded(&lab, &flow);
                assert_eq!(flow.ask().unwrap().peer, first.peer);
            }
        }
    });
}

#[test]
fn a_change_of_route_is_followed() {
    let lab = Lab::builder().start_n1();
    let probe = to_local_pod(&lab).only(Protocol::Udp).family(Family::V4).0.remove(0);
    let flow = hold_offloaded(&lab, &probe.timeout(std::time::Duration::from_millis(200)));
    let route = format!("blackhole {} metric 0", lab.c1.address(Family::V4));
    let original = lab.n1.sh(&format!("ip route show {}", lab.c1.address(Family::V4)));
    lab.n1.ip(&format!("route replace {route}"));
    eventually(|| flow.ask().err().map(drop).ok_or_else(|| anyhow::anyhow!("it still answers")));
    lab.n1.ip(&format!("route replace {original}"));
    eventually(|| Ok(flow.ask()?));
    becomes_offloaded(&lab, &flow);
}

#[test]
fn one_way_datagrams_stay_in_order_whichever_way_each_takes() {
    const BATCH: u32 = 50;
    let lab = Lab::builder().start_n1();
    let mut service = lab.service().backends(&[&lab.a1]);
    service.slices[0].port = unique_port();
    let service = lab.deploy(service);
    let sink =
        lab.a1.enter(|| UdpSocket::bind(lab.a1.at(Family::V4, service.slices[0].port))).unwrap();
    sink.set_read_timeout(Some(std::time::Duration::from_secs(5))).unwrap();
    let source = lab.c1.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let counts = || [Reason::Offloaded, Reason::Stack].map(|reason| lab.n1.total(reason));
    let (before, mut datagram) = (counts(), [0; 1000]);
    for batch in 0..400 {
        let numbers = batch * BATCH..(batch + 1) * BATCH;
        for number in numbers.clone() {
            // One that is longer than any before it takes the stack, amid the others.
            let length = 4 + (number + BATCH / 2) as usize / BATCH as usize;
            datagram[..4].copy_from_slice(&number.to_be_bytes());
            source.send_to(&datagram[..length], service.cluster_ip(Family::V4)).unwrap();
        }
        for number in numbers {
            sink.recv(&mut datagram).unwrap();
            assert_eq!(datagram[..4], number.to_be_bytes());
        }
    }
    let [offloaded, stack] = [0, 1].map(|index| counts()[index] - before[index]);
    assert!(offloaded > 15_000 && stack >= 400, "{offloaded} offloaded, {stack} through the stack");
}

#[test]
fn aggregated_packets_are_offloaded_and_a_smaller_mtu_is_discovered() {
    let lab = Lab::builder().start_n1();
    for probe in to_local_pod(&lab).only(Protocol::Tcp) {
        let flow = hold_offloaded(&lab, &probe.clone().sizes(100_000, 100_000));
        let backend = lab.a1.address(probe.family());
        let route =
            lab.n1.sh(&format!("ip -{} route show {backend}", probe.family().pick("4", "6")));
        let route = route.trim().trim_end_matches("pref medium");
        lab.n1.ip(&format!("route replace {route} mtu lock 1300"));
        becomes_offloaded(&lab, &flow);
        let learned = probe.host.sh(&format!("ip route get {}", probe.target.ip()));
        assert!(learned.contains("mtu 1300"), "{probe}: {learned}");
        lab.n1.ip(&format!("route replace {route}"));
    }
}
