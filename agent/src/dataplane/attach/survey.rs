//! What other owners have put on the hooks that weir uses.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use aya_obj::generated::bpf_attach_type::{BPF_CGROUP_INET4_CONNECT, BPF_CGROUP_INET6_CONNECT};
use weir_abi::names::program::DEFERRED;

use super::filters::{self, Parent};
use super::hook::{Side, WAITING_NOTE, has_tcx, tcx_type};
use super::pinned::{Target, pinned_hooks};
use super::qdiscs;
use crate::dataplane::sys::link;
use crate::netlink::Socket;

/// Where weir's tc programs stand among a device's others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Order {
    /// They are not attached until the device's CNI has finished.
    pub waiting: bool,
    /// On either hook, another program runs first, and can end the chain.
    pub others_first: bool,
    /// On egress, another program sees what weir has translated.
    pub others_last: bool,
}

pub struct Survey {
    socket: Socket,
    pin_dir: PathBuf,
    own: BTreeSet<u32>,
}

impl Survey {
    /// The programs that are pinned in `pin_dir` count as weir's.
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let own = pinned_hooks(pin_dir)?.iter().map(|hook| hook.program_id).collect();
        Ok(Self { socket: Socket::open(libc::NETLINK_ROUTE)?, pin_dir: pin_dir.to_owned(), own })
    }

    pub fn is_own(&self, program_id: u32) -> bool {
        self.own.contains(&program_id)
    }

    /// How many tcx programs and tc filters others have on a device.
    pub fn at_tc(&mut self, ifindex: u32) -> io::Result<usize> {
        let mut count = 0;
        for side in [Side::Ingress, Side::Egress] {
            count += self.chain(ifindex, side)?.iter().filter(|is_own| !**is_own).count();
        }
        Ok(count)
    }

    pub(crate) fn order(&mut self, ifindex: u32) -> io::Result<Order> {
        let chains = [self.chain(ifindex, Side::Ingress)?, self.chain(ifindex, Side::Egress)?];
        let queue = filters::list(&mut self.socket, ifindex, Parent::Queue)?;
        let defers = queue.iter().any(|filter| filter.is_named(DEFERRED));
        Ok(Order {
            waiting: Target::Device(ifindex).path(&self.pin_dir).join(WAITING_NOTE).exists(),
            others_first: chains.iter().any(|chain| chain.contains(&true) && !chain[0]),
            others_last: !defers && chains[1].contains(&true) && chains[1].last() == Some(&false),
        })
    }

    /// For each program and filter on a hook, in the order in which they run, whether it is weir's.
    fn chain(&mut self, ifindex: u32, side: Side) -> io::Result<Vec<bool>> {
        let filters = filters::list(&mut self.socket, ifindex, Parent::Hook(side))?;
        let programs = attached(ifindex, tcx_type(side))?.into_iter().map(|id| self.is_own(id));
        Ok(programs.chain(filters.iter().map(|it| !it.is_foreign())).collect())
    }

    /// The devices whose `ingress` qdisc leaves no egress hook; none where the kernel has tcx.
    pub fn blocked_devices(&mut self) -> io::Result<Vec<u32>> {
        if has_tcx() { Ok(Vec::new()) } else { qdiscs::with_ingress_qdisc(&mut self.socket) }
    }

    /// How many programs others run when a socket of this cgroup connects.
    pub fn at_connect(&self, cgroup: &Path) -> io::Result<usize> {
        let cgroup = File::open(cgroup)?;
        let hooks = [BPF_CGROUP_INET4_CONNECT, BPF_CGROUP_INET6_CONNECT].into_iter();
        hooks.map(|hook| self.others(cgroup.as_raw_fd().cast_unsigned(), hook as u32)).sum()
    }

    fn others(&self, target: u32, attach_type: u32) -> io::Result<usize> {
        Ok(attached(target, attach_type)?.into_iter().filter(|id| !self.is_own(*id)).count())
    }
}

fn attached(target: u32, attach_type: u32) -> io::Result<Vec<u32>> {
    link::query(target, attach_type).or_else(|error| match error.raw_os_error() {
        // The kernel has no such hook, or the device has just gone.
        Some(libc::EINVAL | libc::ENODEV) => Ok(Vec::new()),
        _ => Err(error),
    })
}
