//! How flows open, are confirmed, move and end.

use std::collections::BTreeSet;

use weir::dataplane::Sizes;
use weir_abi::{state, tick};
use weir_tests::rig::packet::{FIN, RST};

use super::*;

/// Each entry's state, and whether it is confirmed.
fn states(rig: &Rig) -> Vec<(u8, bool)> {
    rig.flows().iter().map(|(_, flow, confirmed)| (flow.state, *confirmed)).collect()
}

fn other_pod(sites: &Sites) -> SocketAddr {
    (sites.remote_pod.ip(), 9090).into()
}

#[test]
fn a_connection_is_confirmed_only_by_a_client_that_heard_the_backend() {
    each(&[TCP, SCTP], |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.local_pod], local_policy);
        let sent = Packet::first(protocol, sites.client, sites.frontend);
        let answer = sent.clone().to(sites.local_pod).answer();
        arrives(rig, &sent);
        arrives(rig, &sent.then(ACK));
        assert_eq!(states(rig), [(state::OPENING, false); 2]);
        leaves(rig, &answer);
        arrives(rig, &Packet { acknowledgement: 12_345, ..sent.then(ACK) });
        assert_eq!(states(rig), [(state::REPLIED, false); 2]);
        arrives(rig, &sent.then(ACK));
        assert_eq!(states(rig), [(state::ESTABLISHED, true); 2]);
        arrives(rig, &sent.then(FIN | ACK));
        assert_eq!(states(rig), [(state::HALF_CLOSED, true); 2]);
        leaves(rig, &answer.then(FIN | ACK));
        assert_eq!(states(rig), [(state::CLOSED, true); 2]);
    });
}

#[test]
fn traffic_after_a_forged_reset_keeps_the_flow() {
    each(&[TCP], |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        arrives(rig, &sent.then(RST));
        assert_eq!(states(rig), [(state::RESET, true); 2]);
        arrives(rig, &received.answer().then(ACK));
        assert_eq!(states(rig), [(state::ESTABLISHED, true); 2]);
    });
}

#[test]
fn a_connection_outlives_its_backend_and_its_port_is_used_afresh() {
    each(&[TCP, SCTP], |rig, sites, protocol| {
        let (sent, _) = establish_direct(rig, sites, protocol);
        rig.serve(protocol, sites.frontend, &[other_pod(sites)], |_| {});
        assert_eq!(arrives(rig, &sent.then(ACK)).destination(), sites.remote_pod);
        let again = Packet { sequence: 77, ..sent.clone() };
        assert_eq!(arrives(rig, &again).destination(), sites.remote_pod, "it may be forged");
        arrives(rig, &sent.then(RST));
        assert_eq!(arrives(rig, &again).destination(), other_pod(sites));
        assert_eq!(states(rig), [(state::OPENING, false); 2]);
    });
}

#[test]
fn a_new_connection_on_an_old_port_leaves_a_backend_that_stays_silent() {
    each(&[TCP], |rig, sites, protocol| {
        let (sent, _) = establish_direct(rig, sites, protocol);
        rig.serve(protocol, sites.frontend, &[other_pod(sites)], |_| {});
        rig.age_flows(100);
        let again = Packet { sequence: 77, ..sent };
        assert_eq!(arrives(rig, &again).destination(), sites.remote_pod);
        assert_eq!(arrives(rig, &again).destination(), other_pod(sites));
    });
}

#[test]
fn a_closed_flow_through_the_stack_is_reopened_in_place() {
    each(&[TCP], |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.local_pod], local_policy);
        let sent = Packet::first(protocol, sites.client, sites.frontend);
        for confirmed in [false, true] {
            assert!(arrives(rig, &sent).counted.contains(&Counter::FlowOpened));
            assert_eq!(states(rig), [(state::OPENING, confirmed); 2]);
            leaves(rig, &sent.clone().to(sites.local_pod).answer())
                .is(Action::Pass, &sent.answer().bytes());
            arrives(rig, &sent.then(ACK));
            assert_eq!(states(rig), [(state::ESTABLISHED, true); 2]);
            arrives(rig, &sent.then(RST));
        }
    });
}

