//! What ejects a backend for all clients, what does not, and how it comes back.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Context, ensure};
use weir_abi::Reason;
use weir_tests::addresses::OTHER_CLIENT;
use weir_tests::raw::Sender;
use weir_tests::{Failure, Family, Protocol, Signal, Slice, craft, eventually};

use super::*;

fn in_turns(lab: &Lab) -> Service {
    service(lab, &[&lab.b1, &lab.b2]).annotated("algorithm", "round-robin")
}

fn ejections(lab: &Lab) -> f64 {
    lab.n1.metrics().sum("weir_backend_ejections_total", &[])
}

/// Has `probe` ask, with little patience, until `n1` has ejected a backend.
#[track_caller]
fn ask_until_ejected(lab: &Lab, probe: &Probe) {
    let (hasty, before) = (probe.clone().timeout(Duration::from_millis(100)), ejections(lab));
    eventually(|| {
        let _ = hasty.ask();
        ensure!(ejections(lab) > before, "{probe} has had nothing ejected");
        Ok(())
    });
}

/// An ejected backend gets a trial now and then, which costs a datagram.
#[track_caller]
fn assert_avoided(probe: &Probe) {
    let hasty = probe.clone().timeout(Duration::from_millis(300));
    let answered = (0..20).filter(|_| hasty.ask().is_ok_and(|answer| answer.by == "b2")).count();
    assert!(answered >= 18, "{probe}: b2 answered {answered} of 20");
}

#[test]
fn a_dead_backend_is_ejected_for_udp_too_and_the_operator_is_told() {
    let lab = Lab::builder().api_server().start_n1();
    let service = lab.deploy(in_turns(&lab));
    let dead = Rule::silence(&lab.b1);
    // This client never stays for a second SYN.
    ask_until_ejected(&lab, &lab.c1.tcp(service.cluster_ip(Family::V4)));
    clients(&lab, "snat", &service).family(Family::V4).0.iter().for_each(assert_avoided);

    let [b1, b2] = [&lab.b1, &lab.b2].map(|pod| format!("{}/TCP", pod.at(Family::V4, 8080)));
    let kubeconfig = format!("--kubeconfig={}", lab.cluster.api().kubeconfig("admin").display());
    let explain = ["explain", &service.name, "--hostname-override=n1", &kubeconfig];
    for text in [say(&lab, &["status"]), say(&lab, &explain)] {
        assert!(text.contains(&format!("{b1} is silent")) && text.contains("is ejected"), "{text}");
        assert_eq!(text.matches(&b2).count(), text.matches(&format!("{b2} n2 ready")).count());
    }
    drop(dead);
    clients(&lab, "snat", &service).reach(&["b1", "b2"]);
    for reason in ["BackendEjected", "BackendReturned"] {
        let message = eventually(|| {
            let events =
                lab.cluster.api().get(&format!("/api/v1/events?fieldSelector=reason={reason}"))?;
            events["items"][0]["message"].as_str().map(str::to_owned).context("there is no Event")
        });
        assert!(message.starts_with(&b1), "{message}");
    }
    let metrics = lab.n1.metrics();
    assert_eq!(metrics.get("weir_backend_ejections_total", &[("reason", "silent")]), Some(1.0));
    assert_eq!(metrics.get("weir_backend_returns_total", &[]), Some(1.0));
    assert!(say(&lab, &["status"]).contains(&format!("{b1} was ejected, and has returned")));
}

#[test]
fn a_dead_node_fails_no_connection_in_the_tunnel() {
    let lab = Lab::builder().xdp().start();
    let make = |(mode, algorithm)| {
        deploy_in(&lab, mode, service(&lab, &[&lab.a1, &lab.b1]).annotated("algorithm", algorithm))
    };
    let services = [("tunnel", "random"), ("dsr", "maglev"), ("dsr", "round-robin")].map(make);
    lab.n2.ip("link set eth0 down");
    weir_tests::matrix::in_parallel(&services, |service| {
        for probe in lab.probes(&[&lab.client], service.external()).only(Protocol::Tcp) {
            assert_eq!(tally(&probe, 20), counts([("a1", 20)]), "{probe}");
        }
    });
}

