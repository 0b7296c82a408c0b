//! A driver may leave a packet's headers outside the first part of its buffer, which is all that a
//! program reaches directly.

use std::net::SocketAddr;

use etherparse::{SlicedPacket, TransportSlice};
use nix::unistd::{SysconfVar, sysconf};
use socket2::{Socket, Type};
use weir_tests::addresses::unique_port;
use weir_tests::raw::{Capture, packet_socket};
use weir_tests::{Host, Lab, Protocol, request};

use crate::{craft, sys};

const PACKET_VNET_HDR: i32 = 15;
const ETHERNET_LENGTH: u16 = 14;
const GATEWAY: [u8; 6] = [2, 0, 0, 0, 0xc1, 1];
const SENDER: [u8; 6] = [2, 0, 0, 0, 0xc1, 2];

/// A socket whose frames begin with a virtio header, which says where to split them.
fn splitting_socket(pod: &Host) -> Socket {
    let socket = packet_socket(pod, "eth0", Type::RAW);
    sys::set_option(&socket, libc::SOL_PACKET, PACKET_VNET_HDR, &1_i32.to_ne_bytes()).unwrap();
    socket
}

/// Sends an IP packet to the pod's gateway, with `first_part` bytes of it in the first part.
fn send_split(socket: &Socket, packet: &[u8], first_part: u16) {
    let mut virtio_header = [0; 10];
    virtio_header[2..4].copy_from_slice(&(ETHERNET_LENGTH + first_part).to_ne_bytes());
    let frame = craft::frame(SENDER, GATEWAY, craft::is_ipv4(packet), packet);
    socket.send(&[&virtio_header[..], &frame].concat()).unwrap();
}

fn is_answer(packet: &[u8], client: SocketAddr, service: SocketAddr) -> Option<()> {
    let ports = match SlicedPacket::from_ip(packet).ok()?.transport? {
        TransportSlice::Tcp(tcp) if tcp.syn() => (tcp.source_port(), tcp.destination_port()),
        TransportSlice::Udp(udp) => (udp.source_port(), udp.destination_port()),
        _ => return None,
    };
    (ports == (service.port(), client.port())).then_some(())
}

#[test]
fn a_buffer_may_be_split_anywhere_in_its_headers() {
    // The kernel splits only a frame that is longer than a page.
    let page = usize::try_from(sysconf(SysconfVar::PAGE_SIZE).unwrap().unwrap()).unwrap();
    let lab = Lab::builder().start_n1();
    for pod in [&lab.c1, &lab.a1] {
        pod.ip("link set eth0 mtu 65535");
        lab.n1.ip(&format!("link set veth-{} mtu 65535", pod.name));
    }
    let gateway = GATEWAY.map(|byte| format!("{byte:02x}")).join(":");
    lab.n1.ip(&format!("link set veth-c1 address {gateway}"));
    let service = lab.deploy(lab.service().backends(&[&lab.a1]));

    let (payload, capture) = (request(page, 0), Capture::new(&lab.c1, "eth0"));
    let socket = splitting_socket(&lab.c1);
    for probe in lab.probes(&[&lab.c1], service.internal()) {
        let craft = if probe.protocol == Protocol::Tcp { craft::syn } else { craft::udp };
        for first_part in 0..=60 {
            let client = lab.c1.at(probe.family(), unique_port());
            send_split(&socket, &craft(client, probe.target, &payload), first_part);
            capture.expect(&format!("an answer to {probe}, split at {first_part}"), |packet| {
                is_answer(packet, client, probe.target)
            });
        }
    }
}
