//! Headers that are legal, but rare.

use etherparse::{SlicedPacket, TransportSlice};
use weir_tests::addresses::{ECHO_PORT, unique_port};
use weir_tests::matrix::everywhere;
use weir_tests::raw::{Capture, Sender};
use weir_tests::{Family, Probes, Protocol, request};

use crate::{craft, on_every_path, sys};

/// Expects `server` to answer small and fragmented requests from sockets with this option.
fn assert_served_with(probes: Probes, server: &str, (level, name): (i32, i32), value: &[u8]) {
    for probe in probes {
        let flow = probe.connect_with(|socket| sys::set_option(socket, level, name, value));
        let answer = flow.and_then(|flow| flow.ask()).map(|answer| answer.by);
        assert_eq!(answer.as_deref(), Ok(server), "{probe}, with option {name}");
    }
}

#[test]
fn ipv4_options_are_stepped_over() {
    everywhere(|lab| {
        on_every_path(lab, |probes, backend| {
            let option = (libc::IPPROTO_IP, libc::IP_OPTIONS);
            for length in [4, 40] {
                let no_operations = vec![1; length];
                assert_served_with(
                    probes.clone().family(Family::V4),
                    &backend.name,
                    option,
                    &no_operations,
                );
            }
        });
    });
}

#[test]
fn ipv6_extension_headers_are_stepped_over() {
    // An option of the experimental type 0x1e, which a receiver skips.
    const HEADER: [u8; 16] = [0, 1, 0x1e, 12, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12];
    everywhere(|lab| {
        on_every_path(lab, |probes, backend| {
            for name in [libc::IPV6_HOPOPTS, libc::IPV6_DSTOPTS] {
                let option = (libc::IPPROTO_IPV6, name);
                assert_served_with(
                    probes.clone().family(Family::V6),
                    &backend.name,
                    option,
                    &HEADER,
                );
            }
        });
    });
}

#[test]
fn a_zero_udp_checksum_stays_zero() {
    everywhere(|lab| {
        for backend in [&lab.a1, &lab.b1] {
            let service = lab.deploy(lab.service().backends(&[backend]).balancer(lab.n1.vip()));
            // Its length tells this test's datagrams from the others'.
            let probes = lab.probes(&lab.clients(), service.external()).sizes(333, 0);
            for probe in probes.family(Family::V4).only(Protocol::Udp) {
                let capture = Capture::new(backend, "eth0");
                let option = (libc::SOL_SOCKET, libc::SO_NO_CHECK);
                assert_served_with(
                    Probes(vec![probe.clone()]),
                    &backend.name,
                    option,
                    &1i32.to_ne_bytes(),
                );
                let checksum = capture.expect("the request", |packet| {
                    let Some(TransportSlice::Udp(udp)) =
                        SlicedPacket::from_ip(packet).ok()?.transport
                    else {
                        return None;
                    };
                    (udp.destination_port() == ECHO_PORT && udp.payload() == request(333, 0))
                        .then(|| udp.checksum())
                });
                assert_eq!(checksum, 0, "{probe}");
            }
        }
    });
}

#[test]
fn a_segment_of_no_known_flow_is_reset() {
    everywhere(|lab| {
        let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
        for probe in lab.probes(&[&lab.client], service.external()).only(Protocol::Tcp) {
            let (capture, source) =
                (Capture::new(&lab.client, "eth0"), lab.client.at(probe.family(), unique_port()));
            let stray = craft::tcp(source, probe.target, &[], |tcp| {
                (tcp.ack, tcp.acknowledgment_number) = (true, 77);
            });
            Sender::new(&lab.client, probe.target.ip()).send(&stray);
            let answer = capture.expect(&format!("an answer to a stray {probe}"), |packet| {
                let Some(TransportSlice::Tcp(tcp)) = SlicedPacket::from_ip(packet).ok()?.transport
                else {
                    return None;
                };
                (tcp.destination_port() == source.port())
                    .then(|| (tcp.rst(), tcp.source_port(), tcp.sequence_number()))
            });
            assert_eq!(answer, (true, 80, 77), "{probe}");
        }
    });
}
