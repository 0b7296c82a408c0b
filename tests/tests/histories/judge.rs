//! Compares what weir did with a packet to what the kernel did.
//!
//! Source ports and the choice of a backend are random, so a packet is compared by whose it is
//! where it arrives. ICMP is not compared.

use std::collections::{BTreeMap, HashSet};

use crate::history::{Host, Side, Via};
use crate::packet::{Content, Packet, Seat};
use crate::play::{Conversation, Outcome, Play};
use crate::stage::{KERNEL, Stage, WEIR};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fault {
    /// The kernel delivered a packet of a live conversation, and weir did not.
    Lost,
    /// It reached an end that it was not meant for, or under the wrong addresses.
    Misdelivered,
    /// It reached a server as part of another client's live conversation.
    PortGivenAway,
    /// A new flow went to a backend that is no endpoint.
    NoEndpoint,
    /// A new flow was masqueraded and should not be, or the reverse.
    WrongSource,
    /// An end of a live conversation got an RST that nobody sent.
    Reset,
    Damaged,
    Multiplied,
}

/// What weir may do although the kernel does not.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum ByDesign {
    /// weir passes a segment that conntrack finds invalid to the end that it is addressed to, which
    /// judges it. It also forwards fragments without waiting for the whole datagram.
    PassesMore,
    /// Only a SYN opens a flow, where conntrack picks one up from any ACK. And the two drop a
    /// finished flow at different moments. Nobody waits for these packets.
    DropsLeftovers,
    /// A segment of no flow is answered with an RST, so that its sender stops.
    ResetsLeftovers,
    /// Once a conversation is over, its source port may serve another. Its late replies then go to
    /// that one, or on untranslated. The kernel does the same, but with other ports.
    ReusesFinishedPort,
    /// When every port towards a backend has been used, weir refuses a flow rather than take a
    /// port that the backend may still hold in TIME-WAIT.
    RefusesWithoutPort,
    /// A late RST of the last connection on a client's port ends its flow, so the new one's next SYN
    /// chooses afresh. conntrack no longer knows that RST.
    ReopensOnRepeatedSyn,
    /// conntrack ends a handshake on nearly any RST, so a late or stray one costs a connection its
    /// packets. Whether that has an entry of its own, or still the last connection's, depends on the
    /// backend that was drawn, so the two labs may differ.
    ConntrackEndsHandshake,
    /// After both FINs, weir takes a SYN with other numbers for the next connection, and conntrack
    /// waits for its answer. So a late SYN of an earlier connection costs this one its last ACK.
    YieldsToLateSyn,
}

#[derive(Debug, Default)]
pub struct Tally {
    /// Packets of live conversations that both delivered.
    pub agreed: usize,
    pub by_design: BTreeMap<ByDesign, usize>,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.agreed += other.agreed;
        for (&difference, count) in &other.by_design {
            *self.by_design.entry(difference).or_default() += count;
        }
    }
}

fn require(holds: bool, fault: Fault) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(fault) }
}

impl Play {
    pub fn judge(
        &mut self,
        stage: &Stage,
        packet: &Packet,
        outcomes: &[Outcome; 2],
    ) -> Result<(), Fault> {
        let case = Case { play: self, stage, packet, outcomes };
        case.check_safety()?;
        let (is_owed, difference) = (case.is_owed(), case.check_delivery()?);
        let agreed = is_owed && case.is_delivered(KERNEL) && case.is_delivered(WEIR);
        self.tally.agreed += usize::from(agreed);
        if let Some(difference) = difference {
            *self.tally.by_design.entry(difference).or_default() += 1;
        }
        Ok(())
    }
}

struct Case<'a> {
    play: &'a Play,
    stage: &'a Stage,
    packet: &'a Packet,
    outcomes: &'a [Outcome; 2],
}

