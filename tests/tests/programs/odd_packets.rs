//! Options, fragments, ICMP errors, and packets that are out to deceive.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use weir_abi::RangeKey;
use weir_tests::rig::packet::{Ip, transport_checksum};
use weir_tests::rig::{fuzz, node_port};

use super::*;

fn bytes_arrive(rig: &Rig, bytes: &[u8]) -> Outcome {
    rig.run(Hook::Ingress, Link::Uplink, bytes)
}

#[test]
fn options_and_extension_headers_are_kept() {
    each(ALL, |rig, sites, protocol| {
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
        let mut sent = Packet::first(protocol, sites.client, sites.frontend);
        sent.ip.options = true;
        let outcome = arrives(rig, &sent);
        let received = sent.from(outcome.masqueraded_as(sites.node)).to(sites.remote_pod);
        outcome.is(Action::Redirect, &received.hopped().bytes());
    });
}

#[test]
fn checksums_hold_for_any_payload() {
    each(ALL, |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..50 {
            let mut payload = vec![0; rng.usize(..1400)];
            rng.fill(&mut payload);
            let with_payload =
                |packet: &Packet| Packet { payload: payload.clone(), ..packet.then(ACK) };
            arrives(rig, &with_payload(&sent))
                .is(Action::Redirect, &with_payload(&received).hopped().bytes());
        }
    });
}

#[test]
fn a_udp_checksum_is_zero_only_if_it_was() {
    each(&[UDP], |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        rig.age_flows(-1000);
        let blank = Packet { payload: vec![0, 0], ..received.clone() }.bytes();
        // A payload that equals the checksum makes the sum come out as zero.
        let summing_to_zero = blank[blank.len() - 4..blank.len() - 2].to_vec();
        for (payload, has_checksum) in [(vec![1, 2], false), (summing_to_zero, true)] {
            let like = |packet: &Packet| Packet {
                payload: payload.clone(),
                has_checksum,
                ..packet.clone()
            };
            for hook in [Hook::Ingress, Hook::Xdp] {
                let outcome = rig.run(hook, Link::Uplink, &like(&sent).bytes());
                outcome.is(Action::Redirect, &like(&received).hopped().bytes());
            }
        }
    });
}

#[test]
fn a_nics_sum_of_the_packet_stays_true() {
    let mut rig = Rig::new();
    rig.sums_packets = weir_tests::tools::linux_is_at_least(6, 11);
    if !rig.sums_packets {
        eprintln!("warning: this kernel cannot check the sums, only the packets");
    }
    for (sites, protocol) in Family::ALL
        .iter()
        .flat_map(|&it| ALL.iter().map(move |&protocol| (Sites::of(it), protocol)))
    {
        println!("{}, protocol {protocol}", sites.frontend);
        let (sent, received) = establish_direct(&rig, &sites, protocol);
        for (options, has_checksum) in [(false, true), (true, true), (false, false), (true, false)]
        {
            let like = |packet: &Packet| {
                let mut packet = packet.then(ACK).sized(100);
                packet.ip.options = options;
                Packet { has_checksum: has_checksum || protocol != UDP, ..packet }
            };
            arrives(&rig, &like(&sent)).is(Action::Redirect, &like(&received).hopped().bytes());
        }
        for fragment in sent.then(ACK).sized(3000).fragments(1200) {
            assert_eq!(bytes_arrive(&rig, &fragment).action, Action::Redirect);
        }
        let error = Ip::new(sites.remote_pod.ip(), sites.node.ip()).too_big(&received.bytes());
        assert_eq!(bytes_arrive(&rig, &error).action, Action::Redirect);
        rig.forget_flows();
    }
}

#[test]
fn a_full_checksum_may_look_like_a_partial_one() {
    each(&[TCP, UDP], |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        let with = |packet: &Packet, payload: u16| Packet {
            payload: payload.to_be_bytes().into(),
            ..packet.then(ACK)
        };
        let (length, offset) = if protocol == TCP { (22, 16) } else { (10, 6) };
        let field = |packet: Packet| {
            let bytes = packet.bytes();
            u16::from_be_bytes(*bytes[bytes.len() - length + offset..].first_chunk().unwrap())
        };
        let (from, to) = (sites.client.ip(), sites.frontend.ip());
        let pseudo_header = !transport_checksum(from, to, protocol, &vec![0; length]);
        let payload = (0..=u16::MAX).find(|&it| field(with(&sent, it)) == pseudo_header).unwrap();
        arrives(rig, &with(&sent, payload))
            .is(Action::Redirect, &with(&received, payload).hopped().bytes());
    });
}

