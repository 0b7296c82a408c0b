//! `sessionAffinity: ClientIP`.

use std::thread;
use std::time::Duration;

use anyhow::ensure;
use weir_tests::matrix::everywhere;
use weir_tests::{Family, Lab, eventually};

#[test]
fn a_client_keeps_its_backend_until_that_leaves() {
    everywhere(|lab| {
        let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
        let service =
            lab.deploy(lab.service().backends(&pods).balancer(lab.n1.vip()).affinity(600));
        let probes = lab.probes(&lab.clients(), service.external());
        let chosen: Vec<_> = probes.0.iter().map(|probe| probe.answer().by).collect();
        for (probe, server) in probes.0.iter().zip(&chosen) {
            assert!((0..10).all(|_| probe.answer().by == *server), "{probe} left {server}");
        }

        let remaining: Vec<_> = pods.into_iter().filter(|pod| pod.name != chosen[0]).collect();
        lab.deploy(service.backends(&remaining));
        for (probe, before) in probes.0.iter().zip(&chosen) {
            let now = eventually(|| {
                let now = probe.ask()?.by;
                ensure!(now != chosen[0], "{probe} still goes to {now}");
                Ok(now)
            });
            assert!(now == *before || *before == chosen[0], "{probe} left {before}, which stayed");
            probe.reaches(&[&now]);
        }
    });
}

#[test]
fn all_frontends_of_a_port_share_the_choice() {
    everywhere(|lab| {
        let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
        let service =
            lab.deploy(lab.service().backends(&pods).balancer(lab.n1.vip()).affinity(600));
        for probe in lab.probes(&[&lab.c1, &lab.n1], service.internal()) {
            let server = probe.answer().by;
            for target in [service.external(), service.on(&lab.n1)] {
                let other = probe.host.probe(probe.protocol, target.at(probe.family()));
                assert_eq!(other.answer().by, server, "{other}");
            }
        }
    });
}

#[test]
fn the_choice_is_forgotten_after_its_timeout() {
    let lab = Lab::builder().shared();
    let service = lab.service().backends(&[&lab.a1]).affinity(1);
    let probe = lab.c1.tcp(lab.deploy(service.clone()).cluster_ip(Family::V4));
    assert_eq!(probe.answer().by, "a1");
    // Among so many others, a fresh choice is rarely the same one.
    let others = (0..30).map(|_| weir_tests::addresses::unique_port());
    let mut service = service;
    let mut servers = Vec::new();
    for port in others {
        servers.push(lab.a2.serve("a2", probe.protocol, lab.a2.at(Family::V4, port)));
        service.slices.push(weir_tests::Slice::of(&[&lab.a2]).on_port(port));
    }
    lab.deploy(service);
    eventually(|| {
        // Each connection renews the choice, so the client must stay away.
        thread::sleep(Duration::from_millis(2200));
        ensure!(probe.ask()?.by == "a2", "the client is still sent to a1");
        Ok(())
    });
}
