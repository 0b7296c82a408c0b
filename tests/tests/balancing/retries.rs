//! A handshake that one backend fails goes to another.

use std::time::Duration;

use anyhow::ensure;
use weir_abi::Reason;
use weir_tests::matrix::{in_parallel, on_each_cni};
use weir_tests::raw::{Capture, Sender};
use weir_tests::{Failure, Family, Protocol, Slice, craft, eventually};

use super::*;

/// Each kind of client gets a Service of its own, so that it finds out for itself.
fn each_client(lab: &Lab, mode: &str, make: impl Fn() -> Service, test: impl Fn(&Probe) + Sync) {
    let tcp = |service: &Service| clients(lab, mode, service).only(Protocol::Tcp).0;
    let services: Vec<_> = (0..tcp(&make()).len()).map(|_| deploy_in(lab, mode, make())).collect();
    in_parallel(services.iter().enumerate(), |(index, service)| test(&tcp(service)[index]));
}

#[test]
fn a_silent_backend_costs_a_client_one_more_syn() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let _dead = Rule::silence(&lab.b1);
        for mode in MODES {
            let make = || service(&lab, &[&lab.b1, &lab.b2]).annotated("algorithm", "round-robin");
            each_client(&lab, mode, make, |probe| {
                assert_eq!(tally(probe, 8), counts([("b2", 8)]), "{probe}");
            });
        }
        assert!(
            lab.n1.total(Reason::FlowFailedOver) >= 6 && lab.n2.total(Reason::FlowFailedOver) >= 4
        );
    });
}

#[test]
fn a_refusal_is_hidden_under_every_algorithm() {
    let lab = Lab::builder().xdp().start();
    for (mode, algorithm) in [
        ("snat", "random"),
        ("snat", "least-connections"),
        ("snat", "maglev"),
        ("tunnel", "random"),
        ("dsr", "maglev"),
    ] {
        let slices = [Slice::of(&[&lab.a1]), Slice::of(&[&lab.b1]).on_port(1)];
        let make = || service(&lab, &[]).slices(slices.clone()).annotated("algorithm", algorithm);
        each_client(&lab, mode, make, |probe| {
            assert_eq!(tally(probe, 30), counts([("a1", 30)]), "{probe}");
        });
    }
    assert!(lab.nodes().iter().all(|node| node.total(Reason::BackendFailed) > 0));
}

#[test]
fn an_icmp_error_moves_a_handshake_as_an_rst_does() {
    let lab = Lab::builder().start_n1();
    let _rejecting =
        Rule::on(&lab.b1, "input", "tcp dport 8080 reject with icmpx host-unreachable");
    let make = || service(&lab, &[&lab.b1, &lab.b2]).annotated("algorithm", "round-robin");
    each_client(&lab, "snat", make, |probe| {
        assert_eq!(tally(probe, 4), counts([("b2", 4)]), "{probe}");
    });
    assert!(lab.n1.total(Reason::BackendFailed) >= 6);
}

#[test]
#[ignore = "needs a kernel with SCTP"]
fn an_sctp_handshake_leaves_a_silent_backend_and_one_that_aborts() {
    let lab = Lab::builder().sctp().start();
    let _dead = Rule::on(&lab.b1, "input", "meta l4proto sctp drop");
    for mode in ["snat", "tunnel"] {
        for failing in [Slice::of(&[&lab.b1]), Slice::of(&[&lab.b2]).on_port(1)] {
            let slices = [Slice::of(&[&lab.a1]), failing];
            let service = service(&lab, &[]).slices(slices).annotated("algorithm", "round-robin");
            let service = deploy_in(&lab, mode, service);
            // An unbound socket offers its peer all of the host's addresses.
            for probe in clients(&lab, mode, &service).only(Protocol::Sctp).source_port(0) {
                assert_eq!(tally(&probe, 2), counts([("a1", 2)]), "{probe}");
            }
        }
    }
    for node in lab.nodes() {
        assert!(node.total(Reason::FlowFailedOver) > 0 && node.total(Reason::BackendFailed) > 0);
    }
}

