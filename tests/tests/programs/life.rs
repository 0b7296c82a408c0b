//! How flows open, are confirmed, move and end.

use std::collections::BTreeSet;

use weir_abi::{state, tick};

use super::*;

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
        assert_eq!(states(rig), [state::OPENING; 2]);
        leaves(rig, &answer);
        arrives(rig, &Packet { acknowledgement: 12_345, ..sent.then(ACK) });
        assert_eq!(states(rig), [state::REPLIED; 2]);
        arrives(rig, &sent.then(ACK));
        assert_eq!(states(rig), [state::ESTABLISHED; 2]);
        arrives(rig, &sent.then(FIN | ACK));
        assert_eq!(states(rig), [state::HALF_CLOSED; 2]);
        leaves(rig, &answer.then(FIN | ACK));
        assert_eq!(states(rig), [state::CLOSED; 2]);
    });
}

#[test]
fn a_stray_segment_is_forwarded_and_changes_nothing() {
    each(&[TCP, SCTP], |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        for packet in [sent, received.answer()] {
            for flags in [ACK, RST, RST | ACK, FIN | ACK] {
                let stray = Packet { sequence: 5, acknowledgement: 7, ..packet.then(flags) };
                assert_eq!(arrives(rig, &stray).action, Action::Redirect);
                assert_eq!(states(rig), [state::ESTABLISHED; 2], "flags {flags}");
            }
        }
    });
}

#[test]
fn a_reset_is_judged_by_the_data_that_each_hook_has_forwarded() {
    each(&[TCP], |rig, sites, protocol| {
        for hook in [Hook::Ingress, Hook::Xdp] {
            rig.forget_flows();
            let (sent, received) = establish_direct(rig, sites, protocol);
            let (data, answer) = (sent.then(ACK).sized(100), received.answer().then(ACK));
            let next = data.sequence + 100;
            rig.age_flows(-100);
            for packet in [data, Packet { acknowledgement: next, ..answer }] {
                assert_eq!(rig.run(hook, Link::Uplink, &packet.bytes()).action, Action::Redirect);
            }
            arrives(rig, &sent.then(RST));
            assert_eq!(states(rig), [state::ESTABLISHED; 2]);
            arrives(rig, &Packet { sequence: next, ..sent.then(RST) });
            assert_eq!(states(rig), [state::RESET; 2]);
        }
    });
}

#[test]
fn traffic_after_a_forged_reset_keeps_the_flow() {
    each(&[TCP], |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        arrives(rig, &sent.then(RST));
        assert_eq!(states(rig), [state::RESET; 2]);
        arrives(rig, &received.answer().then(ACK));
        assert_eq!(states(rig), [state::ESTABLISHED; 2]);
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
        assert_eq!(states(rig), [state::OPENING; 2]);
    });
}

#[test]
fn a_new_connection_on_an_old_port_leaves_a_backend_that_stays_silent() {
    each(&[TCP], |rig, sites, protocol| {
        let (sent, _) = establish_direct(rig, sites, protocol);
        rig.serve(protocol, sites.frontend, &[other_pod(sites)], |_| {});
        rig.age_flows(100);
        let again = Packet { sequence: 77, ..sent };
        for _ in 0..2 {
            assert_eq!(arrives(rig, &again).destination(), sites.remote_pod);
        }
        age_flows(rig, 1);
        assert_eq!(arrives(rig, &again).destination(), other_pod(sites));
    });
}

#[test]
fn a_closed_flow_through_the_stack_is_reopened_in_place() {
    each(&[TCP], |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.local_pod], local_policy);
        let sent = Packet::first(protocol, sites.client, sites.frontend);
        for _ in 0..2 {
            assert!(arrives(rig, &sent).counted.contains(&Reason::FlowOpened));
            assert_eq!(states(rig), [state::OPENING; 2]);
            leaves(rig, &sent.clone().to(sites.local_pod).answer())
                .is(Action::Pass, &sent.answer().bytes());
            arrives(rig, &sent.then(ACK));
            assert_eq!(states(rig), [state::ESTABLISHED; 2]);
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
        assert!(moved.counted.contains(&Reason::FlowMoved));
        assert_eq!(rig.flows().len(), 2);
    });
}

#[test]
fn an_idle_or_half_evicted_udp_flow_starts_afresh() {
    each(&[UDP], |rig, sites, protocol| {
        let (sent, _) = establish_direct(rig, sites, protocol);
        rig.age_flows((3600 * tick::SECOND).cast_signed());
        assert!(arrives(rig, &sent).counted.contains(&Reason::FlowOpened));
        rig.edit_flows(|flow| flow.reply == 0);
        rig.age_flows(tick::SECOND.cast_signed());
        assert!(arrives(rig, &sent).counted.contains(&Reason::FlowOpened));
        assert_eq!(rig.flows().len(), 2);
    });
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
