//! `weir/weight` and `weir/weights`.

use weir_tests::addresses::OTHER_CLIENT;
use weir_tests::{Family, Protocol, Slice};

use super::*;

#[test]
fn a_canary_gets_its_share_under_every_algorithm() {
    let lab = Lab::builder().xdp().shared();
    let slices = [Slice::of(&[&lab.a1, &lab.b1]).weighing(45), Slice::of(&[&lab.b2]).weighing(10)];
    // Ports of their own, so that each is a new flow.
    let mut ports = 10_000..;
    for (mode, algorithm, slack) in [
        ("snat", "random", 45),
        ("snat", "maglev", 45),
        ("snat", "round-robin", 2),
        ("snat", "least-connections", 2),
        ("tunnel", "random", 45),
        ("dsr", "round-robin", 2),
    ] {
        let service = service(&lab, &[]).slices(slices.clone()).annotated("algorithm", algorithm);
        for probe in clients(&lab, mode, &deploy_in(&lab, mode, service))
            .only(Protocol::Udp)
            .family(Family::V6)
        {
            let from = |port| probe.clone().bound(probe.host.at(Family::V6, port));
            let canary =
                ports.by_ref().take(1000).filter(|port| from(*port).answer().by == "b2").count();
            assert!(
                canary.abs_diff(100) <= slack,
                "{mode}, {algorithm}: {canary} of 1000 for {probe}"
            );
        }
    }
}

#[test]
fn a_hash_of_the_source_follows_the_weights_too() {
    let lab = Lab::builder().start_n1();
    let slices = [Slice::of(&[&lab.a1]).weighing(300), Slice::of(&[&lab.b1])];
    let service =
        lab.deploy(service(&lab, &[]).slices(slices).annotated("algorithm", "source-hash"));
    let sources: Vec<_> =
        (1..=400).map(|number| OTHER_CLIENT.plus(number).ip(Family::V6)).collect();
    let lines: Vec<_> =
        sources.iter().map(|ip| format!("address add {ip}/128 dev eth0 nodad")).collect();
    lab.client.ip(&lines.join("\n"));
    let probe = lab.client.udp(service.vip(Family::V6));
    let light = sources.iter().filter(|ip| probe.clone().source(**ip).answer().by == "b1").count();
    assert!((65..=135).contains(&light), "{light} of 400");
}

#[test]
fn a_group_gets_its_share_however_many_pods_it_has_and_the_commands_show_it() {
    let lab = Lab::builder().api_server().start_n1();
    let service =
        service(&lab, &[&lab.a1, &lab.a2, &lab.b1, &lab.b2]).annotated("algorithm", "round-robin");
    let service = lab.deploy(service.annotated("weights", "a1=10, A*=20"));
    let probe = lab.c1.tcp(service.cluster_ip(Family::V4));
    let found = tally(&probe, 400);
    for (name, expected) in [("a1", 40), ("a2", 80), ("b1", 140), ("b2", 140)] {
        assert!(found[name].abs_diff(expected) <= 3, "{found:?}");
    }
    let text = say(&lab, &["services", &service.name]);
    assert!(text.contains(&format!("{} this 10% ", lab.a1.at(Family::V4, 8080))), "{text}");
    let kubeconfig = format!("--kubeconfig={}", lab.cluster.api().kubeconfig("admin").display());
    let text = say(&lab, &["explain", &service.name, "--hostname-override=n1", &kubeconfig]);
    assert!(text.contains(&format!("10.0% to {}; 20.0% to", lab.a1.addresses.v4)), "{text}");
    assert!(text.contains("No problem found."), "{text}");
}

#[test]
fn weight_zero_drains_a_backend_unless_all_have_it() {
    let lab = Lab::builder().shared();
    for mode in MODES {
        let service = deploy_in(&lab, mode, service(&lab, &[&lab.b1]));
        let probes = clients(&lab, mode, &service);
        let open = probes.hold();
        let slices =
            |weight| [Slice::of(&[&lab.b1]).weighing(0), Slice::of(&[&lab.b2]).weighing(weight)];
        let service = lab.deploy(service.slices(slices(1)));
        probes.reach(&["b2"]);
        open.are_intact();
        lab.deploy(service.slices(slices(0)));
        probes.reach(&["b1", "b2"]);
    }
}
