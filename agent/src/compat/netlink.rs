//! `weir::host::netlink`, over the agent's own socket.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use netlink_bindings::utils::{IterableChunks, find_attr, nla_align_up, parse_ip};
use nix::sys::socket::SockProtocol;

use crate::netlink::{self, Raw};

/// The `NLM_F_*` flags.
pub mod flag {
    pub use crate::netlink::flag::{DUMP, REPLACE};
    pub const EXCLUSIVE: u16 = 0x200;
    pub const CREATE: u16 = 0x400;
}

/// Reads a `T` from the start of `bytes`.
pub fn read<T: Pod>(bytes: &[u8]) -> Option<T> {
    bytes.get(..size_of::<T>()).map(pod_read_unaligned)
}

/// What follows an item of this length.
pub fn after(bytes: &[u8], length: usize) -> &[u8] {
    bytes.get(nla_align_up(length)..).unwrap_or_default()
}

pub struct Request(Raw);

impl Request {
    pub fn new(kind: u16, flags: u16, header: &impl Pod) -> Self {
        // The socket that sends it decides the protocol.
        Self(Raw::new(libc::NETLINK_ROUTE, kind, flags, bytes_of(header)))
    }

    pub fn bytes(self, kind: u16, value: &[u8]) -> Self {
        Self(self.0.attribute(kind, value))
    }

    pub fn value(self, kind: u16, value: &impl Pod) -> Self {
        self.bytes(kind, bytes_of(value))
    }

    pub fn text(self, kind: u16, text: &str) -> Self {
        self.bytes(kind, &[text.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        Self(self.0.nested(kind, |inner| fill(Self(inner)).0))
    }

    /// Repeats those of `kinds` that `source` has.
    pub fn copy(self, source: Attributes<'_>, kinds: &[u16]) -> Self {
        Self(self.0.copy(source.0, kinds))
    }
}

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    payload: &'a [u8],
}

impl<'a> Message<'a> {
    fn of(netlink::Message { kind, flags, payload, .. }: netlink::Message<'a>) -> Self {
        Self { kind, flags, payload }
    }

    /// The family's header, and the attributes after it.
    pub fn split<H: Pod>(&self) -> Option<(H, Attributes<'a>)> {
        Some((read(self.payload)?, Attributes(after(self.payload, size_of::<H>()))))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        IterableChunks::new(self.0).map(|(header, value)| (header.r#type, value))
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        find_attr(self.0, kind)
    }

    pub fn get<T: Pod>(self, kind: u16) -> Option<T> {
        bytemuck::try_pod_read_unaligned(self.bytes(kind)?).ok()
    }

    pub fn text(self, kind: u16) -> Option<String> {
        let text = self.bytes(kind)?.split(|byte| *byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    pub fn address(self, kind: u16) -> Option<IpAddr> {
        parse_ip(self.bytes(kind)?)
    }

    pub fn nested(self, kind: u16) -> Option<Self> {
        self.bytes(kind).map(Self)
    }

    /// Follows a path of nested attributes.
    pub fn within(self, path: &[u16]) -> Option<Self> {
        path.iter().try_fold(self, |outer, &kind| outer.nested(kind))
    }
}

/// It belongs to the network namespace of the thread that opened it.
pub struct Socket(netlink::Socket);

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Socket {
    pub fn open(protocol: SockProtocol) -> io::Result<Self> {
        netlink::Socket::open(protocol as i32).map(Self)
    }

    /// Listens to multicast groups, with a queue of this many bytes.
    pub fn subscribe(&self, groups: &[u32], queue: usize) -> io::Result<()> {
        self.0.subscribe(groups, queue)
    }

    pub fn execute(&mut self, request: Request) -> io::Result<()> {
        self.exchange(request, |_| {}).map(drop)
    }

    /// Shows `visit` each answer. Returns false if a change interrupted the dump.
    pub fn exchange(
        &mut self,
        Request(request): Request,
        mut visit: impl FnMut(Message<'_>),
    ) -> io::Result<bool> {
        self.0.exchange(&request, |message| visit(Message::of(message))).map_err(bare)
    }

    /// Sends requests in one datagram, and returns the first error or else the acknowledgement of
    /// the one at `acknowledged`.
    pub fn execute_all(&mut self, requests: Vec<Request>, acknowledged: usize) -> io::Result<()> {
        let requests: Vec<_> = requests.into_iter().map(|request| request.0).collect();
        self.0.execute_all(&requests, acknowledged).map_err(bare)
    }

    /// Shows `visit` the notifications of one datagram, and returns false if none was waiting.
    /// Fails with `ENOBUFS` if some were lost.
    pub fn notifications(&mut self, mut visit: impl FnMut(Message<'_>)) -> io::Result<bool> {
        self.0.notifications(|message| visit(Message::of(message)))
    }
}

/// Callers tell errors apart with `raw_os_error`.
fn bare(error: io::Error) -> io::Error {
    netlink::errno(&error).map_or(error, io::Error::from_raw_os_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asks_for_a_device_by_name() {
        let mut socket = Socket::open(SockProtocol::NetlinkRoute).unwrap();
        let ask =
            |name| Request::new(libc::RTM_GETLINK, 0, &[0_u8; 16]).text(libc::IFLA_IFNAME, name);
        let mut name = None;
        let whole = socket.exchange(ask("lo"), |message| {
            name = message.split::<[u8; 16]>().and_then(|(_, link)| link.text(libc::IFLA_IFNAME));
        });
        assert_eq!((whole.unwrap(), name.as_deref()), (true, Some("lo")));
        let refused = socket.execute(ask("a name that is longer than any device's"));
        assert_eq!(refused.unwrap_err().raw_os_error(), Some(libc::ERANGE));
    }
}
