//! Each test has weir drop a Service's packets. The commands and the metrics must say whose, and why.

use std::time::Duration;

use anyhow::ensure;
use serde_json::json;
use weir_tests::{Family, Lab, Probe, Service, eventually};

use crate::support::{calms_down, complains, find, run};

const DROPS: &str = "weir_service_dropped_packets_total";

/// Asks once, as a person would before they turn to `weir status`.
#[track_caller]
fn assert_named(lab: &Lab, service: &Service, probe: Probe, reason: &str) {
    let target = probe.target.to_string();
    assert!(probe.timeout(Duration::from_millis(200)).ask().is_err());
    let name = format!("default/{}:", service.name);
    let all = complains(&lab.n1, &[&name, reason, &target, "weir explain"], || {});
    assert!(!all.contains("default/sound"), "{all}");
    let labels =
        [("service_namespace", "default"), ("service_name", &service.name), ("reason", reason)];
    assert!(lab.n1.metrics().sum(DROPS, &labels) > 0.0, "{}", lab.n1.metrics().text);
}

#[test]
fn each_cause_is_named_with_its_service_until_it_is_mended() {
    let lab = Lab::builder().flags(&["--proxy-mode=nftables"]).start_n1();
    let sound = lab.deploy(lab.service().named("sound").backends(&[&lab.b1]));
    lab.c1.tcp(sound.cluster_ip(Family::V4)).answer();

    for client in [&lab.c1, &lab.n1] {
        let unready = lab.deploy(lab.service().endpoints([lab.b1.endpoint().unready()]));
        assert_named(&lab, &unready, client.tcp(unready.cluster_ip(Family::V6)), "no_endpoints");
        lab.deploy(unready.backends(&[&lab.b1]));
        calms_down(&lab.n1, || {});
    }

    let local = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()).local());
    let node_port = lab.client.tcp(local.node_port(&lab.n1, Family::V4));
    assert_named(&lab, &local, node_port, "no_local_endpoints");
    lab.deploy(local.backends(&[&lab.a1]));
    calms_down(&lab.n1, || {});

    let guarded = lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()).on_port(81);
    let guarded = lab.deploy(guarded.with("loadBalancerSourceRanges", json!(["10.99.0.0/16"])));
    assert_named(&lab, &guarded, lab.client.tcp(guarded.vip(Family::V4)), "source_range");
    complains(&lab.n1, &[&format!("from {}", lab.client.address(Family::V4))], || {});

    let wrong_port = (guarded.cluster_ip(Family::V4).ip(), 82).into();
    assert_named(&lab, &guarded, lab.c1.tcp(wrong_port), "unknown_port");
    let status = run(&lab.n1, "status -o json --sample 0").json();
    assert_eq!(find(&status["droppedByService"], "name", "unknown_port")["total"], 1);
}

#[test]
fn the_series_are_bounded_lose_no_drop_and_go_with_their_service() {
    let lab = Lab::builder().flags(&["--service-metrics=2"]).start_n1();
    let services = [(); 5].map(|()| lab.deploy(lab.service()));
    let refuse = |service: &Service| {
        assert!(lab.n1.tcp(service.cluster_ip(Family::V4)).ask().is_err());
        let metrics = lab.n1.metrics();
        let series = metrics.text.lines().filter(|line| line.starts_with(DROPS)).count();
        (series, metrics.sum(DROPS, &[]), metrics.sum(DROPS, &[("service_name", "")]))
    };
    let seen = services.each_ref().map(refuse);
    assert_eq!(seen, [(1, 1.0, 0.0), (2, 2.0, 0.0), (3, 3.0, 1.0), (3, 4.0, 2.0), (3, 5.0, 3.0)]);

    for service in [&services[0], &services[4]] {
        lab.delete(service);
    }
    eventually(|| {
        lab.n1.metrics();
        let pin = lab.n1.map_pin("weir_faults");
        let left = lab.n1.sh(&format!("bpftool -j map dump pinned {}", pin.display()));
        ensure!(serde_json::from_str::<Vec<serde_json::Value>>(&left)?.len() == 3, "{left}");
        Ok(())
    });
    assert_eq!(refuse(&lab.deploy(lab.service())), (3, 5.0, 3.0));
}
