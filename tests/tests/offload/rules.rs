//! Firewalls and other owners' work.

use std::time::Duration;

use weir_tests::{Cni, Failure, Family, Protocol, Signal};

use super::*;

fn forward(lab: &Lab, rule: &str) {
    lab.n1.nft(&format!(
        "table inet test {{ chain forward {{ type filter hook forward priority -5; {rule}; }}; }}"
    ));
}

#[test]
fn a_new_rule_stops_an_open_flow_within_a_second_even_with_the_agent_down() {
    let lab = Lab::builder().start_n1();
    let probes = to_local_pod(&lab).map(|probe| probe.timeout(Duration::from_millis(200)));
    // All open now: until the agent is back, a pod that is new to it is served in its sockets.
    let held = [Family::V4, Family::V6].map(|family| {
        probes.clone().family(family).into_iter().map(|probe| probe.hold().0).collect::<Vec<_>>()
    });
    for (flows, direction) in held.into_iter().zip(["dport", "sport"]) {
        for flow in &flows {
            becomes_offloaded(&lab, flow);
        }
        lab.n1.signal(Signal::SIGSTOP);
        forward(&lab, &format!("meta l4proto {{ tcp, udp }} th {direction} 8080 drop"));
        // The promise itself. The flows stay busy meanwhile, as far as they get.
        let second = std::time::Instant::now() + Duration::from_secs(1);
        while std::time::Instant::now() < second && flows.iter().all(|flow| flow.ask().is_ok()) {}
        std::thread::sleep(second.saturating_duration_since(std::time::Instant::now()));
        for flow in &flows {
            assert_eq!(flow.ask(), Err(Failure::Dropped), "to {}", flow.peer());
        }
        lab.n1.nft("delete table inet test");
        lab.n1.signal(Signal::SIGCONT);
    }
}

#[test]
fn a_rule_that_judges_each_packet_holds_the_offload_back_and_is_named() {
    let lab = Lab::builder().start_n1();
    let flow = hold_offloaded(&lab, &to_local_pod(&lab).0[0]);
    let is_named = |words: &str| {
        takes_the_stack(&lab, &flow);
        let status = status(&lab);
        assert!(status["heldBackBy"].to_string().contains(words), "{words}: {status}");
    };
    for (rule, words) in [
        ("limit rate over 1000000/second drop", "`limit`"),
        ("quota over 100000 mbytes drop", "`quota`"),
        ("meta length 9999 drop", "`meta`"),
        ("@th,160,32 0xdeadbeef drop", "its contents"),
        ("ip dscp 63 reject", "its contents"),
        ("udp dport 9 ip dscp set 1", "rewrites the packet"),
    ] {
        forward(&lab, rule);
        is_named(words);
        assert!(status(&lab)["heldBackBy"].to_string().contains("inet test forward (handle"));
        lab.n1.nft("delete table inet test");
        becomes_offloaded(&lab, &flow);
    }
    for iptables in ["iptables-nft", "iptables-legacy"] {
        let rule =
            "FORWARD -p udp -m statistic --mode nth --every 9999999 --packet 9999998 -j DROP";
        lab.n1.sh(&format!("{iptables} -A {rule}"));
        is_named("`-m statistic`");
        lab.n1.sh(&format!("{iptables} -D {rule}"));
        becomes_offloaded(&lab, &flow);
    }
}

#[test]
fn rules_that_go_by_the_flow_or_only_count_hold_nothing_back() {
    let lab = Lab::builder().build();
    forward(
        &lab,
        "limit rate 1/second counter; tcp flags syn,fin / syn,fin drop; ip saddr 10.9.0.0/16 drop",
    );
    lab.n1.sh("iptables-nft -A FORWARD -m conntrack --ctstate INVALID -m comment --comment x -j DROP
               iptables-nft -t nat -A PREROUTING -m statistic --mode random --probability 0.5 -j RETURN");
    lab.n1.start(&[]);
    hold_offloaded(&lab, &to_local_pod(&lab).0[0]);
    assert_eq!(status(&lab)["active"], true);
}

#[test]
fn the_flag_overrules_the_rules_either_way() {
    let lab = Lab::builder().build();
    forward(&lab, "limit rate over 1000000/second drop");
    lab.n1.start(&["--offload=on"]);
    let flow = hold_offloaded(&lab, &to_local_pod(&lab).0[0]);
    lab.n1.nft("delete table inet test");
    for flag in ["--offload=off", "--forward=stack"] {
        lab.n1.stop(Signal::SIGTERM);
        lab.n1.start(&[flag]);
        eventually(|| {
            let status = status(&lab);
            ensure!(status["heldBackBy"][0] == format!("{flag} is set"), "{status}");
            Ok(())
        });
        takes_the_stack(&lab, &flow);
    }
}

#[test]
fn a_flow_that_the_stack_marks_is_not_learned() {
    let lab = Lab::builder().start_n1();
    let flow = hold_offloaded(&lab, &to_local_pod(&lab).0[0]);
    forward(&lab, "meta mark set 7");
    takes_the_stack(&lab, &flow);
}

#[test]
fn another_owners_filters_and_queues_are_not_skipped() {
    let lab = Lab::builder().cni(Cni::Overlay).start_n1();
    let service = lab.deploy(lab.service().backends(&[&lab.a1]));
    let probe = lab.c1.probe(Protocol::Udp, service.cluster_ip(Family::V4));
    let flow = hold_offloaded(&lab, &probe);

    // A queue on the way out is passed as ever.
    lab.n1.sh("tc qdisc add dev veth-a1 root tbf rate 1gbit burst 1mb latency 50ms");
    becomes_offloaded(&lab, &flow);
    let queue: Value =
        serde_json::from_str(&lab.n1.sh("tc -s -j qdisc show dev veth-a1 root")).unwrap();
    assert!(queue[0]["packets"].as_u64() >= Some(BURST), "{queue}");

    lab.n1.sh("tc qdisc add dev cni0 root tbf rate 1gbit burst 1mb latency 50ms");
    takes_the_stack(&lab, &flow);
    lab.n1.sh("tc qdisc del dev cni0 root");
    becomes_offloaded(&lab, &flow);

    for device in ["veth-a1", "veth-c1"] {
        lab.n1.sh(&format!(
            "tc qdisc replace dev {device} clsact
             tc filter add dev {device} ingress protocol ip u32 match ip dport 9 0xffff"
        ));
    }
    takes_the_stack(&lab, &flow);
    let shared = status(&lab)["sharedDevices"].to_string();
    assert!(shared.contains("veth-a1") && shared.contains("veth-c1") && !shared.contains("a2"));
}
