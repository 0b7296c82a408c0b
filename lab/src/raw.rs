//! Packets that no ordinary socket would send, and a look at what is on the wire.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use socket2::{Domain, Protocol, Socket, Type};

use crate::{Host, scaled};

/// Sends whole IP packets to one address, along the host's routes.
pub struct Sender {
    socket: Socket,
    destination: SocketAddr,
}

impl Sender {
    pub fn new(host: &Host, destination: IpAddr) -> Self {
        let destination = SocketAddr::new(destination, 0);
        let socket =
            host.socket(Domain::for_address(destination), Type::RAW, libc::IPPROTO_RAW.into());
        Self { socket: socket.expect("root can open a raw socket"), destination }
    }

    #[track_caller]
    pub fn send(&self, packet: &[u8]) {
        self.socket.send_to(packet, &self.destination.into()).expect("the packet can be sent");
    }
}

/// A socket for all that crosses a device: whole frames if `kind` is `RAW`, else IP packets.
pub fn packet_socket(host: &Host, device: &str, kind: Type) -> Socket {
    let index = host.enter(|| nix::net::if_::if_nametoindex(device)).expect("the device exists");
    let every_protocol = u16::try_from(libc::ETH_P_ALL).expect("it is 3").to_be();
    let socket = host
        .socket(Domain::PACKET, kind, Protocol::from(0))
        .expect("root can open a packet socket");
    let mut storage = socket2::SockAddrStorage::zeroed();
    let length = storage.size_of();
    // SAFETY: `sockaddr_ll` is a socket address, valid when zeroed, and fits the storage.
    let address = unsafe {
        let link = storage.view_as::<libc::sockaddr_ll>();
        link.sll_family = libc::AF_PACKET.try_into().expect("it is 17");
        link.sll_protocol = every_protocol;
        link.sll_ifindex = index.cast_signed();
        socket2::SockAddr::new(storage, length)
    };
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(16 << 20))
        .expect("root can size a buffer");
    socket.bind(&address).expect("a packet socket binds to a device");
    socket
}

/// Collects the packets that cross one device, in both directions, from their IP header on.
pub struct Capture {
    socket: Socket,
}

impl Capture {
    pub fn new(host: &Host, device: &str) -> Self {
        Self { socket: packet_socket(host, device, Type::DGRAM) }
    }

    /// Waits for the first packet of which `select` makes something.
    #[track_caller]
    pub fn expect<T>(&self, what: &str, select: impl FnMut(&[u8]) -> Option<T>) -> T {
        let Some(found) = self.find(Duration::from_secs(10), select) else {
            panic!("never saw {what}");
        };
        found
    }

    pub fn find<T>(
        &self,
        limit: Duration,
        mut select: impl FnMut(&[u8]) -> Option<T>,
    ) -> Option<T> {
        let deadline = Instant::now() + scaled(limit);
        let mut buffer = vec![0; 1 << 17];
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            // What is already queued is read even after the deadline; zero would wait for ever.
            self.socket.set_read_timeout(Some(left.max(Duration::from_micros(1)))).ok()?;
            let length = (&self.socket).read(&mut buffer).ok()?;
            if let Some(found) = select(&buffer[..length]) {
                return Some(found);
            }
        }
    }
}
