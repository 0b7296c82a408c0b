//! Each test breaks a backend in one way. The commands must name it and the cause, and no other.

use std::io::Write;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use serde_json::Value;
use weir_tests::{Family, Host, Lab, Probe, Protocol, Service, Slice, eventually, tunnel};

use crate::support::{calms_down, complains, complaints, find, run, text};

const FAILURES: &str = "weir_service_backend_failures_total";

fn hasty(probe: Probe) -> impl Fn() {
    let probe = probe.timeout(Duration::from_millis(200));
    move || (0..4).for_each(|_| drop(probe.ask()))
}

fn firewall(host: &Host, hook: &str, rule: &str) {
    host.nft(&format!(
        "table inet test {{ chain test {{ type filter hook {hook} priority 0; {rule}; }}; }}"
    ));
}

/// The line of `weir explain` for this endpoint.
#[track_caller]
fn line(lab: &Lab, service: &Service, endpoint: SocketAddr) -> Value {
    let words = format!("explain {}:{} -o json", service.name, service.ports[0].name);
    find(&run(&lab.n1, &words).json()["endpoints"], "endpoint", &endpoint.to_string()).clone()
}

/// The backends are `broken` and `b2`.
#[track_caller]
fn assert_named(lab: &Lab, service: &Service, broken: SocketAddr, [reason, words]: [&str; 2]) {
    let family = if broken.is_ipv4() { Family::V4 } else { Family::V6 };
    let (sound, name) = (lab.b2.at(family, 8080), format!("default/{}", service.name));
    let ask = hasty(lab.c1.tcp(service.cluster_ip(family)));
    let all = complains(&lab.n1, &[&name, &format!("{broken}/TCP {words}"), "weir explain"], &ask);
    assert!(!all.contains(&format!("{sound}")), "{all}");

    let shown = text(&lab.n1, &format!("explain {name}"));
    let start = format!("{broken}/TCP ");
    assert!(shown.lines().any(|it| it.starts_with(&start) && it.contains(words)), "{shown}");
    assert!(line(lab, service, broken)["failures"].as_u64() > Some(0));
    let sound = eventually(|| {
        ask();
        let sound = line(lab, service, sound);
        ensure!(sound["answerMicros"].as_u64() > Some(0), "{sound}");
        Ok(sound)
    });
    assert!(sound["problem"].is_null() && sound["failures"] == 0, "{sound}");
    let labels = [("service_name", &*service.name), ("reason", reason)];
    assert!(lab.n1.metrics().sum(FAILURES, &labels) > 0.0, "{}", lab.n1.metrics().text);
}

#[test]
fn a_backend_that_listens_on_another_port_refuses_with_failover_or_without() {
    let lab = Lab::builder().start_n1();
    let sound = lab.deploy(lab.service().named("sound").backends(&[&lab.b1, &lab.b2]));
    for (family, failover) in [(Family::V4, "true"), (Family::V6, "false")] {
        lab.c1.tcp(sound.cluster_ip(family)).reaches(&["b1", "b2"]);
        calms_down(&lab.n1, || {});
        let slices = [Slice::of(&[&lab.b1]).on_port(8081), Slice::of(&[&lab.b2])];
        let service = lab.deploy(lab.service().slices(slices).annotated("failover", failover));
        assert_named(&lab, &service, lab.b1.at(family, 8081), ["refuses", "refuses"]);
        let all = complains(&lab.n1, &["targetPort"], || {});
        assert!(!all.contains("default/sound"), "{all}");
        assert!(lab.n1.metrics().sum(FAILURES, &[("service_name", "sound")]) < 1.0);
        lab.delete(&service);
    }
}

#[test]
fn a_backend_behind_a_firewall_that_drops_is_silent_until_that_is_mended() {
    let lab = Lab::builder().start_n1();
    for failover in ["true", "false"] {
        let service = lab.service().backends(&[&lab.b1, &lab.b2]).annotated("failover", failover);
        let service = lab.deploy(service);
        firewall(&lab.b1, "input", "tcp dport 8080 drop");
        assert_named(&lab, &service, lab.b1.at(Family::V4, 8080), ["silent", "is silent"]);
        complains(&lab.n1, &["NetworkPolicy"], || {});
        lab.b1.nft("delete table inet test");
        calms_down(&lab.n1, hasty(lab.c1.tcp(service.cluster_ip(Family::V4))));
    }
}

#[test]
fn one_attempt_on_a_lone_silent_backend_is_enough_from_any_client() {
    let lab = Lab::builder().start_n1();
    firewall(&lab.b1, "input", "tcp dport 8080 drop");
    for client in lab.clients() {
        let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
        let probe = client.tcp(service.vip(Family::V4)).timeout(Duration::from_millis(1500));
        assert!(probe.ask().is_err());
        let silent = format!("{}: {}/TCP is silent", service.name, lab.b1.at(Family::V4, 8080));
        complains(&lab.n1, &[&silent], || {});
        lab.delete(&service);
    }
}

#[test]
fn a_backend_with_no_route_is_named_before_any_client_tries_it() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(lab.service().backends(&[&lab.b1, &lab.b2]));
    let broken = lab.b1.at(Family::V4, 8080);
    for kind in ["blackhole", "prohibit", "unreachable"] {
        lab.n1.ip(&format!("route replace {kind} {}", broken.ip()));
        let all = complains(&lab.n1, &[&service.name, &format!("no route to {broken}")], || {});
        assert!(!all.contains(&lab.b2.at(Family::V4, 8080).to_string()), "{all}");
        assert!(line(&lab, &service, broken)["problem"].as_str().unwrap().contains("no route"));
    }
    let words = "is unreachable, as this node has no route to it";
    assert_named(&lab, &service, broken, ["unreachable", words]);
}

