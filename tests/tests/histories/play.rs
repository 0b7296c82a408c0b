//! Plays one history in both labs. The ends are the same in both, and take in what both deliver.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use weir_lab::Protocol;
use weir_lab::addresses::ECHO_PORT;

use crate::history::{Fate, Host, Message, Side, Step, Via};
use crate::judge::{Fault, Tally};
use crate::packet::{Content, Packet, Reassembly, Seat};
use crate::stage::{KERNEL, Site, Stage, WEIR};
use crate::tcp::Connection;

/// A TCP connection, or a UDP socket's time with one backend.
pub struct Conversation {
    pub socket: usize,
    /// UDP uses this only to say that the conversation is over.
    pub ends: Connection,
    /// Where its server is in each lab, once that has heard the client.
    pub seats: Option<[Seat; 2]>,
    /// Whether weir has delivered its SYN, which the kernel may have refused.
    pub has_opened: bool,
    /// Whether a stray RST, or its client's for an earlier connection, has crossed during its handshake.
    pub met_false_reset: bool,
    /// Whether an earlier connection's SYN has crossed after both its FINs.
    pub met_late_syn: bool,
}

impl Conversation {
    fn new(socket: usize, ends: Connection, seats: Option<[Seat; 2]>) -> Self {
        Self {
            socket,
            ends,
            seats,
            has_opened: seats.is_some(),
            met_false_reset: false,
            met_late_syn: false,
        }
    }

    pub fn is_live(&self) -> bool {
        self.ends.is_held_by(Side::Client) && self.ends.is_held_by(Side::Server)
    }
}

/// What one lab made of a packet.
#[derive(Default)]
pub struct Outcome {
    /// Where the packet arrived whole.
    pub seats: Vec<Seat>,
    /// Where an RST arrived that no end has sent.
    pub resets: Vec<Seat>,
    /// Where anything else arrived.
    pub damaged: Vec<Seat>,
    /// The hosts that got any part of anything.
    pub hosts: Vec<Host>,
}

pub struct Play {
    pub site: Site,
    pub fault: Option<Fault>,
    pub tally: Tally,
    pub transcript: String,
    /// How many steps have been taken.
    pub taken: usize,
    /// Each socket as its client sees it.
    pub clients: Vec<Seat>,
    pub conversations: Vec<Conversation>,
    /// Every seat that a socket's requests have reached, for each lab.
    pub visited: [Vec<(usize, Seat)>; 2],
    /// Large datagrams that weir has delivered, and those that an endpoint change has cut in two.
    pub settled: HashSet<usize>,
    packets: Vec<Packet>,
    /// Packets by their number, and which piece of each.
    delayed: Vec<(usize, usize)>,
    crossed: Vec<(usize, usize)>,
    fragment_ids: HashMap<(Side, usize), u16>,
    reassembly: [Reassembly; 2],
}

