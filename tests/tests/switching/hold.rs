//! Holds a child process before each `bpf` call that changes something, with a seccomp filter.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};
use nix::poll::{PollFd, PollFlags, poll};

// From `enum bpf_cmd`.
const MAP_UPDATE: u32 = 2;
const PIN: u32 = 6;
const MAP_UPDATE_BATCH: u32 = 26;
pub const LINK_CREATE: u32 = 28;

/// Where the child keeps the filter's listener, for [`Holder::of`] to copy.
const LISTENER: i32 = 200;

fn checked(result: libc::c_long) -> io::Result<i32> {
    i32::try_from(result).ok().filter(|result| *result >= 0).ok_or_else(io::Error::last_os_error)
}

fn filter() -> [sock_filter; 9] {
    let op = |code: u32, k: u32, jt, jf| sock_filter { code: code.try_into().unwrap(), jt, jf, k };
    let load = |offset: usize| op(BPF_LD | BPF_W | BPF_ABS, offset.try_into().unwrap(), 0, 0);
    let skip_if_equal = |value, yes, no| op(BPF_JMP | BPF_JEQ, value, yes, no);
    [
        load(offset_of!(seccomp_data, nr)),
        skip_if_equal(libc::SYS_bpf.try_into().unwrap(), 0, 5),
        load(offset_of!(seccomp_data, args)),
        skip_if_equal(MAP_UPDATE, 4, 0),
        skip_if_equal(PIN, 3, 0),
        skip_if_equal(MAP_UPDATE_BATCH, 2, 0),
        skip_if_equal(LINK_CREATE, 1, 0),
        op(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
        op(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
    ]
}

pub struct Holder(OwnedFd);

impl Holder {
    pub fn prepare(command: &mut Command) {
        let mut filter = filter();
        let install = move || {
            let program = libc::sock_fprog { len: 9, filter: filter.as_mut_ptr() };
            let (mode, flags) =
                (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
            // SAFETY: `program` describes `filter`, and both outlive the call.
            let listener = checked(unsafe {
                libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program)
            })?;
            // SAFETY: the child is about to `exec`, and uses no descriptor of this number.
            checked(unsafe { libc::dup2(listener, LISTENER) }.into()).map(drop)
        };
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(install) };
    }

    /// `child` must have been started from a prepared command.
    pub fn of(child: u32) -> Self {
        // SAFETY: neither call takes an address, and each returns a new descriptor.
        unsafe {
            let owned = |result| OwnedFd::from_raw_fd(checked(result).unwrap());
            let child = owned(libc::syscall(libc::SYS_pidfd_open, child, 0));
            Self(owned(libc::syscall(libc::SYS_pidfd_getfd, child.as_raw_fd(), LISTENER, 0)))
        }
    }

    /// If the child makes a call within a moment, shows `meanwhile` its command and then lets it go.
    pub fn step(&self, meanwhile: impl FnOnce(u32)) {
        let mut waiting = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        poll(&mut waiting, 100_u8).unwrap();
        if !waiting[0].revents().unwrap().contains(PollFlags::POLLIN) {
            return;
        }
        let fd = self.0.as_raw_fd();
        // SAFETY: the structure is plain integers, and is the one that this request fills.
        let call = unsafe {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            checked(libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call).into()).unwrap();
            call
        };
        meanwhile(call.data.args[0].try_into().unwrap());
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().unwrap();
        let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
        // SAFETY: the structure is the one that this request reads.
        checked(unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer) }.into())
            .unwrap();
    }
}
