//! Clients of the echo servers: who answered, whom they saw, or how the request failed.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{error, fmt};

use anyhow::{anyhow, bail, ensure};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::{Ipv4RecvErr, Ipv6RecvErr};
use socket2::{Domain, Socket, Type};

use crate::echo::{LARGEST_DATAGRAM, read_line, read_pattern, write_message};
use crate::{Family, Host, eventually, scaled};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// Those that every kernel has.
    pub const COMMON: [Self; 2] = [Self::Tcp, Self::Udp];

    /// As Kubernetes spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }

    /// A socket on `host`, of the family of `address`.
    pub fn socket(self, host: &Host, address: SocketAddr) -> io::Result<Socket> {
        let (kind, protocol) = match self {
            Self::Tcp => (Type::STREAM, socket2::Protocol::TCP),
            Self::Udp => (Type::DGRAM, socket2::Protocol::UDP),
            Self::Sctp => (Type::STREAM, socket2::Protocol::SCTP),
        };
        host.socket(Domain::for_address(address), kind, protocol)
    }
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Answer {
    /// The server's name.
    pub by: String,
    /// The source that the server saw.
    pub peer: SocketAddr,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Failure {
    /// An RST to the SYN, or an ICMP port unreachable.
    Refused,
    /// Nothing came back in time.
    Dropped,
    /// An open connection was reset or closed.
    Reset,
    /// No route, or a routing loop.
    Unreachable,
    /// The answer was not what the server sends.
    Corrupt,
    /// Any other error number.
    Os(i32),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind as Kind;
        match error.kind() {
            Kind::ConnectionRefused => Self::Refused,
            Kind::TimedOut | Kind::WouldBlock => Self::Dropped,
            Kind::ConnectionReset | Kind::BrokenPipe | Kind::UnexpectedEof => Self::Reset,
            Kind::HostUnreachable | Kind::NetworkUnreachable => Self::Unreachable,
            _ => error.raw_os_error().map_or(Self::Corrupt, Self::Os),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Refused => formatter.write_str("refused"),
            Self::Dropped => formatter.write_str("dropped"),
            Self::Reset => formatter.write_str("reset"),
            Self::Unreachable => formatter.write_str("unreachable"),
            Self::Corrupt => formatter.write_str("corrupt"),
            Self::Os(number) => io::Error::from_raw_os_error(*number).fmt(formatter),
        }
    }
}

impl error::Error for Failure {}

/// A request that can be made any number of times, each time as a new flow.
#[derive(Clone)]
pub struct Probe {
    pub host: Host,
    pub protocol: Protocol,
    pub target: SocketAddr,
    source: Option<SocketAddr>,
    sizes: (usize, usize),
    timeout: Duration,
}

impl Host {
    pub fn probe(&self, protocol: Protocol, target: SocketAddr) -> Probe {
        let timeout = scaled(Duration::from_secs(10));
        Probe { host: self.clone(), protocol, target, source: None, sizes: (0, 0), timeout }
    }

    pub fn tcp(&self, target: SocketAddr) -> Probe {
        self.probe(Protocol::Tcp, target)
    }

    pub fn udp(&self, target: SocketAddr) -> Probe {
        self.probe(Protocol::Udp, target)
    }
}

impl Probe {
    pub fn family(&self) -> Family {
        Family::of(self.target.ip())
    }

    pub fn source(self, address: IpAddr) -> Self {
        self.bound(SocketAddr::new(address, 0))
    }

    /// Uses this source address and port, which other probes may use at the same time.
    pub fn bound(self, source: SocketAddr) -> Self {
        Self { source: Some(source), ..self }
    }

    /// Pads the request and the answer with so many bytes, which are checked.
    pub fn sizes(self, request: usize, answer: usize) -> Self {
        Self { sizes: (request, answer), ..self }
    }