#[test]
fn icmp_errors_are_translated_in_both_directions() {
    each(&[TCP, UDP], |rig, sites, protocol| {
        let (sent, received) = establish_direct(rig, sites, protocol);
        let about = |packet: &Packet, from: SocketAddr, cut: usize| {
            let quote = packet.clone().sized(40).bytes();
            (Ip::new(from.ip(), packet.ip.source), quote[..quote.len() - cut].to_vec())
        };
        // All of the packet, and as little of it as an error may quote.
        for cut in [0, if protocol == TCP { 52 } else { 40 }] {
            for (seen, meant) in
                [(received.clone(), sent.clone()), (sent.answer(), received.answer())]
            {
                let (ip, quote) = about(&seen, sites.router, cut);
                let (mut new_ip, new_quote) = about(&meant, meant.destination(), cut);
                new_ip.hop_limit -= 1;
                bytes_arrive(rig, &ip.too_big(&quote))
                    .is(Action::Redirect, &new_ip.too_big(&new_quote));
            }
        }
    });
}

#[test]
fn redirects_and_errors_addressed_to_another_host_are_left_alone() {
    each(&[UDP], |rig, sites, protocol| {
        let (_, received) = establish_direct(rig, sites, protocol);
        let to = |host: SocketAddr| Ip::new(sites.router.ip(), host.ip());
        let redirect = to(sites.node).icmp([5, 1], [137, 0], 0, &received.bytes());
        for bytes in [redirect, to(sites.local_pod).too_big(&received.bytes())] {
            bytes_arrive(rig, &bytes).is(Action::Pass, &bytes);
        }
    });
}

#[test]
fn neither_a_fragment_nor_an_error_gets_past_source_ranges() {
    each(&[UDP], |rig, sites, protocol| {
        let (ip, stranger) = (sites.client.ip(), sites.router);
        let range = RangeKey::prefix(9, ip, if ip.is_ipv4() { 24 } else { 64 });
        rig.maps().ranges.put(&range, &1).unwrap();
        rig.serve(protocol, sites.frontend, &[sites.remote_pod], |frontend| {
            frontend.source_ranges = 9;
        });
        let allowed = Packet::first(protocol, sites.client, sites.frontend).sized(2000);
        assert_eq!(bytes_arrive(rig, &allowed.fragments(1200)[0]).destination(), sites.remote_pod);

        let refused = allowed.from((stranger.ip(), sites.client.port()).into());
        let fragments = refused.fragments(1200);
        bytes_arrive(rig, &fragments[0]).is_dropped(Reason::SourceRange);
        bytes_arrive(rig, &fragments[1]).is_dropped(Reason::OrphanFragment);
        let error = refused.ip.too_big(&refused.answer().bytes());
        bytes_arrive(rig, &error).is(Action::Pass, &error);
    });
}

#[test]
fn loopback_and_mapped_addresses_are_not_served_from_the_wire() {
    each(&[TCP], |rig, sites, protocol| {
        rig.configure(|config| config.families[0].loopback_node_ports = 1);
        rig.serve(protocol, node_port(sites.node.ip(), 30_080), &[sites.local_pod], local_policy);
        let to = |ip: IpAddr| Packet::first(protocol, sites.client, (ip, 30_080).into());
        assert_eq!(arrives(rig, &to(sites.node.ip())).destination(), sites.local_pod);
        let deceptive: &[IpAddr] = if sites.node.is_ipv4() {
            &[Ipv4Addr::LOCALHOST.into(), Ipv4Addr::UNSPECIFIED.into()]
        } else {
            let mapped = "::ffff:192.0.2.11".parse().unwrap();
            &[Ipv6Addr::LOCALHOST.into(), Ipv6Addr::UNSPECIFIED.into(), mapped]
        };
        // Another frontend on the same port number must not open a way to the NodePort.
        rig.serve(protocol, (sites.frontend.ip(), 30_080).into(), &[], |_| {});
        for packet in deceptive.iter().copied().map(to) {
            arrives(rig, &packet).is(Action::Pass, &packet.bytes());
        }
    });
}

#[test]
fn damaged_packets_are_passed_dropped_or_translated_whole() {
    let tally = fuzz::run(0..10).unwrap();
    assert!(tally.passed > 500 && tally.translated > 200 && tally.dropped > 100, "{tally:?}");
}