impl Case<'_> {
    fn conversation(&self) -> Option<&Conversation> {
        let Self { play, packet, .. } = self;
        let latest = || {
            let index = play.conversation(packet.socket, 0);
            index.filter(|&index| play.conversations[index].is_live())
        };
        packet.conversation.or_else(latest).map(|index| &play.conversations[index])
    }

    fn is_live(&self) -> bool {
        self.conversation().is_none_or(|it| it.is_live() && !it.met_late_syn)
    }

    /// Whether the other end is waiting for this packet.
    fn is_owed(&self) -> bool {
        let Self { play, packet, .. } = self;
        let is_last_word = packet.aborts
            && packet.conversation == play.conversation(packet.socket, 0)
            && self
                .conversation()
                .is_some_and(|it| it.seats.is_some() && it.ends.is_held_by(packet.side.other()));
        let is_done = self.conversation().is_some_and(|it| it.ends.is_done(packet.side.other()));
        !packet.is_stray && !is_done && (self.is_live() || is_last_word)
    }

    /// Where the packet belongs. `None` if it is for any backend.
    fn destination(&self, lab: usize) -> Option<Seat> {
        match self.packet.side {
            Side::Client => self.conversation()?.seats.map(|seats| seats[lab]),
            Side::Server => Some(self.play.clients[self.packet.socket]),
        }
    }

    fn is_delivered(&self, lab: usize) -> bool {
        let seats = &self.outcomes[lab].seats;
        // A UDP flow that has lost its backend in one lab may have kept it in the other.
        let is_free = lab == KERNEL && self.packet.conversation.is_none();
        match self.destination(lab) {
            Some(seat) if !is_free => seats.contains(&seat),
            _ => !seats.is_empty(),
        }
    }

    /// Whether the kernel, too, sent the packet where it does not belong.
    fn kernel_strays(&self) -> bool {
        !self.outcomes[KERNEL].seats.is_empty() && !self.is_delivered(KERNEL)
    }

    /// Nothing reaches an end that it was not meant for.
    fn check_safety(&self) -> Result<(), Fault> {
        let (packet, [kernel, weir]) = (self.packet, self.outcomes);
        require(weir.damaged.is_empty(), Fault::Damaged)?;
        require(weir.seats.len() <= 1, Fault::Multiplied)?;
        for seat in &weir.resets {
            require(*seat == packet.from[WEIR] || !self.is_live(), Fault::Misdelivered)?;
            let is_open =
                self.conversation().is_some_and(|it| it.seats.is_some() && !it.ends.is_closed());
            require(!(self.is_live() && is_open && kernel.resets.is_empty()), Fault::Reset)?;
        }
        if weir.resets.is_empty() {
            // This holds for single fragments too.
            let is_meant = |host: &Host| match packet.side {
                Side::Client => Host::BACKENDS.contains(host),
                Side::Server if self.is_live() => *host == self.play.clients[packet.socket].host,
                Side::Server => !Host::BACKENDS.contains(host),
            };
            require(weir.hosts.iter().all(is_meant) || self.kernel_strays(), Fault::Misdelivered)?;
        }
        let Some(&seat) = weir.seats.first() else { return Ok(()) };
        if self.is_live() && self.destination(WEIR).is_some() && !self.is_cut() {
            // After the end, a copy of the SYN is another connection's for all that anyone knows.
            let is_spared = self.is_closed() && (packet.opens() || !self.is_delivered(KERNEL))
                || self.may_reopen();
            require(
                self.is_delivered(WEIR) || self.kernel_strays() || is_spared,
                Fault::Misdelivered,
            )?;
        } else if packet.opens() && !self.is_cut() {
            self.check_new_flow(seat)?;
        }
        if packet.side == Side::Client { self.check_port(seat) } else { Ok(()) }
    }

    /// The TCP connection that had this one's ports before it.
    fn previous(&self) -> Option<&Conversation> {
        let earlier = &self.play.conversations[..self.packet.conversation?];
        earlier.iter().rfind(|it| it.socket == self.packet.socket)
    }

    /// Whether the end of the last connection on these ports may have ended this one's flow too.
    fn may_reopen(&self) -> bool {
        self.packet.opens() && self.previous().is_some()
    }

    /// What has befallen this packet's conversation, such that the labs may treat it differently.
    fn mishap(&self) -> Option<ByDesign> {
        let conversation = self.conversation()?;
        if conversation.met_late_syn {
            return Some(ByDesign::YieldsToLateSyn);
        }
        (conversation.met_false_reset && self.previous().is_some())
            .then_some(ByDesign::ConntrackEndsHandshake)
    }

    fn is_closed(&self) -> bool {
        self.conversation().is_some_and(|it| it.ends.is_closed())
    }

    /// Whether this is a fragment of a datagram that has arrived already, or of one that began to
    /// cross before the endpoints changed.
    fn is_cut(&self) -> bool {
        matches!(self.packet.content, Content::Datagram(Some(_)))
            && self.play.settled.contains(&self.packet.number)
    }

    fn check_new_flow(&self, seat: Seat) -> Result<(), Fault> {
        let Self { play, stage, packet, outcomes } = self;
        let (site, via) = (&play.site, play.site.history.sockets[packet.socket].via);
        require(seat.local == stage.address(site, Via::Address(seat.host)), Fault::Misdelivered)?;
        let is_masqueraded = seat.peer.ip() != packet.from[WEIR].local.ip();
        require(is_masqueraded == site.masquerades(via), Fault::WrongSource)?;
        if let Via::Address(host) = via {
            return require(seat.host == host, Fault::Misdelivered);
        }
        // A SYN may follow the flow that had its ports, until that has closed. A stray segment may
        // have ended it sooner in the kernel.
        let follows = |lab: usize| {
            let visits = || play.visited[lab].iter().filter(|(socket, _)| *socket == packet.socket);
            let is_known = |seat: &Seat| visits().any(|(_, old)| old.local == seat.local);
            outcomes[lab].seats.iter().all(is_known)
        };
        let closed = self.previous().is_some_and(|it| it.ends.is_closed())
            && !self.conversation().is_some_and(|it| it.has_opened);
        let is_tcp = packet.conversation.is_some();
        let stays = is_tcp && follows(WEIR) && (follows(KERNEL) || !self.is_live() || !closed);
        require(site.endpoints.contains(&seat.host) || stays, Fault::NoEndpoint)
    }

    fn check_port(&self, seat: Seat) -> Result<(), Fault> {
        let is_robbed = |other: &Conversation| {
            let Some([in_kernel, in_weir]) = other.seats else { return false };
            other.socket != self.packet.socket
                && other.is_live()
                && !other.ends.is_closed()
                && in_weir == seat
                && !self.outcomes[KERNEL].seats.contains(&in_kernel)
        };
        require(!self.play.conversations.iter().any(is_robbed), Fault::PortGivenAway)
    }

    /// Whatever the kernel delivers of a live conversation, weir delivers too.
    fn check_delivery(&self) -> Result<Option<ByDesign>, Fault> {
        let [kernel, weir] = self.outcomes;
        Ok(match (self.is_delivered(KERNEL), self.is_delivered(WEIR)) {
            (true, false) if self.may_reopen() && !weir.seats.is_empty() => {
                Some(ByDesign::ReopensOnRepeatedSyn)
            }
            (true, false) if self.mishap().is_some() => self.mishap(),
            (true, false) if self.is_owed() && !self.is_cut() => {
                require(self.lacks_port(), Fault::Lost)?;
                Some(ByDesign::RefusesWithoutPort)
            }
            _ if weir.resets.len() > kernel.resets.len() => Some(ByDesign::ResetsLeftovers),
            (_, false) if !weir.seats.is_empty() && !self.kernel_strays() => {
                Some(ByDesign::ReusesFinishedPort)
            }
            (true, false) => Some(ByDesign::DropsLeftovers),
            (false, true) => Some(ByDesign::PassesMore),
            _ => None,
        })
    }

    /// Whether this packet needs a source port, and some endpoint has seen them all.
    fn lacks_port(&self) -> bool {
        let Some(range) = &self.stage.setup.ports else { return false };
        let is_full = |host: &Host| {
            let seats = self.play.visited[WEIR].iter().filter(|(_, seat)| seat.host == *host);
            let ports: HashSet<_> = seats.map(|(_, seat)| seat.peer.port()).collect();
            range.clone().all(|port| ports.contains(&port))
        };
        self.packet.opens()
            && (self.destination(WEIR).is_none() || self.is_closed())
            // A first fragment takes a port in weir, though nothing has arrived yet.
            && (Host::BACKENDS.iter().any(is_full)
                || self.packet.conversation.is_none() && self.play.senders().len() > range.len())
    }
}
