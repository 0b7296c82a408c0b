//! Modes that change, agents that restart, and clusters in which only some nodes take part.

use std::time::Duration;

use weir_abi::Reason;
use weir_tests::addresses::CLIENT;
use weir_tests::matrix::on_each_cni;
use weir_tests::{Endpoint, Family, Protocol, Proxy, Signal, stdout_of, tools};

use super::*;

#[test]
fn no_change_of_mode_or_restart_breaks_a_flow() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let mut service = lab.deploy(service(&lab, "snat", &[&lab.a1, &lab.b1, &lab.b2]));
        let probes = from_outside(&lab, &service);
        let (loads, mut held) = (probes.loads(), hold_many(&probes, 4));
        // Some have had nothing but their handshake.
        let mut silent = Vec::new();
        for mode in ["tunnel", "dsr", "snat", "dsr", "tunnel", "snat", "tunnel"] {
            service = lab.deploy(service.annotated("external-traffic", mode));
            held.are_intact();
            held = held.and(hold_many(&probes, 4));
            silent.extend(
                probes.clone().only(Protocol::Tcp).into_iter().map(|it| it.connect().unwrap()),
            );
            advance(&loads);
        }
        for node in lab.nodes() {
            node.stop(Signal::SIGKILL);
            advance(&loads);
            probes.are_seen_as(CLIENT);
            node.start(&[]);
            held.are_intact();
        }
        finish(loads);
        assert!(silent.iter().all(|flow| flow.ask().is_ok()));
    });
}

#[test]
fn what_the_tunnel_cannot_reach_is_masqueraded_and_counted() {
    on_each_cni(|builder| {
        let lab = builder.api_server().start_n1();
        let nameless = Endpoint { node: None, ..lab.b2.endpoint() };
        let outside = lab.deploy(service(&lab, "dsr", &[]).endpoints([nameless]));
        let service = lab.deploy(service(&lab, "tunnel", &[&lab.b1]));
        // The Service waits for the answer to a first hello.
        tunnel::wait_for_peer(&lab.n1, false);
        lab.settle();
        let (probes, masqueraded) =
            (from_outside(&lab, &service), lab.masquerade_source(&lab.n1, &lab.b1));
        let (loads, mut held) = (probes.loads(), probes.hold());
        probes.are_seen_as(masqueraded);
        assert!(lab.n1.total(Reason::TunnelUnavailable) > 0);
        lab.n1.wait_for_log("does not answer in the tunnel");

        lab.n2.start_release(&tools::installed("weir-released"));
        advance(&loads);
        probes.are_seen_as(masqueraded);
        held = held.and(probes.hold());
        lab.n2.stop(Signal::SIGTERM);
        lab.n2.start(&[]);
        probes.are_seen_as(CLIENT);
        from_outside(&lab, &outside).are_seen_as(masqueraded);
        held.are_intact();
        finish(loads);
    });
}

#[test]
fn a_node_that_lags_behind_has_its_new_backend_passed_over() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let service = deploy(&lab, service(&lab, "tunnel", &[&lab.b1]));
        lab.n2.stop(Signal::SIGKILL);
        let service = lab.deploy(service.backends(&[&lab.b1, &lab.b2]));
        let probes = from_outside(&lab, &service);
        for _ in 0..12 {
            assert_client_is_seen(&probes, "b1");
        }
        lab.deploy(service.backends(&[&lab.b2]));
        probes.are_answered_by("b2");
        probes.are_seen_as(lab.masquerade_source(&lab.n1, &lab.b2));
    });
}

#[test]
fn with_no_key_all_is_masqueraded_and_the_agent_says_so() {
    let lab = Lab::builder().flags(&["--external-traffic=dsr"]).build();
    lab.n1.set_keys(&["too short"]);
    lab.start_proxies();
    let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
    from_outside(&lab, &service).are_seen_as(lab.n1.addresses);
    lab.n1.wait_for_log("get snat, since there is no key");
    assert!(
        lab.n1.log().contains("line 1 has 9 characters") && !lab.n1.log().contains("too short")
    );

    lab.n1.set_keys(&[tunnel::KEY]);
    from_outside(&lab, &service).are_seen_as(CLIENT);
}

#[test]
fn kube_proxys_connections_keep_their_way() {
    let lab = Lab::builder().api_server().build();
    lab.n2.start(&[]);
    lab.n1.launch_command(lab.n1.proxy_command(Proxy::Nftables));
    let [early, late] = ["tunnel", "snat"].map(|mode| lab.deploy(service(&lab, mode, &[&lab.b1])));
    let held = from_outside(&lab, &early).hold().and(from_outside(&lab, &late).hold());
    lab.n1.stop(Signal::SIGTERM);
    lab.n1.start(&[]);
    let late = lab.deploy(late.annotated("external-traffic", "dsr"));
    for service in [early, late] {
        from_outside(&lab, &service).are_seen_as(CLIENT);
    }
    held.are_intact();
}

#[test]
fn flows_leave_a_node_that_no_longer_answers() {
    let lab = Lab::builder().start();
    let service = deploy(&lab, service(&lab, "dsr", &[&lab.b1]));
    let streams = from_outside(&lab, &service).only(Protocol::Udp).hold();
    let reused = from_outside(&lab, &service).only(Protocol::Tcp).source_port(5000);
    let connections: Vec<_> = reused.0.iter().map(|probe| probe.hold().0).collect();
    // They end, and the entry node hears nothing of it.
    lab.router.ip(&format!(
        "route add blackhole {}\nroute add blackhole {}",
        service.vip(Family::V4).ip(),
        service.vip(Family::V6).ip()
    ));
    for flow in connections {
        flow.socket.set_linger(Some(Duration::ZERO)).unwrap();
    }
    lab.route(service.external().addresses, &lab.n1);
    lab.n2.stop(Signal::SIGTERM);
    stdout_of(&mut lab.n2.weir(&["cleanup"]));
    tunnel::wait_for_peer(&lab.n1, false);
    streams.end_up_at("b1");
    reused.are_answered_by("b1");
}

#[test]
fn a_stream_of_fragments_keeps_its_backend_when_the_mode_and_the_set_change() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let service = deploy(&lab, service(&lab, "tunnel", &[&lab.b1]));
        let held = hold_many(&from_outside(&lab, &service).only(Protocol::Udp).sizes(4000, 0), 4);
        assert_eq!(lab.n1.total(Reason::FlowClaimed), 8);
        lab.deploy(
            service.backends(&[&lab.a1, &lab.b1, &lab.b2]).annotated("external-traffic", "snat"),
        );
        held.are_intact();
    });
}

#[test]
fn the_nodes_own_connections_keep_precedence_over_a_new_frontend() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let service = service(&lab, "tunnel", &[&lab.b1]);
        lab.serve(&lab.n1, "n1", lab.n1.addresses, service.ports[0].node_port);
        let probes = lab.probes(&[&lab.client], service.on(&lab.n1)).only(Protocol::Tcp);
        let held = probes.hold();
        deploy(&lab, service);
        assert_client_is_seen(&probes, "b1");
        held.are_intact();
    });
}
