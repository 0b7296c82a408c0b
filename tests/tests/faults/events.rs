//! Lasting problems are counted, told as Events, and mend once their cause is gone.

use std::net::TcpListener;

use anyhow::Context;
use weir_abi::names;
use weir_tests::{Family, Lab, Port, Protocol, Service, Signal, eventually, stdout_of};

use crate::support::{Traffic, ballast, wait_for_metric, wait_for_status};

/// Returns the Event's message.
#[track_caller]
fn wait_for_event(lab: &Lab, about: &str, reason: &str) -> String {
    eventually(|| {
        let path =
            format!("/api/v1/events?fieldSelector=involvedObject.name={about},reason={reason}");
        let events = lab.cluster.api().get(&path)?;
        let message = events["items"][0]["message"].as_str();
        message.map(str::to_owned).with_context(|| format!("{about} has no Event {reason}"))
    })
}

/// `hog` fits in the map, and so does `late`, but not both.
fn fill(lab: &Lab, map: &str, flag: &str, hog: &Service, late: &Service) {
    let unprogrammed = "weir_unprogrammed_services";
    lab.deploy(hog.clone());
    // Its slices come first, so the Service is not written in parts.
    lab.apply(late);
    assert!(wait_for_event(lab, &late.name, "MapFull").contains(flag));
    wait_for_metric(&lab.n1, unprogrammed, &[], |count| count > 0.0);
    wait_for_metric(&lab.n1, "weir_map_write_failures_total", &[("map", map)], |count| count > 0.0);
    lab.c1.tcp(late.cluster_ip(Family::V4)).is_unserved();
    lab.settle();
    wait_for_status(&lab.n1, 10256, "/healthz", 200);

    lab.delete(hog);
    wait_for_metric(&lab.n1, unprogrammed, &[], |count| count == 0.0);
    lab.c1.tcp(late.cluster_ip(Family::V4)).reaches(&["a2"]);
    lab.delete(late);
}

fn full_maps(lab: &Lab) {
    let with_ports = |mut service: Service| {
        let port =
            |port| Port { name: format!("p{port}"), protocol: Protocol::Tcp, port, node_port: 0 };
        service.ports = (80..110).map(port).collect();
        service.backends(&[&lab.a2])
    };
    let (hog, late) = (with_ports(lab.service()), with_ports(lab.service()));
    fill(lab, names::FRONTENDS, "--max-frontends", &hog, &late);

    // Only the local set takes traffic.
    let with_endpoints = |service: Service, group| {
        let endpoints = ballast(lab, group, 100).chain([lab.a2.endpoint()]);
        service.endpoints(endpoints).with("internalTrafficPolicy", "Local")
    };
    let (hog, late) = (with_endpoints(lab.service(), 1), with_endpoints(lab.service(), 2));
    fill(lab, names::BACKENDS, "--max-backends", &hog, &late);
    wait_for_event(lab, "n1", "MapFull");
}

fn a_lost_claim(lab: &Lab) {
    let address = lab.n1.vip();
    let first = lab.deploy(lab.service().backends(&[&lab.a1]).balancer(address));
    let second = lab.deploy(lab.service().backends(&[&lab.a2]).balancer(address));
    // Two Services made in one second are told apart by their UIDs.
    let first_won = lab.client.tcp(first.vip(Family::V4)).answer().by == "a1";
    let (winner, loser, heir) =
        if first_won { (first, second, "a2") } else { (second, first, "a1") };
    assert!(wait_for_event(lab, &loser.name, "AddressConflict").contains(&winner.name));
    wait_for_metric(&lab.n1, "weir_lost_claims", &[], |count| count > 0.0);

    lab.delete(&winner);
    lab.client.tcp(loser.vip(Family::V4)).reaches(&[heir]);
    wait_for_metric(&lab.n1, "weir_lost_claims", &[], |count| count == 0.0);
    lab.delete(&loser);
}

fn a_taken_health_port(lab: &Lab) {
    let service = lab.service().backends(&[&lab.a1]).balancer(lab.n1.vip()).local();
    let squatter = lab.n1.enter(|| TcpListener::bind(("0.0.0.0", service.health_port))).unwrap();
    lab.apply(&service);
    let message = wait_for_event(lab, &service.name, "FailedToStartServiceHealthcheck");
    assert!(message.contains(&service.health_port.to_string()), "{message}");
    drop(squatter);
    wait_for_status(&lab.n1, service.health_port, "/", 200);
}

fn shortages_in_the_programs(lab: &Lab) {
    let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
    lab.n1.stop(Signal::SIGTERM);
    // The table would not shrink below the flows that earlier traffic has left in it.
    stdout_of(&mut lab.n1.weir(&["cleanup"]));
    lab.n1.start(&["--snat-ports=61000-61000", "--max-flows=16", "--max-pending-flows=16"]);
    lab.settle();
    let inside = lab.c1.tcp(service.cluster_ip(Family::V4));
    // Closed flows stay in the table until a new one needs their room.
    for _ in 0..40 {
        inside.answer();
    }
    assert!(wait_for_event(lab, "n1", "FlowTableFull").contains("--max-flows"));

    let outside = lab.client.tcp(service.vip(Family::V4));
    let _only_port = outside.hold();
    outside.is_unserved();
    assert!(wait_for_event(lab, "n1", "SourcePortsExhausted").contains("--snat-ports"));
}

/// One test, since an API server is slow to start.
#[test]
fn problems_are_told_and_stop_no_other_service() {
    let flags = ["--max-frontends=128", "--max-backends=256"];
    let lab = Lab::builder().api_server().flags(&flags).start_n1();
    wait_for_event(&lab, "n1", "Starting");
    let bystander = lab.deploy(lab.service().backends(&[&lab.a1]).balancer(lab.n1.vip()));
    let traffic = Traffic::start(&lab, &bystander);
    full_maps(&lab);
    a_lost_claim(&lab);
    a_taken_health_port(&lab);
    traffic.finish();
    shortages_in_the_programs(&lab);
}
