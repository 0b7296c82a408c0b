//! A blocking netlink socket, for any family.
//!
//! Messages are read in place and only the attributes asked for are decoded, so one that a newer
//! kernel has added or widened cannot hide a device.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, send,
    setsockopt, socket, sockopt,
};

/// The `NLM_F_*` flags.
pub mod flag {
    pub(super) const REQUEST: u16 = 0x1;
    pub(super) const ACKNOWLEDGE: u16 = 0x4;
    pub(super) const DUMP_INTERRUPTED: u16 = 0x10;
    pub const REPLACE: u16 = 0x100;
    pub const EXCLUSIVE: u16 = 0x200;
    pub const DUMP: u16 = 0x300;
    pub const CREATE: u16 = 0x400;
}

const ERROR: u16 = 2;
const DONE: u16 = 3;
const NESTED: u16 = 0x8000;
const KIND_MASK: u16 = 0x3fff;
const ALIGNMENT: usize = 4;
/// The kernel fills at most 32 KiB, unless a single message is longer.
const BUFFER: usize = 64 << 10;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// Reads a `T` from the start of `bytes`.
pub fn read<T: Pod>(bytes: &[u8]) -> Option<T> {
    bytes.get(..size_of::<T>()).map(pod_read_unaligned)
}

/// What follows an item of this length.
pub fn after(bytes: &[u8], length: usize) -> &[u8] {
    bytes.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default()
}

pub struct Request(Vec<u8>);

impl Request {
    pub fn new(kind: u16, flags: u16, header: &impl Pod) -> Self {
        let flags = flags | flag::REQUEST | flag::ACKNOWLEDGE;
        let mut bytes = bytes_of(&Header { kind, flags, ..Header::zeroed() }).to_vec();
        bytes.extend(bytes_of(header));
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        Self(bytes)
    }

    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(4 + value.len()).expect("attributes are short");
        self.0.extend(bytes_of(&[length, kind]));
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub fn value(self, kind: u16, value: &impl Pod) -> Self {
        self.bytes(kind, bytes_of(value))
    }

    pub fn text(self, kind: u16, text: &str) -> Self {
        self.bytes(kind, &[text.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.bytes(kind | NESTED, &fill(Self(Vec::new())).0)
    }

    /// Repeats those of `kinds` that `source` has.
    pub fn copy(self, source: Attributes<'_>, kinds: &[u16]) -> Self {
        let wanted = source.all().filter(|(kind, _)| kinds.contains(kind));
        wanted.fold(self, |request, (kind, value)| request.bytes(kind, value))
    }

    fn seal(mut self, sequence: u32, acknowledge: bool) -> Vec<u8> {
        let length = u32::try_from(self.0.len()).expect("requests are short");
        let mut header = Header { length, sequence, ..read(&self.0).unwrap_or(Header::zeroed()) };
        if !acknowledge {
            header.flags &= !flag::ACKNOWLEDGE;
        }
        self.0[..size_of::<Header>()].copy_from_slice(bytes_of(&header));
        self.0
    }
}

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    sequence: u32,
    payload: &'a [u8],
}

impl<'a> Message<'a> {
    /// The family's header, and the attributes after it.
    pub fn split<H: Pod>(&self) -> Option<(H, Attributes<'a>)> {
        Some((read(self.payload)?, Attributes(after(self.payload, size_of::<H>()))))
    }
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let Header { length, kind, flags, sequence, .. } = read(bytes)?;
        let payload = bytes.get(size_of::<Header>()..length as usize)?;
        bytes = after(bytes, length as usize);
        Some(Message { kind, flags, sequence, payload })
    })
}

