//! A blocking netlink socket, for any family.
//!
//! The bindings' own socket hides a message's flags, which tell an interrupted dump and a replaced
//! route.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use netlink_bindings::nlctrl;
use netlink_bindings::traits::{NetlinkRequest, Protocol};
use nix::sys::socket::{NetlinkAddr, bind, setsockopt, sockopt};

use super::error::outcome;
use super::message::{Message, flag};
use super::raw::Raw;

/// The kernel fills at most 32 KiB, unless a single message is longer.
const BUFFER: usize = 64 << 10;

/// It belongs to the network namespace of the thread that opened it.
pub struct Socket {
    inner: netlink_sys::Socket,
    buffer: Vec<u8>,
    sequence: u32,
    /// The generic netlink family that was last asked, and its number.
    family: Option<(&'static [u8], u16)>,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl Socket {
    /// `protocol` is one of `NETLINK_*`.
    pub fn open(protocol: i32) -> io::Result<Self> {
        let inner = netlink_sys::Socket::new(protocol as isize)?;
        inner.set_ext_ack(true)?;
        inner.set_cap_ack(true)?;
        Ok(Self { inner, buffer: Vec::with_capacity(BUFFER), sequence: 0, family: None })
    }

    /// Listens to multicast groups, with a queue of this many bytes.
    pub fn subscribe(&self, groups: &[u32], queue: usize) -> io::Result<()> {
        // Only a privileged process may pass the system's limit.
        setsockopt(&self.inner, sockopt::RcvBufForce, &queue)
            .or_else(|_| setsockopt(&self.inner, sockopt::RcvBuf, &queue))?;
        // The kernel sends no notification to a socket that has no port yet.
        bind(self.inner.as_raw_fd(), &NetlinkAddr::new(0, 0))?;
        groups.iter().try_for_each(|group| self.inner.add_membership(*group))
    }

    pub fn execute(&mut self, request: &impl NetlinkRequest) -> io::Result<()> {
        self.exchange(request, |_| {}).map(drop)
    }

    /// [`Self::exchange`], with each answer decoded.
    pub fn ask<R: NetlinkRequest>(
        &mut self,
        request: &R,
        mut visit: impl FnMut(R::ReplyType<'_>),
    ) -> io::Result<bool> {
        self.exchange(request, |message| visit(R::decode_reply(message.payload)))
    }

    /// Shows `visit` each answer. Returns false if a change interrupted the dump, which may then
    /// have missed something.
    pub fn exchange(
        &mut self,
        request: &impl NetlinkRequest,
        mut visit: impl FnMut(Message<'_>),
    ) -> io::Result<bool> {
        self.converse(&[Raw::of(request)], 0, &mut visit)
    }

    /// Sends requests in one datagram, and returns the first error or else the acknowledgement of
    /// the one at `acknowledged`. A netfilter transaction is sent this way.
    pub fn execute_all(&mut self, requests: &[Raw], acknowledged: usize) -> io::Result<()> {
        self.converse(requests, acknowledged, &mut |_| {}).map(drop)
    }

    /// The number of a generic netlink family. Fails with `NotFound` if the kernel lacks it.
    pub fn resolve(&mut self, name: &'static [u8]) -> io::Result<u16> {
        if self.family.is_none_or(|(known, _)| known != name) {
            let (mut request, mut id) = (nlctrl::Request::new().op_getfamily_do(), None);
            request.encode().push_family_name_bytes(name);
            self.ask(&request, |family| id = family.get_family_id().ok())?;
            self.family = id.map(|id| (name, id));
        }
        Ok(self.family.ok_or(io::ErrorKind::NotFound)?.1)
    }

    fn converse(
        &mut self,
        requests: &[Raw],
        acknowledged: usize,
        visit: &mut dyn FnMut(Message<'_>),
    ) -> io::Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        let (sequence, mut datagram) = (self.sequence, Vec::new());
        for (index, request) in requests.iter().enumerate() {
            let kind = match request.protocol() {
                Protocol::Raw { request_type, .. } => request_type,
                Protocol::Generic(name) => self.resolve(name)?,
            };
            let acknowledge = if index == acknowledged { flag::ACKNOWLEDGE } else { 0 };
            let flags = request.flags() | flag::REQUEST | acknowledge;
            Message { kind, flags, sequence, payload: request.payload() }.append_to(&mut datagram);
        }
        self.inner.send(&datagram, 0)?;

        let mut whole = true;
        loop {
            for message in Message::all_in(self.receive(0)?).filter(|it| it.sequence == sequence) {
                whole &= message.flags & flag::DUMP_INTERRUPTED == 0;
                if matches!(message.kind.into(), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return outcome(message).map(|()| whole);
                }
                visit(message);
            }
        }
    }

    /// Shows `visit` the notifications of one datagram, and returns false if none was waiting.
    /// Fails with `ENOBUFS` if some were lost.
    pub fn notifications(&mut self, visit: impl FnMut(Message<'_>)) -> io::Result<bool> {
        match self.receive(libc::MSG_DONTWAIT) {
            Ok(received) => Message::all_in(received).for_each(visit),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn receive(&mut self, flags: i32) -> io::Result<&[u8]> {
        loop {
            self.buffer.clear();
            match self.inner.recv(&mut self.buffer, flags | libc::MSG_TRUNC) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
                Ok(length) if length == self.buffer.len() => return Ok(&self.buffer),
                Ok(length) => {
                    self.buffer = Vec::with_capacity(length);
                    return Err(io::Error::from_raw_os_error(libc::ENOBUFS));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use netlink_bindings::rt_link::{Ifinfomsg, Request};

    use super::*;
    use crate::netlink::errno;

    #[test]
    fn an_error_keeps_its_number_and_the_kernel_s_explanation() {
        let mut request = Request::new().op_getlink_do(&Ifinfomsg::new());
        request.encode().push_ifname(c"a name that is longer than any device's");
        let error = Socket::open(libc::NETLINK_ROUTE).unwrap().execute(&request).unwrap_err();
        assert_eq!(errno(&error), Some(libc::ERANGE));
        assert!(error.to_string().ends_with("Attribute failed policy validation"), "{error}");
    }

    #[test]
    fn a_missing_generic_family_is_not_found() {
        let mut socket = Socket::open(libc::NETLINK_GENERIC).unwrap();
        assert_eq!(socket.resolve(b"nlctrl").unwrap(), 16);
        assert_eq!(socket.resolve(b"no-such").unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
