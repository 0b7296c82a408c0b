//! The resets and ICMP errors with which weir rejects a packet.

use weir_tests::rig::packet::RST;

use super::*;

/// Checks an ICMP error about `cause`, and returns the four bytes after its checksum.
#[track_caller]
fn error_about(outcome: &Outcome, cause: &Packet, ipv4: [u8; 2], ipv6: [u8; 2]) -> u32 {
    assert_eq!(outcome.action, Action::Redirect, "{outcome:?}");
    let error = Dissected::new(&outcome.bytes).unwrap();
    assert_eq!((error.source, error.destination), (cause.ip.destination, cause.ip.source));
    assert_eq!(error.checksum_errors(), (0, 0));
    assert_eq!(error.header.len() + error.payload.len(), outcome.bytes.len());
    assert_eq!(error.payload[..2], if error.source.is_ipv4() { ipv4 } else { ipv6 });
    let quote = Dissected::new(&error.payload[8..]).unwrap();
    assert!(cause.bytes().starts_with(quote.header));
    assert_eq!(quote.ends(), Some((cause.source(), cause.destination())));
    if cause.protocol != SCTP {
        // A NIC completes a `CHECKSUM_PARTIAL` quote, and must write what is there already.
        let field = if cause.protocol == TCP { 16 } else { 6 };
        let full = weir_tests::rig::packet::checksum(quote.payload);
        assert_eq!(full.to_be_bytes(), quote.payload[field..field + 2]);
    }
    u32::from_be_bytes(error.payload[4..8].try_into().unwrap())
}

#[test]
fn a_service_with_no_endpoints_rejects() {
    each(ALL, |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[], |_| {});
        for options in [false, true] {
            let mut sent = Packet::first(protocol, sites.client, sites.frontend).sized(7);
            sent.ip.options = options;
            let outcome = arrives(rig, &sent);
            assert_eq!(outcome.counted, [Reason::NoEndpoints]);
            assert_eq!(outcome.link_addresses[..6], Link::NEIGHBOUR);
            if protocol == TCP && !options {
                let (flags, acknowledgement) = (RST | ACK, sent.sequence + 8);
                let reset = Packet { flags, sequence: 0, acknowledgement, ..sent.answer() };
                outcome.is(Action::Redirect, &reset.bytes());
            } else {
                error_about(&outcome, &sent, [3, 3], [1, 4]);
            }
        }
        assert_eq!(rig.flows(), []);
    });
}

#[test]
fn rejects_are_rate_limited() {
    each(ALL, |rig, sites, protocol| {
        rig.configure(|config| config.answers_per_tick = 0);
        rig.serve(protocol, sites.frontend, &[], |_| {});
        let outcome = arrives(rig, &Packet::first(protocol, sites.client, sites.frontend));
        assert_eq!(outcome.counted, [Reason::AnswerSuppressed, Reason::NoEndpoints]);
        assert_eq!(outcome.action, Action::Drop);
    });
}

#[test]
fn local_policy_without_a_local_backend_drops_only_outsiders() {
    each(ALL, |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |frontend| {
            (frontend.local_policy, frontend.local_count) = (1, 0);
        });
        let from = |source| Packet::first(protocol, source, sites.frontend);
        arrives(rig, &from(sites.client)).is_dropped(Reason::NoLocalEndpoints);
        let from_pod = rig.run(Hook::Ingress, Link::Pod, &from(sites.client_pod).bytes());
        from_pod.is(Action::Pass, &from(sites.client_pod).to(sites.remote_pod).bytes());
        assert_eq!(leaves(rig, &from(sites.node)).destination(), sites.remote_pod);
    });
}

#[test]
fn a_stray_segment_passes_in_and_is_reset_on_its_way_out() {
    each(&[TCP], |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
        let first = Packet::first(protocol, sites.client, sites.frontend);
        let stray = first.then(ACK);
        arrives(rig, &stray).is(Action::Pass, &stray.bytes());
        let sequence = stray.acknowledgement;
        let reset = Packet { flags: RST, sequence, acknowledgement: 0, ..first.answer() };
        leaves(rig, &stray).is(Action::Redirect, &reset.bytes());
        leaves(rig, &first.then(RST)).is_dropped(Reason::UnknownFlow);
    });
}

#[test]
fn a_connection_that_predates_its_frontend_is_not_reset() {
    each(&[TCP], |rig, sites, protocol| {
        let first = Packet::first(protocol, sites.node, sites.frontend);
        leaves(rig, &first).is(Action::Pass, &first.bytes());
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
        leaves(rig, &first.then(ACK)).is(Action::Pass, &first.then(ACK).bytes());
    });
}

#[test]
fn a_segment_of_no_flow_is_reset_only_where_it_has_nowhere_to_go() {
    each(&[TCP], |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
        // No packet of it has been seen, as when the notes of foreign flows were overwritten.
        let mut segment = Packet::first(protocol, sites.client_pod, sites.frontend).then(ACK);
        leaves(rig, &segment).is(Action::Pass, &segment.bytes());
        segment.ip.hop_limit = 2;
        assert_eq!(leaves(rig, &segment).counted, [Reason::UnknownFlow], "it is in a loop");
        segment.ip.hop_limit = 64;
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |frontend| {
            frontend.kind = weir_abi::frontend_kind::CLUSTER_IP;
        });
        assert_eq!(leaves(rig, &segment).counted, [Reason::UnknownFlow]);
    });
}

#[test]
fn a_direct_packet_must_fit_and_have_hops_left() {
    each(ALL, |rig, sites, protocol| {
        let (sent, _) = establish_direct(rig, sites, protocol);
        let large = sent.then(ACK).sized(1490);
        assert_eq!(error_about(&arrives(rig, &large), &large, [3, 4], [2, 0]), 1500);
        let mut tired = sent.then(ACK);
        tired.ip.hop_limit = 1;
        error_about(&arrives(rig, &tired), &tired, [11, 0], [3, 0]);
    });
}

#[test]
fn a_packet_that_may_be_fragmented_goes_on_if_only_its_route_is_narrow() {
    let (rig, sites) = (Rig::new(), Sites::of(Family::V4));
    let route = ["route", "add", "198.51.100.0/24", "via", "192.0.2.2", "mtu", "lock", "1200"];
    weir_tests::stdout_of(std::process::Command::new("ip").args(route));
    let answer = establish_direct(&rig, &sites, UDP).1.answer();
    let whole = answer.clone().sized(1400);
    assert_eq!(error_about(&arrives(&rig, &whole), &whole, [3, 4], [2, 0]), 1200);
    let fragment = &answer.sized(2000).fragments(1400)[0];
    assert_eq!(rig.run(Hook::Ingress, Link::Uplink, fragment).counted, [Reason::Redirected]);
}

#[test]
fn a_merged_packet_is_measured_by_its_segments() {
    each(&[TCP, UDP], |rig, sites, protocol| {
        let (sent, _) = establish_direct(rig, sites, protocol);
        let (merged, ipv4) = (sent.then(ACK).sized(3000), sites.client.is_ipv4());
        let largest = 1500 - u32::try_from(sent.then(ACK).sized(0).bytes().len()).unwrap();
        let counted = |segment| {
            rig.try_run(Hook::Ingress, Link::Uplink, ipv4, &merged.bytes(), segment)
                .unwrap()
                .counted
        };
        assert_eq!(counted(largest), [Reason::Redirected]);
        assert_eq!(counted(largest + 1), [Reason::TooBig]);
    });
}
