//! Asks a suspect backend directly.
//!
//! A policy may block the node. So a failed probe counts only if the same probe of another backend of
//! the Service succeeds.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::{TcpSocket, UdpSocket};
use tokio::time::timeout;
use weir_abi::health::Health;
use weir_abi::{BackendId, family, protocol};

use crate::model::ServiceView;

/// Within the second after which TCP would try again.
const PATIENCE: Duration = Duration::from_millis(700);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Verdict {
    Answers,
    Fails,
    Unclear,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Question {
    /// A refused connection is an answer too.
    IsAlive,
    Accepts,
    /// An empty datagram, to which silence is usual.
    TakesDatagrams,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Probe {
    question: Question,
    suspect: SocketAddr,
    control: SocketAddr,
}

impl Probe {
    /// `None` for a port that cannot be asked, and for a lone backend, which is used whatever it answers.
    pub fn of(view: &ServiceView<'_>, subject: &BackendId, record: &Health) -> Option<Self> {
        let question = match subject.protocol {
            0 => Question::IsAlive,
            protocol::TCP => Question::Accepts,
            protocol::UDP => Question::TakesDatagrams,
            _ => return None,
        };
        let suspect = SocketAddr::new(subject.address.into(), record.port);
        Some(Self { question, suspect, control: control(view, suspect, record.protocol)? })
    }

    pub async fn run(self) -> Verdict {
        let verdict = self.question.ask(self.suspect).await;
        if verdict != Verdict::Fails {
            return verdict;
        }
        match (self.question.ask(self.control).await, self.question) {
            (Verdict::Answers, _) | (Verdict::Unclear, Question::TakesDatagrams) => Verdict::Fails,
            _ => Verdict::Unclear,
        }
    }
}

/// Another ready backend of the same port, at random. No policy keeps a node from its own pods, so
/// those are the last choice.
fn control(view: &ServiceView<'_>, suspect: SocketAddr, protocol: u8) -> Option<SocketAddr> {
    let slices = || view.slices.iter().filter(|slice| slice.family == family::of(suspect.ip()));
    let own = slices().filter(|slice| slice.endpoints.iter().any(|it| it.address == suspect.ip()));
    let mut ports = own.flat_map(|slice| &slice.ports);
    // A port of a range is in no slice.
    let named = ports.find(|it| it.port == suspect.port() && it.protocol.number() == protocol);
    let others = slices().flat_map(|slice| {
        let port = named.map_or(Some(suspect.port()), |named| {
            let same = slice
                .ports
                .iter()
                .find(|it| (&it.name, it.protocol) == (&named.name, named.protocol));
            same.map(|it| it.port)
        });
        let ready = slice.endpoints.iter().filter(|it| it.conditions.ready);
        ready.filter_map(move |it| Some((SocketAddr::new(it.address, port?), view.is_here(it))))
    });
    let others = others.filter(|(other, _)| *other != suspect);
    others.min_by_key(|(_, is_here)| (*is_here, fastrand::u32(..))).map(|(other, _)| other)
}

impl Question {
    async fn ask(self, backend: SocketAddr) -> Verdict {
        let outcome = match self {
            Self::TakesDatagrams => timeout(PATIENCE, send(backend)).await,
            Self::IsAlive | Self::Accepts => timeout(PATIENCE, connect(backend)).await,
        };
        match (outcome.map(|sent| sent.map_err(|error| error.kind())), self) {
            (Ok(Ok(())), _) | (Ok(Err(ErrorKind::ConnectionRefused)), Self::IsAlive) => {
                Verdict::Answers
            }
            (Err(_), Self::TakesDatagrams) => Verdict::Unclear,
            (
                Err(_)
                | Ok(Err(
                    ErrorKind::ConnectionRefused
                    | ErrorKind::HostUnreachable
                    | ErrorKind::NetworkUnreachable,
                )),
                _,
            ) => Verdict::Fails,
            // The fault is this node's.
            (Ok(Err(_)), _) => Verdict::Unclear,
        }
    }
}

async fn connect(backend: SocketAddr) -> std::io::Result<()> {
    let socket = if backend.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // It ends with an RST, and leaves nothing in TIME-WAIT.
    socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
    socket.connect(backend).await.map(drop)
}

async fn send(backend: SocketAddr) -> std::io::Result<()> {
    let any: IpAddr =
        if backend.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(backend).await?;
    socket.send(&[]).await?;
    socket.ready(Interest::READABLE | Interest::ERROR).await?;
    socket.take_error()?.map_or(Ok(()), Err)
}
