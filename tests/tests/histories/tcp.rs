//! Just enough of TCP's two ends to send what real ones would, and to know when they are done.

use std::fmt;

use crate::history::{Message, Side};

const DATA: u32 = 40;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Segment {
    pub syn: bool,
    pub fin: bool,
    pub reset: bool,
    pub sequence: u32,
    pub acknowledgement: Option<u32>,
    pub length: u32,
}

impl Segment {
    pub fn opens(&self) -> bool {
        self.syn && self.acknowledgement.is_none()
    }

    fn span(&self) -> u32 {
        self.length + u32::from(self.syn) + u32::from(self.fin)
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for (set, name) in [(self.syn, "SYN "), (self.fin, "FIN "), (self.reset, "RST ")] {
            formatter.write_str(if set { name } else { "" })?;
        }
        write!(formatter, "seq {}+{}", self.sequence, self.length)?;
        self.acknowledgement.map_or(Ok(()), |number| write!(formatter, " ack {number}"))
    }
}

#[derive(Clone, Copy, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
struct End {
    first: u32,
    /// The sequence numbers that it has used, and how many of the peer's it has received in order.
    sent: u32,
    received: u32,
    established: bool,
    sent_fin: bool,
    fin_is_acknowledged: bool,
    /// It has reset the connection, or forgotten it.
    gone: bool,
}

impl End {
    fn at(&self, offset: u32) -> u32 {
        self.first.wrapping_add(offset)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Connection([End; 2]);

impl Connection {
    pub fn after(&self, ahead: [u32; 2]) -> Self {
        Self([0, 1].map(|side| {
            let old = self.0[side];
            End { first: old.at(old.sent).wrapping_add(ahead[side]), ..End::default() }
        }))
    }

    pub fn forget(&mut self, side: Side) {
        self.0[side as usize].gone = true;
    }

    pub fn is_held_by(&self, side: Side) -> bool {
        !self.0[side as usize].gone
    }

    pub fn is_opening(&self) -> bool {
        self.0.iter().any(|end| !end.established)
    }

    pub fn has_both_fins(&self) -> bool {
        self.0.iter().all(|end| end.sent_fin)
    }

    /// Whether each end has the other's FIN.
    pub fn is_closed(&self) -> bool {
        let [client, server] = self.0;
        [(client, server), (server, client)]
            .iter()
            .all(|(end, peer)| end.sent_fin && peer.received == end.sent)
    }

    /// Whether that end waits for nothing more.
    pub fn is_done(&self, side: Side) -> bool {
        self.is_closed() && self.0[side as usize].fin_is_acknowledged
    }

    pub fn send(&mut self, side: Side, message: Message) -> Segment {
        let peer = self.0[side.other() as usize];
        let end = &mut self.0[side as usize];
        let acknowledgement = (end.received > 0).then(|| peer.at(end.received));
        let next = Segment { sequence: end.at(end.sent), acknowledgement, ..Segment::default() };
        let may_write = end.established && !end.sent_fin;
        let segment = match message {
            Message::Stray { reset, ahead } => {
                let shifted = |number: u32| number.wrapping_add(ahead);
                return Segment {
                    reset,
                    fin: !reset,
                    sequence: shifted(next.sequence),
                    acknowledgement: match ahead {
                        _ if reset => None,
                        ..1000 => acknowledgement,
                        _ => Some(shifted(peer.at(end.received))),
                    },
                    ..next
                };
            }
            // As in answer to the peer's latest segment.
            _ if end.gone => {
                let sequence = end.at(peer.received);
                return Segment { reset: true, sequence, ..Segment::default() };
            }
            Message::Reset => {
                end.gone = true;
                Segment { reset: true, ..next }
            }
            Message::Data if may_write => Segment { length: DATA, ..next },
            Message::Fin if may_write => {
                end.sent_fin = true;
                Segment { fin: true, ..next }
            }
            _ if !end.established => {
                end.sent = 1;
                return Segment { syn: true, sequence: end.first, ..next };
            }
            _ => {
                let missing = end.sent - peer.received;
                let fin = end.sent_fin && missing > 0;
                let length = missing - u32::from(fin);
                return Segment { fin, sequence: end.at(peer.received), length, ..next };
            }
        };
        end.sent += segment.span();
        segment
    }

    /// Takes a segment that the other end really sent. One that leaves a gap is discarded.
    pub fn receive(&mut self, side: Side, segment: &Segment) {
        let own = &mut self.0[side as usize];
        own.fin_is_acknowledged |=
            own.sent_fin && segment.acknowledgement == Some(own.first.wrapping_add(own.sent));
        let start = segment.sequence.wrapping_sub(self.0[side.other() as usize].first);
        let end = &mut self.0[side as usize];
        if segment.reset {
            end.gone |= start == end.received;
        } else if start <= end.received && !end.gone {
            end.received = end.received.max(start + segment.span());
            end.established |= segment.acknowledgement.is_some();
        }
    }
}
