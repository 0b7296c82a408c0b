//! Whom the backend sees, and by which node its replies leave.

use std::time::Duration;

use weir_abi::Reason;
use weir_tests::addresses::{CLIENT, OTHER_CLIENT, unique_port};
use weir_tests::matrix::{everywhere, on_each_cni};
use weir_tests::{Failure, Lab, Protocol};

use super::*;

fn assert_each_frontend_shows_the_client(lab: &Lab) {
    for mode in MODES {
        for backend in [&lab.b1, &lab.n2, &lab.a1, &lab.n1] {
            let external = lab.n1.vip();
            let service = service(lab, mode, &[backend])
                .with("externalIPs", external.both().map(|it| it.to_string()).to_vec());
            let service = deploy(lab, service);
            for target in [service.external(), external.port(80), service.on(&lab.n1)] {
                assert_client_is_seen(&lab.probes(&[&lab.client], target), &backend.name);
            }
        }
    }
}

#[test]
fn the_backend_sees_the_client_at_each_kind_of_frontend() {
    everywhere(assert_each_frontend_shows_the_client);
}

#[test]
#[ignore = "needs SCTP: cargo xtask test --vm 6.1"]
fn sctp_crosses_the_tunnel_and_outlives_a_move() {
    let lab = Lab::builder().sctp().start();
    for mode in MODES {
        let service = deploy(&lab, service(&lab, mode, &[&lab.b1]));
        let probes = from_outside(&lab, &service).only(Protocol::Sctp);
        assert_client_is_seen(&probes, "b1");
        assert_client_is_seen(&probes.clone().sizes(20_000, 20_000), "b1");
        let held = probes.hold();
        lab.route(service.external().addresses, &lab.n2);
        held.are_intact();
    }
}

#[test]
fn the_first_flow_of_the_first_service_keeps_its_address() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let service = service(&lab, "tunnel", &[&lab.b1]);
        let probe = from_outside(&lab, &service).only(Protocol::Udp).0.remove(0);
        let load = weir_tests::Load::start(move || {
            let answer = probe.clone().timeout(Duration::from_millis(5)).ask()?;
            Ok(weir_tests::Answer { by: answer.peer.ip().to_string(), ..answer })
        });
        lab.deploy(service);
        let tally = weir_tests::eventually(|| {
            anyhow::ensure!(!load.tally().answers.is_empty(), "no answer yet");
            Ok(load.tally())
        });
        assert_eq!(tally.servers(), [CLIENT.v4.to_string()]);
        assert_eq!(lab.n1.total(Reason::TunnelUnavailable), 0);
    });
}

#[test]
fn pods_nodes_and_the_policy_local_are_served_as_ever() {
    everywhere(|lab| {
        let spread = deploy(lab, service(lab, "dsr", &[&lab.b1]));
        let masqueraded = lab.masquerade_source(&lab.n1, &lab.b1);
        lab.probes(&[&lab.c1, &lab.n1], spread.external()).are_seen_as(masqueraded);
        lab.probes(&[&lab.c1], spread.internal()).are_seen_as(lab.c1.addresses);
        // The backend's node cannot be shown its own address.
        lab.probes(&[&lab.n2], spread.on(&lab.n1)).are_answered_by("b1");
        let local = lab.deploy(service(lab, "dsr", &[&lab.a1, &lab.b1]).local());
        from_outside(lab, &local).reach(&["a1"]);
    });
}

#[test]
fn only_direct_return_leaves_by_the_backends_node() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let services = MODES.map(|mode| deploy(&lab, service(&lab, mode, &[&lab.b1])));
        for (service, barred) in services.iter().zip([&lab.n2, &lab.n1]) {
            let (link, vip) = (barred.sh("ip -br link show eth0"), service.external().addresses);
            let from = format!("ether saddr {}", link.split_whitespace().nth(2).unwrap());
            lab.router.nft(&format!(
                "table inet cloud {{
                    chain arriving {{
                        type filter hook prerouting priority filter
                        {from} ip saddr {} drop
                        {from} ip6 saddr {} drop
                    }}
                }}",
                vip.v4, vip.v6
            ));
            assert_client_is_seen(&from_outside(&lab, service), "b1");
        }
    });
}

#[test]
fn a_network_policy_on_the_backends_node_judges_the_client() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let services = MODES.map(|mode| deploy(&lab, service(&lab, mode, &[&lab.b1])));
        let pod = lab.b1.addresses;
        lab.n2.nft(&format!(
            "table inet netpol {{
                chain forward {{
                    type filter hook forward priority filter
                    ct state established,related accept
                    ip daddr {} ip saddr != {} drop
                    ip6 daddr {} ip6 saddr != {} drop
                }}
            }}",
            pod.v4, CLIENT.v4, pod.v6, CLIENT.v6
        ));
        for service in &services {
            assert_client_is_seen(&from_outside(&lab, service), "b1");
            from_outside(&lab, service).source(OTHER_CLIENT).fail(Failure::Dropped);
        }
    });
}

#[test]
fn a_closed_port_is_reported_and_so_is_a_service_with_no_endpoint() {
    everywhere(|lab| {
        for mode in MODES {
            let mut closed = service(lab, mode, &[&lab.b1]);
            closed.slices[0].port = unique_port();
            from_outside(lab, &deploy(lab, closed)).fail(Failure::Refused);
            let unready = service(lab, mode, &[]).endpoints([lab.b1.endpoint().unready()]);
            from_outside(lab, &lab.deploy(unready)).fail(Failure::Refused);
        }
    });
}

#[test]
fn affinity_holds_when_the_tunnel_is_turned_on_and_when_the_set_grows() {
    everywhere(|lab| {
        let grown = [&lab.b1, &lab.b2, &lab.a1, &lab.a2, &lab.c1, &lab.c2];
        for (first, count) in [("snat", 2), ("tunnel", 1)] {
            // With this one, `n2` is known to answer from the start.
            deploy(lab, service(lab, "dsr", &[&lab.b1]));
            let service = lab.deploy(service(lab, first, &grown[..count]).affinity(60));
            let probes = from_outside(lab, &service);
            let chosen: Vec<_> = probes.0.iter().map(|probe| probe.answer().by).collect();
            lab.deploy(service.backends(&grown).annotated("external-traffic", "tunnel"));
            for (probe, backend) in probes.into_iter().zip(chosen) {
                assert_client_is_seen(&Probes(vec![probe; 4]), &backend);
            }
        }
    });
}