#[test]
fn a_closed_udp_port_is_ejected_and_a_flow_that_went_there_moves() {
    let lab = Lab::builder().start();
    let make = || in_turns(&lab).slices([Slice::of(&[&lab.b1]).on_port(1), Slice::of(&[&lab.b2])]);
    for mode in MODES {
        for index in 0..clients(&lab, mode, &make()).only(Protocol::Udp).0.len() {
            let probe = clients(&lab, mode, &deploy_in(&lab, mode, make()))
                .only(Protocol::Udp)
                .0
                .remove(index);
            let flows =
                [(); 2].map(|()| probe.clone().timeout(Duration::from_secs(2)).connect().unwrap());
            let first = flows.each_ref().map(|flow| flow.ask().is_ok());
            assert!(first.contains(&false), "{probe}");
            assert!(
                flows.iter().all(|flow| flow.ask().is_ok_and(|it| it.by == "b2")),
                "{mode}: {probe}"
            );
        }
    }
    let service = lab.deploy(make());
    ask_until_ejected(&lab, &lab.c1.udp(service.cluster_ip(Family::V6)));
    eventually(|| {
        ensure!(say(&lab, &["status", "-o", "json"]).contains("\"ejected\""), "none is ejected");
        Ok(())
    });
}

#[test]
fn a_lone_backend_gets_no_probe() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(lab.service().slices([Slice::of(&[&lab.a1]).on_port(7000)]));
    lab.c1.udp(service.cluster_ip(Family::V4)).fails(Failure::Refused);
    let server = lab.a1.enter(|| UdpSocket::bind(lab.a1.at(Family::V4, 7000))).unwrap();
    server.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
    assert_eq!(server.recv(&mut []).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
}

#[test]
fn silence_on_udp_ejects_nothing() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(in_turns(&lab));
    let _sink = Rule::silence(&lab.b1);
    let hasty = lab.c1.udp(service.cluster_ip(Family::V4)).timeout(Duration::from_millis(200));
    assert_eq!((0..30).filter(|_| hasty.ask().is_ok()).count(), 15);
    assert!(!say(&lab, &["status"]).contains("backends:"));
}

#[test]
fn a_blocked_client_ejects_nothing_for_others() {
    let lab = Lab::builder().start_n1();
    let [blocked, admitted, b1] = [&lab.c1, &lab.a2, &lab.b1].map(|pod| pod.addresses.v4);
    // In the second, the agent's probes are blocked too.
    for rule in [
        format!("ip saddr {blocked} ip daddr {b1} drop"),
        format!(
            "tcp dport 8080 ip saddr != {admitted} ip saddr . ip daddr != {{ {blocked} . {} }} drop",
            lab.b2.addresses.v4
        ),
    ] {
        let at = lab.deploy(in_turns(&lab)).cluster_ip(Family::V4);
        let (_policy, before) =
            (Rule::on(&lab.n2, "forward", &rule), lab.n1.total(Reason::FlowFailedOver));
        while lab.n1.total(Reason::FlowFailedOver) < before + 2 {
            assert_eq!(lab.c1.tcp(at).answer().by, "b2");
            std::thread::sleep(Duration::from_millis(50));
        }
        assert_eq!(tally(&lab.a2.tcp(at), 20), counts([("b1", 10), ("b2", 10)]));
        assert!(ejections(&lab) < 1.0, "under {rule}");
    }
}

#[test]
fn forged_syns_eject_nothing_even_where_probes_are_blocked() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(in_turns(&lab));
    let rule = format!("tcp dport 8080 ip saddr != {} drop", lab.c1.addresses.v4);
    let _policy = Rule::on(&lab.n2, "forward", &rule);
    let vip = service.vip(Family::V4);
    let sender = Sender::new(&lab.client, vip.ip());
    for _ in 0..8 {
        for number in 0..50 {
            sender.send(&craft::syn(OTHER_CLIENT.plus(number).at(Family::V4, 20_000), vip, &[]));
        }
        std::thread::sleep(Duration::from_millis(500));
    }
    assert!(lab.n1.total(Reason::FlowFailedOver) >= 50);
    assert_eq!(
        tally(&lab.c1.tcp(service.cluster_ip(Family::V4)), 20),
        counts([("b1", 10), ("b2", 10)])
    );
    assert!(ejections(&lab) < 1.0);
}

#[test]
fn with_no_agent_clients_eject_a_backend_and_a_trial_brings_it_back() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(in_turns(&lab));
    lab.n1.stop(Signal::SIGKILL);
    let dead = Rule::silence(&lab.b1);
    let probes =
        lab.probes(&[&lab.c1, &lab.a2], service.internal()).family(Family::V4).only(Protocol::Tcp);
    let is_ejected = || {
        String::from_utf8_lossy(&lab.n1.weir(&["status"]).output().unwrap().stdout)
            .contains("is ejected")
    };
    eventually(|| {
        probes.0.iter().for_each(|probe| assert_eq!(tally(probe, 2), counts([("b2", 2)])));
        ensure!(is_ejected(), "b1 is not ejected");
        Ok(())
    });
    assert_avoided(&lab.client.udp(service.vip(Family::V4)));
    drop(dead);
    lab.client.tcp(service.vip(Family::V4)).reaches(&["b1", "b2"]);
    assert!(!is_ejected());
}