#[test]
fn where_all_refuse_so_does_the_service_and_soon_at_once() {
    let lab = Lab::builder().start_n1();
    let closed =
        |hosts: &[&Host]| lab.deploy(service(&lab, &[]).slices([Slice::of(hosts).on_port(1)]));
    let alone = lab.c1.tcp(closed(&[&lab.b1]).cluster_ip(Family::V4));
    assert_eq!((alone.ask(), lab.n1.total(Reason::BackendFailed)), (Err(Failure::Refused), 0));

    let service = closed(&lab.pods());
    assert_eq!(lab.c1.tcp(service.cluster_ip(Family::V4)).ask(), Err(Failure::Refused));
    assert_eq!(lab.n1.total(Reason::BackendFailed), 2);
    for probe in clients(&lab, "snat", &service).only(Protocol::Tcp) {
        assert!((0..10).all(|_| probe.ask() == Err(Failure::Refused)), "{probe}");
    }
    assert_eq!(lab.n1.total(Reason::BackendFailed), 2);
}

#[test]
fn the_first_backends_late_answer_is_turned_away() {
    let lab = Lab::builder().start_n1();
    for client in lab.clients() {
        let slices = [Slice::of(&[&lab.b1]).weighing(65_535), Slice::of(&[&lab.b2]).weighing(1)];
        let service =
            lab.deploy(service(&lab, &[]).slices(slices).annotated("algorithm", "round-robin"));
        let (before, slow) = (
            lab.n1.total(Reason::UnknownFlow),
            Rule::on(&lab.n2, "forward", &format!("ip saddr {} drop", lab.b1.addresses.v4)),
        );
        let (flow, answer) = client.tcp(service.vip(Family::V4)).hold();
        assert_eq!(answer.by, "b2");
        drop(slow);
        eventually(|| {
            ensure!(lab.b1.sh("ss -Htn state syn-recv").trim().is_empty(), "b1 still waits");
            Ok(())
        });
        assert!(lab.n1.total(Reason::UnknownFlow) > before, "for {}", client.name);
        assert_eq!(flow.ask().unwrap().by, "b2");
    }
}

#[test]
fn a_syn_with_data_stays_with_the_backend_that_may_have_taken_it() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(service(&lab, &[&lab.b1, &lab.b2]));
    let _deaf = [&lab.b1, &lab.b2].map(Rule::silence);
    let (from, to) = (lab.c1.at(Family::V4, 20_000), service.cluster_ip(Family::V4));
    let (sender, capture) = (Sender::new(&lab.c1, to.ip()), Capture::new(&lab.n2, "eth0"));
    let backend_of = |data: &[u8]| {
        sender.send(&craft::syn(from, to, data));
        capture.expect("the SYN", |packet| {
            (packet.get(20..22)? == from.port().to_be_bytes()).then(|| packet[16..20].to_vec())
        })
    };
    let first = backend_of(b"pay");
    for _ in 0..2 {
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(backend_of(b""), first);
    }
    assert_eq!(lab.n1.total(Reason::FlowFailedOver), 0);
}

#[test]
fn a_client_with_affinity_stays_with_the_backend_that_took_over() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(service(&lab, &[&lab.a1, &lab.b1, &lab.b2]).affinity(600));
    let probe = lab.c1.tcp(service.cluster_ip(Family::V6));
    let first = probe.answer().by;
    let dead = Rule::silence(lab.pods().into_iter().find(|pod| *pod.name == first).unwrap());
    let second = probe.answer().by;
    drop(dead);
    assert_ne!(first, second);
    assert_eq!(tally(&probe, 20), counts([(&second, 20)]));
}

#[test]
fn with_failover_off_a_refusal_reaches_the_client() {
    let lab = Lab::builder().flags(&["--failover=false", "--algorithm=round-robin"]).start_n1();
    let make =
        || service(&lab, &[]).slices([Slice::of(&[&lab.a1]), Slice::of(&[&lab.b1]).on_port(1)]);
    for (service, refusals) in [(make(), 10), (make().annotated("failover", " True "), 0)] {
        let probe = lab.c1.tcp(lab.deploy(service).cluster_ip(Family::V4));
        assert_eq!((0..20).filter(|_| probe.ask() == Err(Failure::Refused)).count(), refusals);
    }
}
