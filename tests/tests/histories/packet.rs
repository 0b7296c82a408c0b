//! What the ends send, and how an end knows it again under other addresses.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use etherparse::{TcpHeader, TcpOptionElement};
use weir_lab::craft;

use crate::history::{Host, Side};
use crate::tcp::Segment;
use crate::wire::{Piece, port};

/// A pair of addresses, as one host sees them.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Seat {
    pub host: Host,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl fmt::Display for Seat {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?} ({} from {})", self.host, self.local, self.peer)
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Content {
    /// With a timestamp, if the connection has options.
    Segment(Segment, Option<u32>),
    /// A large one has an ID for its fragments.
    Datagram(Option<u16>),
}

/// One segment or whole datagram.
#[derive(Clone, Copy)]
pub struct Packet {
    /// Its place among all of the history's, which its payload repeats.
    pub number: usize,
    pub socket: usize,
    /// `None` for a client's datagram, which belongs to whichever is the latest when it crosses.
    pub conversation: Option<usize>,
    pub side: Side,
    pub content: Content,
    pub is_stray: bool,
    /// It is the RST by which its sender gave up the connection.
    pub aborts: bool,
    /// Its sender, in each lab.
    pub from: [Seat; 2],
}

impl Packet {
    pub fn opens(&self) -> bool {
        match self.content {
            Content::Segment(segment, _) => segment.opens(),
            Content::Datagram(_) => self.side == Side::Client,
        }
    }

    /// The IP packets that carry it.
    pub fn pieces(&self, lab: usize) -> Vec<Vec<u8>> {
        let whole = self.build(self.from[lab].local, self.from[lab].peer);
        match self.content {
            Content::Datagram(Some(id)) => craft::fragments(&whole, id),
            _ => vec![whole],
        }
    }

    /// Whether nothing but addresses and ports has changed, and the checksum is right.
    pub fn is(&self, arrival: &Arrival) -> bool {
        let Seat { local, peer, .. } = arrival.seat;
        let header = if local.is_ipv4() { 20 } else { 40 };
        self.build(peer, local)[header..] == arrival.transport
    }

    fn build(&self, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
        let payload = |length| {
            let mut bytes = format!("{:7} ", self.number).repeat(length / 8 + 1).into_bytes();
            bytes.truncate(length);
            bytes
        };
        match self.content {
            Content::Datagram(id) => craft::udp(from, to, &payload(id.map_or(16, |_| 3000))),
            Content::Segment(segment, timestamp) => {
                craft::tcp(from, to, &payload(segment.length as usize), |tcp| {
                    (tcp.syn, tcp.fin, tcp.rst) = (segment.syn, segment.fin, segment.reset);
                    tcp.sequence_number = segment.sequence;
                    tcp.ack = segment.acknowledgement.is_some();
                    tcp.acknowledgment_number = segment.acknowledgement.unwrap_or_default();
                    if let Some(time) = timestamp {
                        let options = [
                            TcpOptionElement::Timestamp(time, 0),
                            TcpOptionElement::WindowScale(7),
                        ];
                        tcp.set_options(&options[..=usize::from(segment.syn)]).unwrap();
                    }
                })
            }
        }
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "#{} socket {} {:?}: ", self.number, self.socket, self.side)?;
        formatter.write_str(if self.is_stray { "stray " } else { "" })?;
        match self.content {
            Content::Segment(segment, _) => segment.fmt(formatter),
            Content::Datagram(None) => formatter.write_str("datagram"),
            Content::Datagram(Some(id)) => write!(formatter, "datagram with ID {id}"),
        }
    }
}

/// A segment or a whole datagram that has reached an end.
pub struct Arrival {
    pub seat: Seat,
    pub is_reset: bool,
    transport: Vec<u8>,
}

/// The reassembly queues of one lab's ends: the pieces by their offsets.
#[derive(Default)]
pub struct Reassembly(HashMap<(Host, [IpAddr; 2], u32), BTreeMap<usize, Piece>>);

impl Reassembly {
    /// `None` for a fragment that completes nothing.
    pub fn receive(&mut self, host: Host, piece: Piece) -> Option<Arrival> {
        let Piece { addresses, is_tcp, .. } = piece;
        let transport = match piece.id {
            Some(id) => self.complete((host, addresses, id), piece)?,
            None => piece.payload,
        };
        let [peer, local] =
            [0, 1].map(|end| SocketAddr::new(addresses[end], port(&transport, end)));
        let is_reset = is_tcp && TcpHeader::from_slice(&transport).is_ok_and(|(tcp, _)| tcp.rst);
        Some(Arrival { seat: Seat { host, local, peer }, is_reset, transport })
    }

    fn complete(&mut self, key: (Host, [IpAddr; 2], u32), piece: Piece) -> Option<Vec<u8>> {
        let queue = self.0.entry(key).or_default();
        // Like Linux, it keeps the first of two pieces with one offset.
        queue.entry(piece.offset).or_insert(piece);
        let mut whole = Vec::new();
        loop {
            let piece = queue.get(&whole.len())?;
            whole.extend(&piece.payload);
            if !piece.more {
                self.0.remove(&key);
                return Some(whole);
            }
        }
    }
}
