//! What other owners have put on the hooks that weir uses.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Result;
use aya_obj::generated::bpf_attach_type::{BPF_CGROUP_INET4_CONNECT, BPF_CGROUP_INET6_CONNECT};

use super::clsact::Clsact;
use super::hook::{Side, tcx_type};
use super::pinned::pinned_hooks;
use crate::dataplane::sys::link;

pub struct Survey {
    clsact: Clsact,
    own: BTreeSet<u32>,
}

impl Survey {
    /// The programs that are pinned in `pin_dir` count as weir's.
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let own = pinned_hooks(pin_dir)?.iter().map(|hook| hook.program_id).collect();
        Ok(Self { clsact: Clsact::open()?, own })
    }

    pub fn is_own(&self, program_id: u32) -> bool {
        self.own.contains(&program_id)
    }

    /// How many tcx programs and tc filters others have on a device.
    pub fn at_tc(&mut self, ifindex: u32) -> io::Result<usize> {
        let mut count = 0;
        for side in [Side::Ingress, Side::Egress] {
            count +=
                self.others(ifindex, tcx_type(side))? + self.clsact.count_others(ifindex, side)?;
        }
        Ok(count)
    }

    /// The devices whose `ingress` qdisc keeps weir's filters out; none where the kernel has tcx.
    pub fn blocked_devices(&mut self) -> io::Result<Vec<u32>> {
        const LOOPBACK: u32 = 1;
        match link::query(LOOPBACK, tcx_type(Side::Ingress)) {
            Ok(_) => Ok(Vec::new()),
            Err(_) => self.clsact.ingress_qdiscs(),
        }
    }

    /// How many programs others run when a socket of this cgroup connects.
    pub fn at_connect(&self, cgroup: &Path) -> io::Result<usize> {
        let cgroup = File::open(cgroup)?;
        let hooks = [BPF_CGROUP_INET4_CONNECT, BPF_CGROUP_INET6_CONNECT].into_iter();
        hooks.map(|hook| self.others(cgroup.as_raw_fd().cast_unsigned(), hook as u32)).sum()
    }

    fn others(&self, target: u32, attach_type: u32) -> io::Result<usize> {
        match link::query(target, attach_type) {
            Ok(ids) => Ok(ids.into_iter().filter(|id| !self.is_own(*id)).count()),
            // The kernel has no such hook, or the device has just gone.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENODEV)) => {
                Ok(0)
            }
            Err(error) => Err(error),
        }
    }
}
