//! Only nodes may use the tunnel.

use std::fs;
use std::time::Duration;

use anyhow::ensure;
use weir_abi::Reason;
use weir_abi::tunnel::{Header, flag, kind};
use weir_tests::addresses::{CLIENT, OTHER_CLIENT};
use weir_tests::matrix::on_each_cni;
use weir_tests::raw::Sender;
use weir_tests::{Failure, Protocol, craft, eventually, request, stdout_of};

use super::*;

#[track_caller]
fn assert_counted(lab: &Lab, reason: Reason, send: impl FnOnce()) {
    let total = || lab.nodes().map(|node| node.total(reason)).into_iter().sum::<u64>();
    let before = total();
    send();
    eventually(|| {
        ensure!(total() > before, "nothing was counted as {reason:?}");
        Ok(())
    });
}

#[test]
fn a_packet_needs_the_right_tag_a_nodes_link_and_a_client_that_is_admitted() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let ranges = [format!("{}/32", CLIENT.v4), format!("{}/128", CLIENT.v6)].to_vec();
        let service =
            deploy(&lab, service(&lab, "dsr", &[&lab.n2]).with("loadBalancerSourceRanges", ranges));
        let settings = tunnel::settings(&lab.n2);
        let (node, key) = (settings.node.to_be(), *settings.sending_key());
        let header = Header {
            kind: kind::REQUEST,
            flags: flag::OPENS,
            port: 8080_u16.to_be(),
            node,
            ..Header::default()
        };
        for probe in from_outside(&lab, &service).only(Protocol::Udp) {
            let (family, probe) = (probe.family(), probe.timeout(Duration::from_millis(300)));
            let [flow, stranger] = [CLIENT, OTHER_CLIENT]
                .map(|it| probe.clone().source(it.ip(family)).connect().unwrap());
            let backend = lab.n2.address(family);
            let forge = |host: &Host, key, header, flow: &weir_tests::Flow| {
                let inner = craft::udp(flow.local(), probe.target, &request(0, 0));
                tunnel::wrap(&key, [host.address(family), backend], header, &inner)
            };
            let send = |host: &Host, packet: &[u8]| Sender::new(host, backend).send(packet);
            let true_packet = forge(&lab.router, key, header, &flow);

            let wrong_key = forge(&lab.router, [key[0], !key[1]], header, &flow);
            assert_counted(&lab, Reason::TunnelRejected, || send(&lab.router, &wrong_key));
            let outer = family.pick(20, 40);
            // Its flags, the backend's port, the tag, the client's address, and the client's port.
            for at in [
                outer + 12,
                outer + 21,
                outer + 39,
                outer + 40 + family.pick(15, 23),
                2 * outer + 41,
            ] {
                let mut changed = true_packet.clone();
                changed[at] ^= 1;
                assert_counted(&lab, Reason::TunnelRejected, || send(&lab.router, &changed));
            }
            for pod in [&lab.c1, &lab.c2] {
                assert_counted(&lab, Reason::TunnelRejected, || {
                    send(pod, &forge(pod, key, header, &flow));
                });
            }
            assert_counted(&lab, Reason::SourceRange, || {
                send(&lab.router, &forge(&lab.router, key, header, &stranger));
            });
            let other_port = Header { port: 8081_u16.to_be(), ..header };
            let opened = lab.n2.total(Reason::FlowOpened);
            send(&lab.router, &forge(&lab.router, key, other_port, &flow));
            assert_eq!(
                [flow.receive(), stranger.receive()],
                [Err(Failure::Dropped), Err(Failure::Dropped)]
            );
            assert_eq!(lab.n2.total(Reason::FlowOpened), opened);

            send(&lab.router, &true_packet);
            assert_eq!(eventually(|| Ok(flow.receive()?)).peer, flow.local());
        }
    });
}

#[test]
fn other_datagrams_may_use_the_tunnels_port() {
    let lab = Lab::builder().shared();
    lab.serve(&lab.b2, "squatter", lab.b2.addresses, weir_abi::tunnel::PORT);
    lab.probes(&[&lab.c1], lab.b2.addresses.port(weir_abi::tunnel::PORT))
        .sizes(100, 100)
        .are_answered_by("squatter");
}

#[test]
fn keys_are_rotated_with_no_loss_and_show_nowhere() {
    let (old, new) = (tunnel::KEY, "another-key-of-thirty-two-characters");
    let lab = Lab::builder().xdp().start();
    let probes = from_outside(&lab, &deploy(&lab, service(&lab, "tunnel", &[&lab.b1])));
    let (loads, held) = (probes.loads(), probes.hold());
    let first = *tunnel::settings(&lab.n1).sending_key();
    for keys in [&[old, new][..], &[new, old], &[new]] {
        for node in lab.nodes() {
            let before = tunnel::settings(node);
            node.set_keys(keys);
            eventually(|| {
                ensure!(tunnel::settings(node) != before, "{} keeps its keys", node.name);
                Ok(())
            });
            advance(&loads);
            held.are_intact();
        }
    }
    finish(loads);
    assert!(lab.nodes().iter().all(|node| !tunnel::settings(node).keys.contains(&first)));
    assert_eq!(lab.nodes().map(|node| node.total(Reason::TunnelRejected)), [0, 0]);
    assert_eq!(lab.n1.total(Reason::TunnelUnavailable), 0);

    let archive = lab.folder().join("report.tar.gz");
    let manifests = format!("--manifests={}", lab.cluster.manifests().display());
    stdout_of(
        lab.n1.weir(&["report", &manifests, "--hostname-override=n1"]).arg("--file").arg(&archive),
    );
    assert!(fs::metadata(&archive).unwrap().len() > 1000);
    let shown = lab.n1.sh(&format!("tar -xzOf {}", archive.display()))
        + &lab.n1.log()
        + &lab.n1.metrics().text;
    let derived = tunnel::settings(&lab.n1).sending_key()[0];
    for secret in [old, new, &derived.to_string(), &format!("{derived:x}")] {
        assert!(!shown.contains(secret));
    }
}
