//! The ends of one lab, which send crafted packets and report all that reaches them.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use etherparse::{IpNumber, Ipv4Header, Ipv6Header};
use weir_lab::addresses::{ECHO_PORT, OTHER_CLIENT};
use weir_lab::raw::{Capture, Sender};
use weir_lab::{Addresses, Family, Lab, craft, scaled};

use crate::history::Host;

const SENTINEL_PORT: u16 = 9;

/// The ends' own stacks must not answer. Port 8080 is for the lab, which waits on it.
const DEAF: &str = "table inet deaf {
    chain early {
        type filter hook prerouting priority -500
        tcp dport 8080 accept
        meta l4proto { tcp, udp } drop
    }
}";

pub fn in_lab(lab: &Lab, host: Host) -> &weir_lab::Host {
    [&lab.client, &lab.c1, &lab.a1, &lab.a2, &lab.b1, &lab.b2][host as usize]
}

struct End {
    addresses: Addresses,
    senders: [Sender; 2],
    capture: Capture,
}

pub struct Wire {
    ends: [End; 6],
    node: Addresses,
    relays: [UdpSocket; 2],
}

impl Wire {
    pub fn new(lab: &Lab) -> Self {
        // Only the first node is to judge packets.
        lab.n2.nft("flush ruleset");
        let ends = Host::ALL.map(|host| {
            let host = in_lab(lab, host);
            host.nft(DEAF);
            End {
                addresses: host.addresses,
                // Every packet leaves by the default route, whatever its header says.
                senders: lab.n1.addresses.both().map(|node| Sender::new(host, node)),
                capture: Capture::new(host, "eth0"),
            }
        });
        let relays = Family::ALL.map(|family| {
            let relay = lab.n1.enter(|| UdpSocket::bind(lab.n1.at(family, SENTINEL_PORT))).unwrap();
            relay.set_read_timeout(Some(scaled(Duration::from_secs(10)))).unwrap();
            relay
        });
        let wire = Self { ends, node: lab.n1.addresses, relays };
        // This resolves every neighbour.
        for host in Host::ALL {
            for family in Family::ALL {
                wire.collect(host, family);
            }
        }
        wire
    }

    /// Sends one packet, and gives the TCP and UDP packets that then reach any end.
    pub fn play(&self, from: Host, family: Family, packet: &[u8]) -> Vec<(Host, Piece)> {
        self.ends[from as usize].senders[family as usize].send(packet);
        self.collect(from, family)
    }

    /// A sentinel follows the packet to the node, and from there to every end. It cannot overtake,
    /// since the calling thread keeps to one CPU.
    fn collect(&self, from: Host, family: Family) -> Vec<(Host, Piece)> {
        let (sender, relay) = (&self.ends[from as usize], &self.relays[family as usize]);
        let at = |addresses: Addresses| addresses.at(family, SENTINEL_PORT);
        // The second is behind whatever the node has queued for itself, such as held fragments.
        for _ in 0..2 {
            let sentinel = craft::udp(at(sender.addresses), at(self.node), &[]);
            sender.senders[family as usize].send(&sentinel);
            relay.recv(&mut []).expect("the sentinel reaches the node");
        }
        let mut arrivals = Vec::new();
        for (host, end) in Host::ALL.into_iter().zip(&self.ends) {
            relay.send_to(&[], at(end.addresses)).expect("the node reaches every end");
            end.capture.expect("the sentinel", |packet| {
                let piece = Piece::parse(packet)?;
                let source = piece.addresses[0];
                let is_own = source == end.addresses.ip(family)
                    || host == Host::Outside && source == OTHER_CLIENT.ip(family);
                if is_own || piece.is_for(ECHO_PORT) {
                    return None;
                } else if piece.is_for(SENTINEL_PORT) {
                    return Some(());
                }
                arrivals.push((host, piece));
                None
            });
        }
        arrivals
    }

    /// Discards what the lab itself has sent.
    pub fn clear(&self) {
        self.collect(Host::Pod, Family::V4);
    }
}

/// A TCP or UDP packet, or a fragment of one.
pub struct Piece {
    /// The source and the destination.
    pub addresses: [IpAddr; 2],
    pub is_tcp: bool,
    /// Only a fragment has one.
    pub id: Option<u32>,
    pub offset: usize,
    pub more: bool,
    pub payload: Vec<u8>,
}

impl Piece {
    fn parse(packet: &[u8]) -> Option<Self> {
        let (addresses, mut protocol, mut payload, mut fragment);
        if let Ok((ip, rest)) = Ipv4Header::from_slice(packet) {
            assert_eq!(ip.header_checksum, ip.calc_header_checksum(), "{ip:?}");
            addresses = [ip.source, ip.destination].map(IpAddr::from);
            (protocol, payload) = (ip.protocol, rest);
            let place = (ip.identification.into(), ip.fragment_offset.value(), ip.more_fragments);
            fragment = ip.is_fragmenting_payload().then_some(place);
        } else {
            let (ip, rest) = Ipv6Header::from_slice(packet).ok()?;
            addresses = [ip.source, ip.destination].map(IpAddr::from);
            (protocol, payload, fragment) = (ip.next_header, rest, None);
        }
        // etherparse misreads the offset of an IPv6 fragment.
        if protocol == IpNumber::IPV6_FRAGMENTATION_HEADER {
            let (&[next, _, high, low, id @ ..], rest) = payload.split_first_chunk::<8>()?;
            let word = u16::from_be_bytes([high, low]);
            (protocol, payload) = (next.into(), rest);
            fragment = Some((u32::from_be_bytes(id), word >> 3, word & 1 != 0));
        }
        let (_, offset, more) = fragment.unwrap_or_default();
        matches!(protocol, IpNumber::TCP | IpNumber::UDP).then(|| Self {
            addresses,
            is_tcp: protocol == IpNumber::TCP,
            id: fragment.map(|(id, ..)| id),
            offset: 8 * usize::from(offset),
            more,
            payload: payload.to_vec(),
        })
    }

    fn is_for(&self, number: u16) -> bool {
        self.id.is_none() && port(&self.payload, 1) == number
    }
}

/// The source port is 0, and the destination's is 1.
pub fn port(transport: &[u8], which: usize) -> u16 {
    u16::from_be_bytes([transport[2 * which], transport[2 * which + 1]])
}
