//! The socket from which hellos are sent. Another node's programs answer them, not its agent.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use weir_abi::family;
use weir_abi::tunnel::{Envelope, Header, PORT, Peer, Settings, kind};

use super::peers::Hello;

pub(super) struct Greeter {
    socket: UdpSocket,
    has_ipv6: bool,
}

impl Greeter {
    /// On the tunnel's own port, where the kernel also learns the MTUs of the tunnel's paths.
    pub fn bind(has_ipv6: bool) -> io::Result<Self> {
        let any =
            if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let address = SocketAddr::new(any, PORT);
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        if has_ipv6 {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        Ok(Self { socket: UdpSocket::from_std(socket.into())?, has_ipv6 })
    }

    /// One that cannot be sent counts as unanswered.
    pub fn send(&self, Hello { peer, to, nonce }: Hello, settings: &Settings) {
        let mut envelope = Envelope::default();
        let (node, floor) = (peer.node.to_be(), nonce);
        envelope.header = Header { kind: kind::HELLO, node, floor, ..Header::default() };
        envelope.header.mark(family::of(to));
        envelope.header.tag = envelope.tag(settings.sending_key());
        let to = if self.has_ipv6 {
            Ipv6Addr::from(weir_abi::Address::from(to).octets).into()
        } else {
            to
        };
        let bytes = envelope.header.payload();
        let _ =
            socket2::SockRef::from(&self.socket).send_to(bytes, &SocketAddr::new(to, PORT).into());
    }

    /// Waits for a datagram. If it is an answer, says whose, and to which hello. Safe to cancel.
    pub async fn receive(&self, settings: &Settings) -> Option<(Peer, u32)> {
        let mut envelope = Envelope::default();
        self.socket.recv(envelope.header.payload()).await.ok()?;
        let header = &envelope.header;
        let peer = Peer { node: u32::from_be(header.node), family: header.family().into() };
        (header.kind == kind::WELCOME && settings.accepts(&envelope))
            .then_some((peer, header.floor))
    }
}
