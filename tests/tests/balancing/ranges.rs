//! `weir/port-ranges`.

use aya::maps::{HashMap, Map, MapData};
use weir_abi::{Frontend, FrontendKey, names};
use weir_tests::addresses::CLIENT;
use weir_tests::matrix::on_each_cni;
use weir_tests::{Family, Protocol, Signal};

use super::*;

const RANGES: &str = "UDP/10000-20000, tcp/10000-20000, TCP/25000";

/// Each server is named for its pod and its port.
fn serve(lab: &Lab, pods: &[&Host], ports: &[u16]) {
    for (pod, port) in pods.iter().flat_map(|pod| ports.iter().map(move |port| (pod, *port))) {
        lab.serve(pod, &format!("{}:{port}", pod.name), pod.addresses, port);
    }
}

fn at_port(probes: &Probes, port: u16) -> Probes {
    probes.clone().map(|mut probe| {
        probe.target.set_port(port);
        probe
    })
}

#[test]
fn a_range_keeps_the_port_for_every_client_and_mode() {
    on_each_cni(|builder| {
        let lab = builder.start();
        serve(&lab, &[&lab.a1, &lab.b1], &[9999, 10_000, 16_384, 20_000, 20_001, 25_000]);
        for mode in MODES {
            let service = service(&lab, &[&lab.b1]).annotated("port-ranges", RANGES);
            let service = deploy_in(&lab, mode, service);
            let probes = clients(&lab, mode, &service);
            probes.are_answered_by("b1");
            for port in [10_000, 16_384, 20_000] {
                at_port(&probes, port).are_answered_by(&format!("b1:{port}"));
            }
            at_port(&probes, 25_000).only(Protocol::Tcp).are_answered_by("b1:25000");
            let beside = [
                at_port(&probes, 9999),
                at_port(&probes, 20_001),
                at_port(&probes, 25_000).only(Protocol::Udp),
            ];
            Probes(beside.into_iter().flatten().collect()).are_unserved();
            if mode != "snat" {
                at_port(&probes, 10_000).are_seen_as(CLIENT);
            }
            let open = at_port(&probes, 20_000).only(Protocol::Udp).hold();
            lab.deploy(service.backends(&[&lab.a1]));
            open.end_up_at("a1:20000");
        }
    });
}

#[test]
fn a_client_with_affinity_has_one_backend_for_all_ranges() {
    let lab = Lab::builder().start_n1();
    serve(&lab, &[&lab.a1, &lab.b1, &lab.b2], &[10_000, 20_000]);
    let service = service(&lab, &[&lab.a1, &lab.b1, &lab.b2])
        .affinity(60)
        .annotated("algorithm", "round-robin");
    let service = lab.deploy(service.annotated("port-ranges", RANGES));
    for (client, family) in
        lab.clients().into_iter().flat_map(|it| Family::ALL.map(|family| (it, family)))
    {
        let probes = lab.probes(&[client], service.external()).family(family);
        let pod = at_port(&probes, 10_000).0[0].answer().by.replace(":10000", "");
        // A closed port of a range is no fault of its backend.
        at_port(&probes, 15_000).fail(weir_tests::Failure::Refused);
        for port in [20_000, 10_000] {
            at_port(&probes, port).are_answered_by(&format!("{pod}:{port}"));
        }
    }
}

#[test]
fn a_listed_port_wins_and_then_the_older_range_and_no_range_takes_the_nodes_ports() {
    let lab = Lab::builder().start_n1();
    serve(&lab, &[&lab.a1, &lab.b1, &lab.n1], &[10_000, 15_000, 20_000]);
    let vip = lab.n1.vip();
    let make = |pod: &Host, port, created: &str| {
        let mut service = lab.service().backends(&[pod]).balancer(vip).on_port(port);
        service.metadata["creationTimestamp"] = format!("{created}-01-01T00:00:00Z").into();
        service
    };
    let older = lab.deploy(
        make(&lab.a1, 81, "2020").annotated("port-ranges", "TCP/14000-16000, UDP/14000-16000"),
    );
    let greedy =
        make(&lab.b1, 82, "2021").with("externalIPs", serde_json::json!(lab.n1.addresses.both()));
    let greedy = lab.deploy(greedy.annotated("port-ranges", "TCP/1-65535, UDP/1-65535"));
    lab.deploy(make(&lab.b2, 20_000, "2022"));
    let probes = lab.probes(&lab.clients(), greedy.external());
    for (port, server) in [(81, "a1"), (10_000, "b1:10000"), (15_000, "a1:15000"), (20_000, "b2")] {
        at_port(&probes, port).are_answered_by(server);
    }
    lab.probes(&[&lab.c1, &lab.n1], lab.n1.addresses.port(10_000)).are_answered_by("n1:10000");
    lab.delete(&older);
    lab.settle();
    at_port(&probes, 15_000).are_answered_by("b1:15000");
}

#[test]
fn a_range_is_one_entry_that_follows_policies_and_outlives_a_restart() {
    type Table = HashMap<MapData, [u8; size_of::<FrontendKey>()], [u8; size_of::<Frontend>()]>;
    let lab = Lab::builder().start_n1();
    serve(&lab, &[&lab.a1, &lab.b1], &[10_000]);
    let table =
        Table::try_from(Map::HashMap(MapData::from_pin(lab.n1.map_pin(names::FRONTENDS)).unwrap()))
            .unwrap();
    let ranges = || {
        table
            .keys()
            .flatten()
            .filter(|key| bytemuck::pod_read_unaligned::<FrontendKey>(key).is_range())
            .count()
    };
    let service = lab.deploy(
        service(&lab, &[&lab.a1, &lab.b1]).local().annotated("port-ranges", "UDP/1000-60000"),
    );
    assert_eq!(ranges(), 4, "one for each address");
    let outside =
        at_port(&lab.probes(&[&lab.client], service.external()), 10_000).only(Protocol::Udp);
    outside.reach(&["a1:10000"]);
    outside.are_seen_as(CLIENT);

    let open = outside.hold();
    lab.n1.restart(Signal::SIGKILL);
    open.are_intact();
    let manifests = format!("--manifests={}", lab.cluster.manifests().display());
    let subject = format!("{}:10000/UDP", service.vip(Family::V4).ip());
    let text = say(&lab, &["explain", &subject, "--hostname-override=n1", &manifests]);
    assert!(text.contains("No problem found.") && text.contains(":1000-60000/UDP"), "{text}");
    assert!(say(&lab, &["services"]).contains(":1000-60000/UDP"));

    let service =
        lab.deploy(service.with(
            "loadBalancerSourceRanges",
            serde_json::json!(["192.0.2.0/30", "2001:db8:f::/64"]),
        ));
    outside.are_unserved();
    lab.deploy(service.annotated("port-ranges", "UDP/9-1"));
    assert_eq!(ranges(), 0);
}

#[test]
fn smoke_a_range_has_weights_an_algorithm_and_failover() {
    let lab = Lab::builder().start_n1();
    serve(&lab, &[&lab.b2], &[10_000]);
    let _dead = Rule::silence(&lab.b1);
    let service = service(&lab, &[&lab.b1, &lab.b2]).annotated("port-ranges", RANGES);
    let service = service.annotated("weights", "b1=90").annotated("algorithm", "least-connections");
    for probe in at_port(&clients(&lab, "snat", &lab.deploy(service)), 10_000).only(Protocol::Tcp) {
        assert_eq!(tally(&probe, 3), counts([("b2:10000", 3)]), "{probe}");
    }
}