#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut bytes = self.0;
        std::iter::from_fn(move || {
            let [length, kind] = read::<[u16; 2]>(bytes)?;
            let value = bytes.get(4..length.into())?;
            bytes = after(bytes, length.into());
            Some((kind & KIND_MASK, value))
        })
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.all().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    pub fn get<T: Pod>(self, kind: u16) -> Option<T> {
        self.bytes(kind).filter(|value| value.len() == size_of::<T>()).map(pod_read_unaligned)
    }

    pub fn text(self, kind: u16) -> Option<String> {
        let text = self.bytes(kind)?.split(|byte| *byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    pub fn address(self, kind: u16) -> Option<IpAddr> {
        let v4 = self.get::<[u8; 4]>(kind).map(IpAddr::from);
        v4.or_else(|| self.get::<[u8; 16]>(kind).map(IpAddr::from))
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
pub struct Socket {
    fd: OwnedFd,
    buffer: Vec<u8>,
    sequence: u32,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Socket {
    pub fn open(protocol: SockProtocol) -> io::Result<Self> {
        let fd = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
        Ok(Self { fd, buffer: vec![0; BUFFER], sequence: 0 })
    }

    /// Listens to multicast groups, numbered from 1 to 32, with a queue of this many bytes.
    pub fn subscribe(&self, groups: &[u32], queue: usize) -> io::Result<()> {
        // Only a privileged process may pass the system's limit.
        setsockopt(&self.fd, sockopt::RcvBufForce, &queue)
            .or_else(|_| setsockopt(&self.fd, sockopt::RcvBuf, &queue))?;
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        Ok(bind(self.fd.as_raw_fd(), &NetlinkAddr::new(0, mask))?)
    }

    pub fn execute(&mut self, request: Request) -> io::Result<()> {
        self.exchange(request, |_| {}).map(drop)
    }

    /// Shows `visit` each answer. Returns false if a change disturbed the dump, which may then have
    /// missed something.
    pub fn exchange(
        &mut self,
        request: Request,
        visit: impl FnMut(Message<'_>),
    ) -> io::Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        self.converse(&request.seal(self.sequence, true), visit)
    }

    /// Sends requests in one datagram, and returns the first error or else the acknowledgement of
    /// the one at `acknowledged`. A netfilter transaction is sent this way.
    pub fn execute_all(&mut self, requests: Vec<Request>, acknowledged: usize) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let datagram: Vec<u8> = (requests.into_iter().enumerate())
            .flat_map(|(index, request)| request.seal(self.sequence, index == acknowledged))
            .collect();
        self.converse(&datagram, |_| {}).map(drop)
    }

    fn converse(
        &mut self,
        datagram: &[u8],
        mut visit: impl FnMut(Message<'_>),
    ) -> io::Result<bool> {
        let sequence = self.sequence;
        send(self.fd.as_raw_fd(), datagram, MsgFlags::empty())?;

        let mut whole = true;
        loop {
            let received = self.receive(MsgFlags::empty())?;
            for message in messages(received).filter(|message| message.sequence == sequence) {
                whole &= message.flags & flag::DUMP_INTERRUPTED == 0;
                if !matches!(message.kind, ERROR | DONE) {
                    visit(message);
                    continue;
                }
                return match read::<i32>(message.payload).unwrap_or(0) {
                    0.. => Ok(whole),
                    code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                };
            }
        }
    }

    /// Shows `visit` the notifications of one datagram, and returns false if none was waiting.
    /// Fails with `ENOBUFS` if some were lost.
    pub fn notifications(&mut self, visit: impl FnMut(Message<'_>)) -> io::Result<bool> {
        match self.receive(MsgFlags::MSG_DONTWAIT) {
            Ok(received) => messages(received).for_each(visit),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn receive(&mut self, flags: MsgFlags) -> io::Result<&[u8]> {
        loop {
            match recv(self.fd.as_raw_fd(), &mut self.buffer, flags | MsgFlags::MSG_TRUNC) {
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
                Ok(length) if length <= self.buffer.len() => return Ok(&self.buffer[..length]),
                Ok(length) => {
                    self.buffer.resize(length, 0);
                    return Err(Errno::ENOBUFS.into());
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_what_it_writes() {
        let request = Request(Vec::new())
            .text(1, "veth")
            .nested(2, |inner| inner.value(7, &9_u32))
            .bytes(3, &[10, 0, 0, 1]);
        let attributes = Attributes(&request.0);
        assert_eq!(attributes.text(1).as_deref(), Some("veth"));
        assert_eq!(attributes.nested(2).and_then(|inner| inner.get(7)), Some(9_u32));
        assert_eq!(attributes.address(3), Some([10, 0, 0, 1].into()));
        assert_eq!(attributes.get::<u64>(3), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_come_to_an_end(bytes in prop::collection::vec(prop_oneof![Just(0_u8), 0..40_u8], 0..200)) {
            prop_assert!(Attributes(&bytes).all().count() <= bytes.len() / 4);
            prop_assert!(messages(&bytes).count() <= bytes.len() / 16);
        }
    }
}
