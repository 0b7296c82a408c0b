//! Makes sockets that belong to a node's cgroup.
//!
//! A socket meets the hooks of the cgroup in which it was made, and a thread cannot change its
//! cgroup. So a small process sits in the node's, makes sockets on request, and passes them over.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};
use socket2::{Domain, Protocol, Socket, Type};

/// A request's domain, type and protocol, or a reply's error number.
type Words = [i32; 3];

pub struct SocketMaker {
    process: Pid,
    channel: Mutex<Socket>,
}

impl SocketMaker {
    pub fn new(cgroup: &Path) -> Self {
        let (ours, theirs) =
            Socket::pair(Domain::UNIX, Type::SEQPACKET, None).expect("a socket pair can be made");
        // SAFETY: the child makes system calls and small allocations, which the C library keeps
        // safe across a fork. It takes no other lock, and never returns.
        match unsafe { fork() }.expect("the process can fork") {
            ForkResult::Child => serve(&theirs),
            ForkResult::Parent { child } => {
                fs::write(cgroup.join("cgroup.procs"), child.to_string())
                    .expect("a process can be moved into the lab's cgroup");
                Self { process: child, channel: Mutex::new(ours) }
            }
        }
    }

    /// Asks for all of them before it waits, so `count` must fit the channel: a hundred do.
    pub fn make(
        &self,
        network: BorrowedFd,
        (domain, kind, protocol): (Domain, Type, Protocol),
        count: usize,
    ) -> io::Result<Vec<Socket>> {
        let channel = self.channel.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..count {
            send(&channel, [domain.into(), kind.into(), protocol.into()], Some(network))?;
        }
        let replies = (0..count).map(|_| receive(&channel)).collect::<io::Result<Vec<_>>>()?;
        let made = |([error, ..], socket): (Words, Option<OwnedFd>)| {
            socket.map(Socket::from).ok_or_else(|| io::Error::from_raw_os_error(error))
        };
        replies.into_iter().map(made).collect()
    }
}

impl Drop for SocketMaker {
    fn drop(&mut self) {
        let _ = kill(self.process, Signal::SIGKILL);
        let _ = waitpid(self.process, None);
    }
}

/// Answers requests until the channel closes, as it does when the parent dies.
fn serve(channel: &Socket) -> ! {
    let kept = channel.as_raw_fd().cast_unsigned();
    // SAFETY: the owners of the other descriptors never run again in this process.
    unsafe {
        libc::syscall(libc::SYS_close_range, 0, kept - 1, 0);
        libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
    }
    while let Ok(([domain, kind, protocol], Some(network))) = receive(channel) {
        let made = setns(network, CloneFlags::CLONE_NEWNET)
            .map_err(io::Error::from)
            .and_then(|()| Socket::new(domain.into(), kind.into(), Some(protocol.into())));
        let error = made.as_ref().err().and_then(io::Error::raw_os_error).unwrap_or(0);
        let _ = send(channel, [error, 0, 0], made.as_ref().ok().map(AsFd::as_fd));
    }
    // SAFETY: ends the process without running what the parent registered.
    unsafe { libc::_exit(0) }
}

fn send(channel: &Socket, words: Words, descriptor: Option<BorrowedFd>) -> io::Result<()> {
    let descriptor = descriptor.map(|descriptor| descriptor.as_raw_fd());
    let rights = [ControlMessage::ScmRights(descriptor.as_slice())];
    let data = [IoSlice::new(bytemuck::bytes_of(&words))];
    sendmsg::<()>(channel.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

fn receive(channel: &Socket) -> io::Result<(Words, Option<OwnedFd>)> {
    let mut words = [libc::EPIPE, 0, 0];
    let mut space = nix::cmsg_space!(i32);
    let mut data = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut words))];
    let message = recvmsg::<()>(
        channel.as_raw_fd(),
        &mut data,
        Some(&mut space),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let descriptor = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::ScmRights(descriptors) => descriptors.first().copied(),
        _ => None,
    });
    // SAFETY: the kernel has just given this process the descriptor.
    Ok((words, descriptor.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })))
}
