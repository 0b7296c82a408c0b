//! What happens in a history, and how one is drawn from a seed.
//!
//! Every step makes sense after any other, if only by doing nothing, so any may be left out.

use fastrand::Rng;
use weir_lab::{Family, Protocol};

/// The `A`s are pods of the node, and the `B`s are on another.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Host {
    Outside,
    Pod,
    A1,
    A2,
    B1,
    B2,
}

impl Host {
    pub const ALL: [Self; 6] = [Self::Outside, Self::Pod, Self::A1, Self::A2, Self::B1, Self::B2];
    pub const BACKENDS: [Self; 4] = [Self::A1, Self::A2, Self::B1, Self::B2];
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Via {
    ClusterIp,
    Balancer,
    NodePort,
    /// Straight to a backend, with no Service.
    Address(Host),
}

/// A client's socket. There are few addresses and ports, so that sockets share them.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Socket {
    pub host: Host,
    pub second_address: bool,
    pub second_port: bool,
    pub via: Via,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Side {
    Client,
    Server,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Message {
    /// What TCP would send by itself: its SYN, what the peer still lacks, or an ACK.
    Due,
    Data,
    Fin,
    Reset,
    /// An RST or a FIN that the end never sent, this far past its next sequence number.
    Stray {
        reset: bool,
        ahead: u32,
    },
    /// A datagram in three fragments, which are all delayed.
    Large,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Fate {
    Arrives,
    /// It crosses the node, and the other end does not get it.
    LostBehind,
    /// It waits in front of the node for a [`Step::Release`], which may never come.
    Delayed,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Step {
    /// The client forgets its connection, and begins another on the same ports. Each end's first
    /// sequence number is this far past its last.
    Connect {
        socket: usize,
        ahead: [u32; 2],
    },
    /// `age` counts back through the socket's conversations.
    Send {
        socket: usize,
        age: usize,
        side: Side,
        message: Message,
        fate: Fate,
    },
    /// Lets one of the delayed packets go.
    Release(usize),
    /// Repeats the packet that crossed so many before the last.
    Duplicate(usize),
    Endpoints(Vec<Host>),
}

/// The life of one Service.
#[derive(Clone, Debug)]
pub struct History {
    pub seed: u64,
    pub family: Family,
    pub protocol: Protocol,
    /// `externalTrafficPolicy: Local`, under which nothing is masqueraded.
    pub local: bool,
    /// Whether TCP uses timestamps and window scaling.
    pub options: bool,
    pub endpoints: Vec<Host>,
    pub sockets: Vec<Socket>,
    pub steps: Vec<Step>,
}

impl History {
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let protocol = if rng.u8(..3) == 0 { Protocol::Udp } else { Protocol::Tcp };
        let local = rng.u8(..4) == 0;
        let endpoints = any_endpoints(rng, local);
        let mut sockets = Vec::new();
        for _ in 0..rng.usize(1..=6) {
            let socket = any_socket(rng, endpoints[0]);
            if !sockets.contains(&socket) {
                sockets.push(socket);
            }
        }
        let mut scripts: Vec<_> =
            (0..sockets.len()).map(|socket| Script::of(rng, protocol, socket)).collect();
        let changes = rng.usize(..5).saturating_sub(2);
        scripts.push((0..changes).map(|_| Step::Endpoints(any_endpoints(rng, local))).collect());
        let mut steps = interleave(rng, scripts);
        // Damage to a flow shows only when the flow is used again.
        for socket in 0..sockets.len() {
            steps.extend([Side::Server, Side::Client, Side::Server].map(|side| Step::Send {
                socket,
                age: 0,
                side,
                message: Message::Data,
                fate: Fate::Arrives,
            }));
        }
        let family = if rng.bool() { Family::V4 } else { Family::V6 };
        Self { seed, family, protocol, local, options: rng.bool(), endpoints, sockets, steps }
    }

    /// This history, with each run of `length` steps left out in turn.
    pub fn shortened(&self, length: usize) -> Vec<Self> {
        let without = |start: usize| {
            let mut shorter = self.clone();
            shorter.steps.drain(start..self.steps.len().min(start + length));
            shorter
        };
        (0..self.steps.len()).step_by(length).map(without).collect()
    }
}

fn any_endpoints(rng: &mut Rng, local: bool) -> Vec<Host> {
    let mut hosts = Host::BACKENDS[..if local { 2 } else { 4 }].to_vec();
    rng.shuffle(&mut hosts);
    hosts.truncate(if rng.u8(..4) == 0 { 2 } else { 1 });
    hosts
}

fn any_socket(rng: &mut Rng, backend: Host) -> Socket {
    let vias =
        [Via::Balancer, Via::NodePort, Via::ClusterIp, Via::ClusterIp, Via::Address(backend)];
    let outside = rng.u8(..5) < 3;
    Socket {
        host: if outside { Host::Outside } else { Host::Pod },
        second_address: outside && rng.bool(),
        second_port: rng.u8(..3) == 0,
        via: vias[rng.usize(..if outside { 2 } else { vias.len() })],
    }
}

/// Merges the scripts in bursts, and keeps the order within each.
fn interleave(rng: &mut Rng, scripts: Vec<Vec<Step>>) -> Vec<Step> {
    let mut scripts: Vec<_> = scripts.into_iter().map(Vec::into_iter).collect();
    let (mut steps, longest_burst) = (Vec::new(), [1, 4, 12][rng.usize(..3)]);
    loop {
        let left: usize = scripts.iter().map(ExactSizeIterator::len).sum();
        if left == 0 {
            return steps;
        }
        // By length, so that a short script is spread over the whole history.
        let owners = scripts.iter().enumerate().flat_map(|(at, script)| vec![at; script.len()]);
        let chosen = owners.collect::<Vec<_>>()[rng.usize(..left)];
        steps.extend(scripts[chosen].by_ref().take(rng.usize(1..=longest_burst)));
    }
}

/// What one socket and its server do.
struct Script<'a> {
    rng: &'a mut Rng,
    socket: usize,
    steps: Vec<Step>,
}

impl Script<'_> {
    fn of(rng: &mut Rng, protocol: Protocol, socket: usize) -> Vec<Step> {
        let mut script = Script { rng, socket, steps: Vec::new() };
        for _ in 0..script.rng.u8(1..=3) {
            if protocol == Protocol::Tcp { script.connection() } else { script.exchange() }
        }
        script.steps
    }

    fn connection(&mut self) {
        // A clock moves the numbers on a little. Another host behind the same address does not.
        let limit = if self.rng.bool() { 1 << 18 } else { u32::MAX - (1 << 18) };
        let ahead = [(); 2].map(|()| self.rng.u32(2000..limit));
        self.steps.push(Step::Connect { socket: self.socket, ahead });
        for side in [Side::Client, Side::Server, Side::Client] {
            self.segment(side, Message::Due);
        }
        for _ in 0..self.rng.u8(..4) {
            let side = self.any_side();
            self.segment(side, Message::Data);
        }
        let side = self.any_side();
        match self.rng.u8(..6) {
            0 => self.segment(side, Message::Reset),
            1..=3 => {
                self.segment(side, Message::Fin);
                if self.rng.bool() {
                    self.segment(side.other(), Message::Data);
                }
                self.segment(side.other(), Message::Fin);
                self.segment(side, Message::Due);
            }
            _ => {}
        }
    }

    /// A segment, sent again if it was lost, and now and then a mishap.
    fn segment(&mut self, side: Side, message: Message) {
        if self.send(0, side, message) != Fate::Arrives {
            self.send(0, side, Message::Due);
        }
        while self.rng.u8(..4) == 0 {
            let side = self.any_side();
            match self.rng.u8(..8) {
                0..=2 => {
                    let near = self.rng.u8(..3) == 0;
                    let range = if near { 1..1000 } else { 1 << 24..u32::MAX - (1 << 24) };
                    let (reset, ahead) = (self.rng.bool(), self.rng.u32(range));
                    self.send(0, side, Message::Stray { reset, ahead });
                }
                3 => _ = self.send(1, side, Message::Due),
                _ => self.reorder(),
            }
        }
    }

    fn exchange(&mut self) {
        for side in [Side::Client, Side::Server, self.any_side()] {
            let age = usize::from(self.rng.u8(..4) == 0);
            if self.rng.u8(..3) == 0 {
                self.send(age, side, Message::Large);
                for _ in 0..3 {
                    self.steps.push(Step::Release(self.rng.usize(..60)));
                }
            } else {
                self.send(age, side, Message::Data);
            }
            if self.rng.u8(..4) == 0 {
                self.reorder();
            }
        }
    }

    fn reorder(&mut self) {
        let (reach, release) = (if self.rng.bool() { 4 } else { 40 }, self.rng.u8(..3) == 0);
        let which = self.rng.usize(..reach);
        self.steps.push(if release { Step::Release(which) } else { Step::Duplicate(which) });
    }

    fn send(&mut self, age: usize, side: Side, message: Message) -> Fate {
        let fate = match self.rng.u8(..12) {
            0 => Fate::LostBehind,
            1 => Fate::Delayed,
            _ => Fate::Arrives,
        };
        self.steps.push(Step::Send { socket: self.socket, age, side, message, fate });
        fate
    }

    fn any_side(&mut self) -> Side {
        if self.rng.bool() { Side::Client } else { Side::Server }
    }
}
