//! Translation in the socket: on request, and for pods that start while the agent is down.

use std::io::Read;
use std::net::IpAddr;

use anyhow::ensure;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use weir::dataplane::{Access, Maps, now};
use weir_abi::tick;
use weir_tests::matrix::on_each_cni;
use weir_tests::raw::Capture;
use weir_tests::{Failure, Probe, Protocol, Signal, eventually, request};

/// The address that a request has as it leaves its pod.
fn destination_on_the_wire(probe: &Probe) -> IpAddr {
    let capture = Capture::new(&probe.host, "eth0");
    let port = probe.hold().0.local().port();
    capture.expect("the request", |packet| {
        let packet = SlicedPacket::from_ip(packet).ok()?;
        let source_port = match packet.transport? {
            TransportSlice::Tcp(tcp) => tcp.source_port(),
            TransportSlice::Udp(udp) => udp.source_port(),
            _ => return None,
        };
        let destination = match packet.net? {
            NetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
            NetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
            NetSlice::Arp(_) => return None,
        };
        (source_port == port).then_some(destination)
    })
}

#[test]
fn pods_are_served_in_their_sockets_on_request() {
    on_each_cni(|builder| {
        let lab = builder.flags(&["--socket-lb=all"]).start_n1();
        let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
        for probe in lab.probes(&[&lab.c1], service.internal()) {
            assert_eq!(destination_on_the_wire(&probe), lab.b1.address(probe.family()), "{probe}");
            assert_eq!(probe.hold().0.peer(), probe.target);
        }
        let service = lab.deploy(service.backends(&[&lab.a1, &lab.b1]));
        for target in [service.internal(), service.external(), service.on(&lab.n1)] {
            lab.probes(&[&lab.c1, &lab.a1, &lab.n1], target).reach(&["a1", "b1"]);
        }
        lab.probes(&[&lab.client], service.external()).reach(&["a1", "b1"]);
        lab.probes(&[&lab.c1], lab.deploy(service.backends(&[])).internal()).fail(Failure::Refused);
    });
}

#[test]
fn udp_sockets_do_not_stay_with_a_backend_that_left() {
    on_each_cni(|builder| {
        let lab = builder.flags(&["--socket-lb=all"]).start_n1();
        let service = lab.deploy(lab.service().backends(&[&lab.b1]).with_node_ports());
        let mut probes = lab.probes(&[&lab.c1], service.internal()).only(Protocol::Udp).0;
        probes.extend(lab.probes(&[&lab.n1], service.on(&lab.n1)).only(Protocol::Udp));
        let send_to = |probe: &Probe, mut socket: &socket2::Socket| {
            socket.send_to(&request(0, 0), &probe.target.into()).unwrap();
            assert_eq!(socket.peek_sender().unwrap().as_socket(), Some(probe.target));
            let mut server = [0; 2];
            socket.read_exact(&mut server).unwrap();
            server
        };
        let sockets = probes.iter().map(|probe| {
            let unconnected = Protocol::Udp.socket(&probe.host, probe.target).unwrap();
            let connected = probe.hold().0;
            unconnected.set_read_timeout(connected.socket.read_timeout().unwrap()).unwrap();
            assert_eq!(&send_to(probe, &unconnected), b"b1");
            (probe, connected, unconnected)
        });
        let sockets: Vec<_> = sockets.collect();

        lab.deploy(service.backends(&[&lab.a1]));
        for (probe, connected, unconnected) in sockets {
            // It gets an error, on which a resolver opens another; or it is moved.
            eventually(|| {
                let server = connected.ask().map(|answer| answer.by);
                ensure!(server.as_deref() != Ok("b1"), "{probe} is still answered by b1");
                assert_ne!(server, Err(Failure::Dropped), "{probe}");
                Ok(())
            });
            assert_eq!(&send_to(probe, &unconnected), b"a1", "{probe}");
        }
    });
}

#[test]
fn a_pod_that_starts_while_the_agent_is_down_reaches_services() {
    on_each_cni(|builder| {
        let lab = builder.start_n1();
        let service = lab.deploy(lab.service().backends(&[&lab.a1, &lab.b1]).with_node_ports());
        let old_pod = lab.probes(&[&lab.c1], service.internal());
        old_pod.reach(&["a1", "b1"]);
        // Only a heartbeat after its first connection shows that the old pod's link is hooked.
        let (maps, seen) = (Maps::open(&lab.n1.pins(), Access::ReadOnly).unwrap(), now());
        eventually(|| {
            ensure!(tick::since(seen, maps.runtime.only()?.heartbeat) > 0, "no heartbeat yet");
            Ok(())
        });
        lab.n1.stop(Signal::SIGKILL);
        let pod = lab.add_pod(&lab.n1, "new");
        let [internal, node_port] =
            [service.internal(), service.on(&lab.n1)].map(|target| lab.probes(&[&pod], target));
        // Asking for a ClusterIP is what shows it to be a pod.
        internal.reach(&["a1", "b1"]);
        node_port.reach(&["a1", "b1"]);
        let held = internal.hold();
        for probe in old_pod {
            assert_eq!(destination_on_the_wire(&probe), probe.target.ip(), "{probe}");
        }

        lab.n1.start(&[]);
        held.are_intact();
        for probe in internal {
            eventually(|| {
                ensure!(
                    destination_on_the_wire(&probe) == probe.target.ip(),
                    "{probe} is still served in its socket"
                );
                Ok(())
            });
        }
    });
}