    /// How long silence may last. The default, ten seconds, suits requests that should succeed.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: scaled(timeout), ..self }
    }

    pub fn ask(&self) -> Result<Answer, Failure> {
        self.connect()?.ask()
    }

    /// Opens a flow to keep. Nothing is sent on it yet.
    pub fn connect(&self) -> Result<Flow, Failure> {
        self.connect_with(|_| Ok(()))
    }

    /// Like [`Self::connect`], with a chance to set socket options first.
    pub fn connect_with(
        &self,
        prepare: impl FnOnce(&Socket) -> io::Result<()>,
    ) -> Result<Flow, Failure> {
        let socket = self.protocol.socket(&self.host, self.target)?;
        // Linux tells SCTP of a port unreachable, be it kube-proxy's or weir's, only on request.
        match (self.protocol, self.target) {
            (Protocol::Sctp, SocketAddr::V4(_)) => setsockopt(&socket, Ipv4RecvErr, &true),
            (Protocol::Sctp, SocketAddr::V6(_)) => setsockopt(&socket, Ipv6RecvErr, &true),
            _ => Ok(()),
        }
        .map_err(io::Error::from)?;
        prepare(&socket)?;
        if let Some(source) = self.source {
            socket.set_reuse_address(source.port() != 0)?;
            socket.bind(&source.into())?;
        }
        socket.connect_timeout(&self.target.into(), self.timeout)?;
        socket.set_read_timeout(Some(self.timeout))?;
        socket.set_write_timeout(Some(self.timeout))?;
        Ok(Flow { socket, protocol: self.protocol, sizes: self.sizes })
    }

    /// Opens a flow and makes one request on it, which must succeed.
    #[track_caller]
    pub fn hold(&self) -> (Flow, Answer) {
        match self.connect().and_then(|flow| flow.ask().map(|answer| (flow, answer))) {
            Ok(held) => held,
            Err(failure) => panic!("{self}: {failure}"),
        }
    }

    /// Makes one request, which must succeed.
    #[track_caller]
    pub fn answer(&self) -> Answer {
        self.hold().1
    }

    /// Waits until a run of new flows reaches all of the servers `names`, and no other.
    #[track_caller]
    pub fn reaches(&self, names: &[&str]) {
        self.reaches_in_a_run_of(12, names);
    }

    /// Waits until the server `name` has answered once.
    #[track_caller]
    pub fn gets_through(&self, name: &str) {
        self.reaches_in_a_run_of(1, &[name]);
    }

    #[track_caller]
    fn reaches_in_a_run_of(&self, least: usize, names: &[&str]) {
        // Requests are lost until the Service is programmed, so patience starts small.
        let mut hasty = self.clone().timeout(Duration::from_millis(50));
        eventually(|| {
            hasty.timeout = (hasty.timeout * 2).min(self.timeout / 4);
            let mut missing: BTreeSet<_> = names.iter().copied().collect();
            for count in 1..=48 * names.len() {
                let Answer { by, .. } = hasty.ask().map_err(|how| anyhow!("{self}: {how}"))?;
                ensure!(names.contains(&&*by), "{self}: {by} answered, not one of {names:?}");
                missing.remove(&*by);
                if missing.is_empty() && count >= least {
                    return Ok(());
                }
            }
            bail!("{self}: {missing:?} never answered")
        });
    }

    /// Waits until the server sees new flows come from `source`.
    #[track_caller]
    pub fn is_seen_as(&self, source: IpAddr) {
        eventually(|| {
            let Answer { by, peer } = self.ask().map_err(|how| anyhow!("{self}: {how}"))?;
            ensure!(peer.ip() == source, "{self}: {by} saw {peer}, not {source}");
            Ok(())
        });
    }

    /// Waits until new flows fail in this way. A Service that is not programmed yet may look
    /// dropped too, so show first that it is, or call [`Lab::settle`](crate::Lab::settle).
    #[track_caller]
    pub fn fails(&self, expected: Failure) {
        self.fails_with(&[expected]);
    }

    /// Waits until nothing serves the target, whatever the network then does with the request.
    #[track_caller]
    pub fn is_unserved(&self) {
        self.fails_with(&[Failure::Dropped, Failure::Unreachable, Failure::Refused]);
    }

    #[track_caller]
    fn fails_with(&self, expected: &[Failure]) {
        let hasty = self.clone().timeout(Duration::from_millis(250));
        eventually(|| match hasty.ask() {
            Err(failure) if expected.contains(&failure) => Ok(()),
            outcome => bail!("{self}: expected {expected:?}, got {outcome:?}"),
        });
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} from {} to {}", self.protocol.name(), self.host.name, self.target)
    }
}

/// A connection, or a connected UDP socket.
pub struct Flow {
    pub socket: Socket,
    pub protocol: Protocol,
    sizes: (usize, usize),
}

impl Flow {
    pub fn ask(&self) -> Result<Answer, Failure> {
        let (request, answer) = self.sizes;
        write_message(&self.socket, &format!("{request} {answer}"), request)?;
        self.receive()
    }

    /// Waits for the answer to a request that was sent in another way.
    pub fn receive(&self) -> Result<Answer, Failure> {
        let (mut socket, answer) = (&self.socket, self.sizes.1);
        if self.protocol == Protocol::Udp {
            let mut datagram = vec![0; LARGEST_DATAGRAM];
            let length = socket.read(&mut datagram)?;
            Answer::read(&datagram[..length], answer)
        } else {
            Answer::read(BufReader::new(socket), answer)
        }
    }

    pub fn local(&self) -> SocketAddr {
        self.socket
            .local_addr()
            .ok()
            .and_then(|local| local.as_socket())
            .expect("the flow is bound")
    }

    /// What `getpeername` says.
    pub fn peer(&self) -> SocketAddr {
        self.socket.peer_addr().ok().and_then(|peer| peer.as_socket()).expect("the flow is open")
    }
}

impl Answer {
    /// Reads an echo server's answer that has `padding` bytes after its first line.
    pub fn read(mut from: impl BufRead, padding: usize) -> Result<Self, Failure> {
        let (by, peer) = read_line(&mut from)?;
        read_pattern(from, padding)?;
        Ok(Self { by, peer: peer.parse().map_err(|_| Failure::Corrupt)? })
    }
}