#[test]
fn a_udp_flow_moves_when_its_backend_leaves_and_not_before() {
    each(&[UDP], |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        for _ in 0..10 {
            rig.serve(protocol, sites.frontend, &[other_pod(sites), sites.remote_pod], |_| {});
            arrives(rig, &sent).is(Action::Redirect, &received.clone().hopped().bytes());
        }
        rig.serve(protocol, sites.frontend, &[other_pod(sites)], |_| {});
        let moved = arrives(rig, &sent);
        assert_eq!(moved.destination(), other_pod(sites));
        assert!(moved.counted.contains(&Counter::FlowMoved));
        assert_eq!(rig.flows().len(), 2);
    });
}

#[test]
fn an_idle_or_half_evicted_udp_flow_starts_afresh() {
    each(&[UDP], |rig, sites, protocol| {
        let (sent, _) = establish_direct(rig, sites, protocol);
        rig.age_flows((3600 * tick::SECOND).cast_signed());
        assert!(arrives(rig, &sent).counted.contains(&Counter::FlowOpened));
        rig.edit_flows(|flow| flow.reply == 0);
        rig.age_flows(tick::SECOND.cast_signed());
        assert!(arrives(rig, &sent).counted.contains(&Counter::FlowOpened));
        assert_eq!(rig.flows().len(), 2);
    });
}

#[test]
fn source_ports_are_taken_from_closed_and_unconfirmed_flows_only() {
    each(&[TCP], |rig, sites, protocol| {
        rig.configure(|config| config.snat_port_count = 1);
        let (live, _) = establish_direct(rig, sites, protocol);
        let from_port = |port| live.clone().from((sites.client.ip(), port).into());
        arrives(rig, &from_port(1)).is_dropped(Counter::PortsExhausted);
        arrives(rig, &live.then(RST));
        for port in [1, 2] {
            assert_eq!(arrives(rig, &from_port(port)).source().port(), SNAT_PORTS.start);
            assert_eq!(rig.flows().len(), 2);
        }
    });
}

#[test]
fn a_flow_that_finds_the_table_full_works_and_is_confirmed_later() {
    let (rig, sites) = (Rig::with_sizes(Sizes { flows: 1, ..Sizes::SMALL }), Sites::of(Family::V4));
    establish_direct(&rig, &sites, TCP);
    let second = Sites { client: (sites.client.ip(), 40_001).into(), ..sites };
    let (sent, _) = establish_direct(&rig, &second, TCP);
    assert_ne!(rig.maps().counter(Counter::FlowTableFull).unwrap(), 0);
    for (key, ..) in rig.flows() {
        rig.maps().flows.delete(&key).unwrap();
    }
    rig.age_flows(tick::SECOND.cast_signed());
    arrives(&rig, &sent.then(ACK));
    assert_eq!(states(&rig), [(state::ESTABLISHED, true); 2]);
}

#[test]
fn affinity_keeps_a_client_with_one_backend_and_its_absence_spreads() {
    each(&[TCP], |rig, sites, protocol| {
        let backends: Vec<_> =
            (1..=3).map(|port| SocketAddr::new(sites.remote_pod.ip(), port)).collect();
        for (timeout, expected) in [(0, 3), (100_000, 1)] {
            rig.forget_flows();
            rig.serve(protocol, sites.frontend, &backends, |frontend| {
                frontend.affinity_timeout = timeout;
            });
            let sent =
                |port| Packet::first(protocol, (sites.client.ip(), port).into(), sites.frontend);
            let used: BTreeSet<_> =
                (1..100).map(|port| arrives(rig, &sent(port)).destination()).collect();
            assert_eq!(used.len(), expected);
        }
    });
}
