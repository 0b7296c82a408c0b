//! Packets in, packets and state out: the programs under `BPF_PROG_TEST_RUN`. Each expected packet
//! is built from scratch, checksums included, and compared byte for byte.

mod fragments;
mod life;
mod odd_packets;
mod paths;
mod ports;
mod rejects;
mod room;
mod verifier;

use std::net::SocketAddr;

use weir_abi::Reason;
use weir_abi::protocol::{SCTP, TCP, UDP};
use weir_tests::Family;
use weir_tests::rig::packet::{ACK, FIN, Packet, RST};
use weir_tests::rig::{Action, Dissected, Hook, Link, Outcome, Rig, SNAT_PORTS, Sites};

const ALL: &[u8] = &[TCP, UDP, SCTP];

/// Runs `case` for each family and protocol, with no flows left from the one before.
fn each(protocols: &[u8], case: impl Fn(&Rig, &Sites, u8)) {
    let rig = Rig::new();
    let config = rig.maps().config.only().unwrap();
    for family in Family::ALL {
        for &protocol in protocols {
            println!("{family:?}, protocol {protocol}");
            case(&rig, &Sites::of(family), protocol);
            rig.forget_flows();
            rig.configure(|now| *now = config);
        }
    }
}

fn local_policy(frontend: &mut weir_abi::Frontend) {
    frontend.local_policy = 1;
}

trait Expect {
    fn is(&self, action: Action, bytes: &[u8]);
    fn is_dropped(&self, reason: Reason);
    fn source(&self) -> SocketAddr;
    fn destination(&self) -> SocketAddr;
    /// The source, which must be `address` with a port of weir's.
    fn masqueraded_as(&self, address: SocketAddr) -> SocketAddr;
}

impl Expect for Outcome {
    #[track_caller]
    fn is(&self, action: Action, bytes: &[u8]) {
        assert_eq!((self.action, &self.bytes[..]), (action, bytes), "counted {:?}", self.counted);
    }

    #[track_caller]
    fn is_dropped(&self, reason: Reason) {
        assert_eq!((self.action, self.counted.last()), (Action::Drop, Some(&reason)));
    }

    fn source(&self) -> SocketAddr {
        Dissected::new(&self.bytes).unwrap().ends().unwrap().0
    }

    fn destination(&self) -> SocketAddr {
        Dissected::new(&self.bytes).unwrap().ends().unwrap().1
    }

    #[track_caller]
    fn masqueraded_as(&self, address: SocketAddr) -> SocketAddr {
        let source = self.source();
        assert!(source.ip() == address.ip() && SNAT_PORTS.contains(&source.port()), "{self:?}");
        source
    }
}

/// Runs a packet into the node from outside.
fn arrives(rig: &Rig, packet: &Packet) -> Outcome {
    rig.run(Hook::Ingress, Link::Uplink, &packet.bytes())
}

fn leaves(rig: &Rig, packet: &Packet) -> Outcome {
    rig.run(Hook::Egress, Link::Uplink, &packet.bytes())
}

/// Serves the remote pod and completes a handshake. Returns the client's first packet, as it was
/// sent and as the backend got it.
fn establish_direct(rig: &Rig, sites: &Sites, protocol: u8) -> (Packet, Packet) {
    rig.serve(protocol, sites.frontend, &[sites.remote_pod], |_| {});
    let sent = Packet::first(protocol, sites.client, sites.frontend);
    let source = arrives(rig, &sent).masqueraded_as(sites.node);
    let received = sent.clone().from(source).to(sites.remote_pod);
    assert_eq!(arrives(rig, &received.answer()).destination(), sites.client);
    assert_eq!(arrives(rig, &sent.then(ACK)).source(), source);
    (sent, received)
}

/// Each entry's state.
fn states(rig: &Rig) -> Vec<u8> {
    rig.flows().iter().map(|(_, flow)| flow.state).collect()
}

fn age_flows(rig: &Rig, seconds: u32) {
    rig.age_flows((seconds * weir_abi::tick::SECOND).cast_signed());
}

/// The first packet of a flow from another port of the client's.
fn from_port(sites: &Sites, protocol: u8, port: u16) -> Packet {
    Packet::first(protocol, (sites.client.ip(), port).into(), sites.frontend)
}
