//! Who gets a source port, and when it is given to another.

use std::collections::BTreeSet;

use super::*;

fn only_one_port(rig: &Rig) {
    rig.configure(|config| config.snat_port_count = 1);
}

/// Closes a connection from the backend's end. The client's last timestamp is 500.
fn close_by_backend(rig: &Rig, (sent, received): &(Packet, Packet)) {
    arrives(rig, &received.answer().then(FIN | ACK));
    arrives(rig, &Packet { timestamp: Some(500), ..sent.then(FIN | ACK) });
    let last = received.answer().then(FIN | ACK).then(ACK);
    arrives(rig, &Packet { acknowledgement: last.acknowledgement + 1, ..last });
}

#[test]
fn a_port_is_taken_from_a_reset_flow_or_a_stalled_handshake_only() {
    each(&[TCP], |rig, sites, protocol| {
        only_one_port(rig);
        let (live, _) = establish_direct(rig, sites, protocol);
        let opens = |port| arrives(rig, &from_port(sites, protocol, port));
        age_flows(rig, 100);
        opens(1).is_dropped(Reason::PortsExhausted);
        arrives(rig, &live.then(RST));
        assert_eq!(opens(1).source().port(), SNAT_PORTS.start);
        opens(2).is_dropped(Reason::PortsExhausted);
        age_flows(rig, 1);
        assert!(opens(2).counted.contains(&Reason::EvictedUnanswered));
        assert_eq!(rig.flows().len(), 2);
    });
}

#[test]
fn a_datagrams_port_is_its_own_until_the_flow_has_expired() {
    each(&[UDP], |rig, sites, protocol| {
        only_one_port(rig);
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
        let opens = |port| arrives(rig, &from_port(sites, protocol, port));
        opens(1).masqueraded_as(sites.node);
        age_flows(rig, 20);
        opens(2).is_dropped(Reason::PortsExhausted);
        age_flows(rig, 3600);
        opens(2).masqueraded_as(sites.node);
    });
}

#[test]
fn a_port_in_time_wait_goes_only_to_a_syn_that_the_backend_will_accept() {
    each(&[TCP], |rig, sites, protocol| {
        only_one_port(rig);
        for (timestamp, ahead, seconds, accepted) in [
            (Some(501), -9, 0, true),
            (Some(499), 9, 0, false),
            (None, 9, 0, true),
            (None, -9, 0, false),
            (Some(499), -9, 62, true),
        ] {
            // The client's own port makes no difference.
            for port in [1, sites.client.port()] {
                rig.forget_flows();
                close_by_backend(rig, &establish_direct(rig, sites, protocol));
                age_flows(rig, seconds);
                let syn = from_port(sites, protocol, port);
                let sequence = syn.sequence.wrapping_add_signed(ahead);
                let outcome = arrives(rig, &Packet { sequence, timestamp, ..syn });
                let expected = if accepted { Reason::Redirected } else { Reason::PortsExhausted };
                assert!(outcome.counted.contains(&expected), "{timestamp:?}, {ahead}: {outcome:?}");
            }
        }
    });
}

#[test]
fn ports_spill_past_the_range_but_spare_the_nodes_sockets() {
    let (rig, sites) = (Rig::new(), Sites::of(Family::V4));
    only_one_port(&rig);
    rig.configure(|config| config.set_snat_spills(true));
    rig.serve(UDP, sites.frontend, &[sites.remote_pod], |_| {});
    let bind = |port| std::net::UdpSocket::bind(("0.0.0.0", port)).unwrap();
    let _sockets: Vec<_> = (40_000..40_500).map(bind).collect();
    let source_of = |port| arrives(&rig, &from_port(&sites, UDP, port)).source().port();
    let ports: BTreeSet<_> = (1..=2000).map(source_of).collect();
    assert_eq!(ports.len(), 2000);
    assert!(ports.first() >= Some(&1024) && ports.last() > Some(&60_000));
    assert_eq!(ports.range(40_000..40_500).count(), 0);
}

#[test]
fn a_spilled_port_that_the_backend_knows_already_is_given_up() {
    each(&[TCP], |rig, sites, protocol| {
        only_one_port(rig);
        rig.configure(|config| config.set_snat_spills(true));
        establish_direct(rig, sites, protocol);
        let syn = from_port(sites, protocol, 1);
        let received = syn.clone().from(arrives(rig, &syn).source()).to(sites.remote_pod);
        let challenge = Packet { acknowledgement: 9, ..received.answer().then(ACK) };
        arrives(rig, &challenge).is_dropped(Reason::PortInUse);
        assert!(arrives(rig, &syn).counted.contains(&Reason::FlowOpened));
    });
}