impl Play {
    pub fn new(stage: &Stage, site: Site) -> Self {
        let clients = site.history.sockets.iter().map(|&socket| Seat {
            host: socket.host,
            local: stage.client(&site, socket),
            peer: stage.address(&site, socket.via),
        });
        Self {
            clients: clients.collect(),
            site,
            fault: None,
            tally: Tally::default(),
            transcript: String::new(),
            taken: 0,
            conversations: Vec::new(),
            visited: Default::default(),
            settled: HashSet::new(),
            packets: Vec::new(),
            delayed: Vec::new(),
            crossed: Vec::new(),
            fragment_ids: HashMap::new(),
            reassembly: Default::default(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.fault.is_some() || self.taken == self.site.history.steps.len()
    }

    /// Goes on to the end, to a fault, or to a change of endpoints, which the caller deploys.
    pub fn advance(&mut self, stage: &Stage) {
        self.site.removed.clear();
        while !self.is_over() {
            self.taken += 1;
            match self.site.history.steps[self.taken - 1].clone() {
                Step::Connect { socket, ahead } => self.connect(socket, ahead),
                Step::Send { socket, age, side, message, fate } => {
                    let Some(packet) = self.compose(socket, age, side, message) else { continue };
                    self.packets.push(packet);
                    if message == Message::Large {
                        self.delayed.extend((0..3).map(|piece| (packet.number, piece)));
                    } else if fate == Fate::Delayed {
                        self.delayed.push((packet.number, 0));
                    } else {
                        self.cross(stage, (packet.number, 0), fate, "");
                    }
                }
                Step::Release(which) if !self.delayed.is_empty() => {
                    let piece = self.delayed.remove(which % self.delayed.len());
                    self.cross(stage, piece, Fate::Arrives, ", delayed");
                }
                Step::Duplicate(back) if !self.crossed.is_empty() => {
                    let piece = self.crossed[self.crossed.len() - 1 - back % self.crossed.len()];
                    self.cross(stage, piece, Fate::Arrives, ", again");
                }
                Step::Release(_) | Step::Duplicate(_) => {}
                Step::Endpoints(hosts) => return self.change_endpoints(hosts),
            }
        }
    }

    /// The socket's conversation that came `age` before its latest, or else its first.
    pub fn conversation(&self, socket: usize, age: usize) -> Option<usize> {
        let all = (0..self.conversations.len()).rev();
        all.filter(|&index| self.conversations[index].socket == socket).take(age + 1).last()
    }

    /// The sockets that have sent anything across the node.
    pub fn senders(&self) -> HashSet<usize> {
        self.crossed.iter().map(|&(number, _)| self.packets[number].socket).collect()
    }

    fn connect(&mut self, socket: usize, ahead: [u32; 2]) {
        let last = self.conversation(socket, 0).map(|index| &mut self.conversations[index].ends);
        let ends = if let Some(last) = last {
            last.forget(Side::Client);
            last.after(ahead)
        } else {
            // Some begin just before the numbers wrap.
            Connection::default().after(ahead.map(|ahead| (ahead - 1990).wrapping_neg()))
        };
        self.conversations.push(Conversation::new(socket, ends, None));
        writeln!(self.transcript, "socket {socket} begins a connection").unwrap();
    }

    fn change_endpoints(&mut self, hosts: Vec<Host>) {
        writeln!(self.transcript, "the endpoints become {hosts:?}").unwrap();
        let site = &mut self.site;
        site.removed = std::mem::replace(&mut site.endpoints, hosts);
        site.removed.retain(|host| !site.endpoints.contains(host));
        if site.history.protocol == Protocol::Udp {
            self.settled.extend(self.crossed.iter().map(|&(number, _)| number));
            for conversation in &mut self.conversations {
                let via = site.history.sockets[conversation.socket].via;
                let left =
                    conversation.seats.is_some_and(|it| site.removed.contains(&it[WEIR].host));
                if left && !matches!(via, Via::Address(_)) {
                    conversation.ends.forget(Side::Server);
                }
            }
        }
    }

    /// `None` if that end has nobody to send to.
    fn compose(
        &mut self,
        socket: usize,
        age: usize,
        side: Side,
        message: Message,
    ) -> Option<Packet> {
        let (number, index) = (self.packets.len(), self.conversation(socket, age));
        let from = match side {
            Side::Client => [self.clients[socket]; 2],
            Side::Server => self.conversations[index?].seats?,
        };
        let mut packet = Packet {
            number,
            socket,
            conversation: index,
            side,
            content: Content::Datagram(None),
            is_stray: matches!(message, Message::Stray { .. }),
            aborts: false,
            from,
        };
        if self.site.history.protocol == Protocol::Tcp {
            let conversation = &mut self.conversations[index?];
            packet.aborts = message == Message::Reset && conversation.is_live();
            let timestamp =
                self.site.history.options.then(|| 1000 + u32::try_from(number).unwrap());
            packet.content = Content::Segment(conversation.ends.send(side, message), timestamp);
        } else {
            packet.conversation = index.filter(|_| side == Side::Server);
            if message == Message::Large {
                packet.content = Content::Datagram(Some(self.fragment_id(socket, side)));
            }
        }
        Some(packet)
    }

    /// Each client address counts for itself, so two may use one ID at the same time.
    fn fragment_id(&mut self, socket: usize, side: Side) -> u16 {
        let address = self.clients[socket].local.ip();
        let owner = self.clients.iter().position(|client| client.local.ip() == address).unwrap();
        let count = self.fragment_ids.entry((side, if side == Side::Client { owner } else { 0 }));
        let count = count.or_default();
        *count += 1;
        self.site.number % 1000 * 64 + *count
    }

    fn cross(&mut self, stage: &Stage, (number, piece): (usize, usize), fate: Fate, note: &str) {
        self.crossed.push((number, piece));
        let packet = self.packets[number];
        let outcomes = [KERNEL, WEIR].map(|lab| self.observe(stage, lab, &packet, piece));
        let is_large = matches!(packet.content, Content::Datagram(Some(_)));
        let piece = if is_large { format!(", fragment {piece}") } else { String::new() };
        let lost = if fate == Fate::LostBehind { ", lost behind the node" } else { "" };
        writeln!(self.transcript, "{packet}{piece}{note}{lost}").unwrap();
        for (name, outcome) in ["kernel", "weir"].iter().zip(&outcomes) {
            let kinds = [
                ("", &outcome.seats),
                ("an RST: ", &outcome.resets),
                ("damaged: ", &outcome.damaged),
            ];
            for (kind, seats) in kinds {
                for seat in seats {
                    writeln!(self.transcript, "    {name:6} -> {kind}{seat}").unwrap();
                }
            }
        }
        self.fault = self.judge(stage, &packet, &outcomes).err();
        self.record(&packet, &outcomes);
        if fate == Fate::Arrives && !packet.is_stray {
            self.take_in(&packet, &outcomes);
        }
    }

    fn observe(&mut self, stage: &Stage, lab: usize, packet: &Packet, piece: usize) -> Outcome {
        let (bytes, family) = (&packet.pieces(lab)[piece], self.site.history.family);
        let mut outcome = Outcome::default();
        for (host, piece) in stage.wires[lab].play(packet.from[lab].host, family, bytes) {
            let arrival = self.reassembly[lab].receive(host, piece);
            // The lab's own probes, with which it waits for the agent. A masqueraded flow may have
            // drawn their port.
            let is_probe = |seat: Seat| {
                seat.peer.port() == ECHO_PORT && seat.local.port() != self.site.backend_port()
            };
            if arrival.as_ref().is_some_and(|it| is_probe(it.seat)) {
                continue;
            }
            outcome.hosts.push(host);
            match arrival {
                Some(arrival) if packet.is(&arrival) => outcome.seats.push(arrival.seat),
                Some(arrival) if arrival.is_reset => outcome.resets.push(arrival.seat),
                Some(arrival) => outcome.damaged.push(arrival.seat),
                None => {}
            }
        }
        outcome
    }

    fn record(&mut self, packet: &Packet, outcomes: &[Outcome; 2]) {
        if !outcomes[WEIR].seats.is_empty() {
            self.settled.insert(packet.number);
        }
        if let (Content::Segment(segment, _), Some(latest)) =
            (packet.content, self.conversation(packet.socket, 0))
        {
            let is_own = packet.conversation == Some(latest);
            let is_false = if is_own { packet.is_stray } else { packet.side == Side::Client };
            let latest = &mut self.conversations[latest];
            latest.met_false_reset |= is_false && segment.reset && latest.ends.is_opening();
            latest.met_late_syn |= !is_own && segment.opens() && latest.ends.has_both_fins();
        }
        if packet.side == Side::Server {
            return;
        }
        for (visited, outcome) in self.visited.iter_mut().zip(outcomes) {
            visited.extend(outcome.seats.iter().map(|&seat| (packet.socket, seat)));
        }
        // The end of the last connection on its ports may give a repeated SYN another server.
        if let Some(index) = packet.conversation.filter(|_| packet.opens()) {
            let conversation = &mut self.conversations[index];
            conversation.has_opened |= !outcomes[WEIR].seats.is_empty();
            let moved = |seats: [Seat; 2]| outcomes[WEIR].seats.iter().any(|it| *it != seats[WEIR]);
            if conversation.seats.is_some_and(moved) {
                conversation.ends.forget(Side::Server);
            }
        }
        // A server gives up TIME-WAIT for a new connection.
        for old in self.conversations.iter_mut().filter(|old| old.socket != packet.socket) {
            let is_taken =
                old.seats.is_some_and(|seats| outcomes[WEIR].seats.contains(&seats[WEIR]));
            if is_taken && packet.opens() {
                old.ends.forget(Side::Server);
            }
        }
    }

    fn take_in(&mut self, packet: &Packet, outcomes: &[Outcome; 2]) {
        let (&[kernel], &[weir]) = (&*outcomes[KERNEL].seats, &*outcomes[WEIR].seats) else {
            return;
        };
        let (seats, socket) = ([kernel, weir], packet.socket);
        match (packet.content, packet.conversation) {
            (Content::Segment(segment, _), Some(index)) => {
                let conversation = &mut self.conversations[index];
                if segment.opens() && conversation.is_live() {
                    conversation.seats.get_or_insert(seats);
                }
                let expected = match packet.side {
                    Side::Client => conversation.seats,
                    Side::Server => Some([self.clients[socket]; 2]),
                };
                if expected == Some(seats) {
                    conversation.ends.receive(packet.side.other(), &segment);
                }
            }
            (Content::Datagram(_), None) => {
                let latest = self.conversation(socket, 0).map(|index| &self.conversations[index]);
                // A datagram's first fragment may have crossed before its backend left.
                let is_direct = matches!(self.site.history.sockets[socket].via, Via::Address(_));
                let serves = |seat: &Seat| is_direct || self.site.endpoints.contains(&seat.host);
                let is_known = latest.is_some_and(|it| it.is_live() && it.seats == Some(seats));
                if !is_known && seats.iter().all(serves) {
                    let ends = Connection::default();
                    self.conversations.push(Conversation::new(socket, ends, Some(seats)));
                }
            }
            _ => {}
        }
    }
}