#[test]
fn a_backend_that_a_later_hop_cannot_reach_is_unreachable() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(lab.service().backends(&[&lab.b1, &lab.b2]));
    let broken = lab.b1.at(Family::V4, 8080);
    firewall(
        &lab.n2,
        "forward",
        &format!("ip daddr {} reject with icmp type host-unreachable", broken.ip()),
    );
    assert_named(&lab, &service, broken, ["unreachable", "is unreachable"]);
}

#[test]
fn a_path_that_loses_large_packets_shows_as_connections_that_stall() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(lab.service().backends(&[&lab.b1]));
    let (flow, _) = lab.c1.tcp(service.cluster_ip(Family::V4)).hold();
    firewall(&lab.b1, "input", "meta length > 1000 drop");
    (&flow.socket).write_all(&[b'x'; 1200]).unwrap();
    let stalled = format!("{} has stopped acknowledging 1 open", lab.b1.at(Family::V4, 8080));
    complains(&lab.n1, &[&service.name, &stalled, "MTU"], || {});
    drop(flow);
    lab.b1.nft("delete table inet test");
    calms_down(&lab.n1, || {});
}

#[test]
fn silence_on_udp_is_a_fault_only_in_a_resolver() {
    let lab = Lab::builder().start_n1();
    lab.serve(&lab.b2, "b2", lab.b2.addresses, 53);
    firewall(&lab.b1, "input", "meta l4proto udp drop");
    let on = |port| {
        let slice = Slice::of(&[&lab.b1, &lab.b2]).on_port(port);
        lab.deploy(lab.service().protocols(&[Protocol::Udp]).slices([slice]))
    };
    let (sink, dns) = (on(8080), on(53));
    let asks = [&sink, &dns].map(|it| hasty(lab.c1.udp(it.cluster_ip(Family::V4))));
    let silent = format!("{}/UDP is silent", lab.b1.at(Family::V4, 53));
    let all = complains(&lab.n1, &[&dns.name, &silent], || asks.iter().for_each(|ask| ask()));
    assert_eq!(all.lines().count(), 1, "{all}");
    assert!(!all.contains(&lab.b2.at(Family::V4, 53).to_string()), "{all}");

    lab.deploy(dns.clone().slices([Slice::of(&[&lab.b2]).on_port(53)]));
    assert_eq!(complaints(&lab.n1), [""; 0], "a backend that has left is no fault");

    lab.deploy(dns.clone());
    lab.b1.nft("delete table inet test");
    complains(&lab.n1, &[&format!("{}/UDP refuses", lab.b1.at(Family::V4, 53))], &asks[1]);
}

#[test]
fn in_the_tunnel_the_backends_node_names_it_and_no_node_a_sound_one() {
    let lab = Lab::builder().start();
    let deploy = |mode, failover, port| {
        let service = lab.service().slices([Slice::of(&[&lab.b1]).on_port(port)]);
        let service = service.annotated("external-traffic", mode).annotated("failover", failover);
        lab.deploy(service.with_node_ports())
    };
    let ways = [("tunnel", "true"), ("tunnel", "false"), ("dsr", "true"), ("dsr", "false")];
    let sound = ways.map(|(mode, failover)| deploy(mode, failover, 8080));
    tunnel::wait_for_peer(&lab.n1, true);
    // Long enough apart for a handshake that seemed unanswered to count as silence.
    for _ in 0..3 {
        for service in &sound {
            lab.probes(&[&lab.client], service.on(&lab.n1))
                .family(Family::V4)
                .are_answered_by("b1");
        }
        thread::sleep(Duration::from_secs(1));
    }
    assert_eq!(lab.nodes().map(complaints), [[""; 0]; 2]);

    let broken = deploy("tunnel", "true", 8081);
    let ask = hasty(lab.client.tcp(broken.node_port(&lab.n1, Family::V4)));
    complains(&lab.n2, &[&format!("{}/TCP refuses", lab.b1.at(Family::V4, 8081))], ask);
    assert!(
        complaints(&lab.n1).iter().all(|it| !it.contains("silent")),
        "{:?}",
        complaints(&lab.n1)
    );
}

#[test]
fn each_backend_has_its_open_flows_and_its_time_to_answer() {
    let lab = Lab::builder().start_n1();
    let service = lab.service().backends(&[&lab.a1, &lab.b1]).annotated("algorithm", "round-robin");
    let service = lab.deploy(service);
    let probe = lab.c1.tcp(service.cluster_ip(Family::V4));
    let _held = [(); 6].map(|()| probe.hold());
    for backend in [&lab.a1, &lab.b1] {
        let line = line(&lab, &service, backend.at(Family::V4, 8080));
        assert!(line["flows"] == 3 && line["state"] == "ready", "{line}");
        assert!(line["answerMicros"].as_u64() > Some(0), "{line}");
    }

    // The client sends its SYN again a second later.
    let slow = lab.deploy(lab.service().backends(&[&lab.b2]));
    firewall(&lab.b2, "input", "tcp flags syn numgen inc mod 2 0 drop");
    lab.c1.tcp(slow.cluster_ip(Family::V4)).timeout(Duration::from_secs(20)).answer();
    let line = line(&lab, &slow, lab.b2.at(Family::V4, 8080));
    assert!(line["answerMicros"].as_u64() > Some(900_000) && line["problem"].is_null(), "{line}");
}
