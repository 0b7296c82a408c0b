//! Fragments: their ports, their IDs and their order.

use super::*;

fn bytes_arrive(rig: &Rig, bytes: &[u8]) -> Outcome {
    rig.run(Hook::Ingress, Link::Uplink, bytes)
}

/// Of IPv6's, the half that the rig sets. The packet has no options.
fn id_of(fragment: &[u8]) -> u16 {
    let at = if fragment[0] >> 4 == 4 { 4 } else { 44 };
    u16::from_be_bytes([fragment[at], fragment[at + 1]])
}

#[test]
fn later_fragments_follow_their_first() {
    each(ALL, |rig, sites, protocol| {
        let (sent, mut received) = establish_direct(rig, sites, protocol);
        let cut = |packet: Packet| packet.then(ACK).sized(3000).fragments(1200);
        let outcomes: Vec<_> = cut(sent).iter().map(|bytes| bytes_arrive(rig, bytes)).collect();
        received.ip.id = id_of(&outcomes[0].bytes);
        for (outcome, expected) in outcomes.iter().zip(cut(received.hopped())) {
            outcome.is(Action::Redirect, &expected);
        }
    });
}

#[test]
fn a_last_fragment_of_any_length_gets_the_id_of_its_first() {
    each(&[UDP], |rig, sites, protocol| {
        let (sent, _) = establish_direct(rig, sites, protocol);
        for size in 1193..=1208 {
            let pieces = sent.clone().sized(size).fragments(1200);
            let ids = pieces.iter().map(|bytes| id_of(&bytes_arrive(rig, bytes).bytes));
            assert!(
                matches!(ids.collect::<Vec<_>>()[..], [first, last] if first == last),
                "{size}"
            );
        }
    });
}

#[test]
fn two_clients_that_use_one_id_reach_the_backend_with_two() {
    each(&[UDP], |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
        let [one, other] = [sites.client, sites.router].map(|client| {
            let datagram = Packet::first(protocol, client, sites.frontend).sized(2000);
            id_of(&bytes_arrive(rig, &datagram.fragments(1200)[0]).bytes)
        });
        assert_ne!(one, other);
    });
}

#[test]
fn an_early_fragment_waits_for_its_first_whoevers_it_is() {
    each(&[UDP], |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.local_pod], local_policy);
        for destination in [sites.frontend, sites.local_pod] {
            let source = SocketAddr::new(sites.client.ip(), destination.port());
            let sent = Packet::first(protocol, source, destination).sized(3000);
            let fragments = sent.fragments(1200);
            let before = rig.maps().total(Reason::FragmentReplayed).unwrap();
            for early in [&fragments[2], &fragments[1]] {
                bytes_arrive(rig, early).is_dropped(Reason::FragmentHeld);
            }
            let first = bytes_arrive(rig, &fragments[0]);
            let mut received = sent.to(sites.local_pod);
            if destination == sites.frontend {
                received.ip.id = id_of(&first.bytes);
            }
            first.is(Action::Pass, &received.fragments(1200)[0]);
            assert_eq!(rig.maps().total(Reason::FragmentReplayed).unwrap() - before, 2);
        }
    });
}

#[test]
fn an_id_that_is_used_again_does_not_lend_the_last_datagrams_ports() {
    each(&[UDP], |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
        let fragments = from_port(sites, protocol, 1).sized(3000).fragments(1200);
        // The duplicate must not count as the last of them.
        for index in [0, 1, 1, 2] {
            assert_eq!(bytes_arrive(rig, &fragments[index]).action, Action::Redirect);
        }
        let next = from_port(sites, protocol, 2).sized(3000).fragments(1200);
        bytes_arrive(rig, &next[1]).is_dropped(Reason::FragmentHeld);
    });
}

#[test]
fn a_fragment_whose_room_was_taken_is_counted() {
    each(&[UDP], |rig, sites, protocol| {
        let fragments = |id| {
            let mut datagram = Packet::first(protocol, sites.client, sites.local_pod).sized(2700);
            datagram.ip.id = id;
            datagram.fragments(1400)
        };
        for id in 0..2000 {
            bytes_arrive(rig, &fragments(id)[1]);
        }
        assert_eq!(bytes_arrive(rig, &fragments(0)[0]).counted, [Reason::FragmentEvicted]);
        assert_eq!(bytes_arrive(rig, &fragments(1999)[0]).counted, [Reason::FragmentReplayed]);
    });
}
