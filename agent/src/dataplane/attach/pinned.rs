//! Hooks as the pins tell of them, whichever agent made them.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::net::if_::if_nameindex;
use weir_abi::names::program::{DEFERRED, EGRESS};

use super::filters::{self, Parent};
use super::hook::{Hook, QDISC_NOTE, Side, WAITING_NOTE, open_hook};
use super::qdiscs;
use crate::dataplane::pins;
use crate::dataplane::sys::{Kind, link, load};
use crate::netlink::Socket;

/// What a program is attached to.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Target {
    Cgroup,
    /// By its index.
    Device(u32),
}

impl Target {
    pub(super) fn path(self, pin_dir: &Path) -> PathBuf {
        pins::hooks_path(pin_dir).join(match self {
            Self::Cgroup => "cgroup".to_owned(),
            Self::Device(ifindex) => ifindex.to_string(),
        })
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Mechanism {
    /// A tcx, XDP or cgroup link.
    Link,
    /// A filter, on a clsact qdisc or another.
    Clsact,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct PinnedHook {
    pub target: Target,
    /// One of [`weir_abi::names::program`], unless another release pinned it.
    pub program: String,
    pub program_id: u32,
    pub mechanism: Mechanism,
    /// False if something has detached it, or its device is gone.
    pub attached: bool,
}

pub(super) fn targets(pin_dir: &Path) -> io::Result<Vec<Target>> {
    let parse = |(name, _): (String, PathBuf)| match name.as_str() {
        "cgroup" => Some(Target::Cgroup),
        index => index.parse().ok().map(Target::Device),
    };
    let directories = pins::children(&pins::hooks_path(pin_dir))?;
    let mut targets: Vec<_> = directories.into_iter().filter_map(parse).collect();
    targets.sort();
    Ok(targets)
}

/// Needs no lock and no agent. Call it in the node's network namespace.
pub fn pinned_hooks(pin_dir: &Path) -> Result<Vec<PinnedHook>> {
    let context = || format!("cannot read the hooks in {}", pin_dir.display());
    let mut socket = Socket::open(libc::NETLINK_ROUTE).with_context(context)?;
    let mut hooks = Vec::new();
    for target in targets(pin_dir).with_context(context)? {
        for (program, path) in pins::children(&target.path(pin_dir)).with_context(context)? {
            let (mechanism, program_id, attached) = match (open_hook(&path), target) {
                (Some((Kind::Link, fd)), _) => {
                    let info = link::link_info(fd.as_fd()).with_context(context)?;
                    (Mechanism::Link, info.program_id, info.target() != 0)
                }
                (Some((Kind::Program, fd)), Target::Device(ifindex)) => {
                    let id = load::program_info(fd.as_fd()).with_context(context)?.id;
                    let found = filters::find(&mut socket, ifindex, &program);
                    (Mechanism::Clsact, id, !found.with_context(context)?.is_empty())
                }
                _ => continue,
            };
            hooks.push(PinnedHook { target, program, program_id, mechanism, attached });
        }
    }
    Ok(hooks)
}

/// Detaches and unpins all of a target's programs except `kept`, and returns how many.
pub(super) fn detach(
    socket: &mut Socket,
    pin_dir: &Path,
    target: Target,
    kept: &[&str],
) -> Result<usize> {
    let directory = target.path(pin_dir);
    let context = || format!("cannot detach what is pinned in {}", directory.display());
    let mut pinned = pins::children(&directory).with_context(context)?;
    let is_kept = |name: &str| kept.contains(&if name == DEFERRED { EGRESS } else { name });
    pinned.retain(|(name, _)| name != QDISC_NOTE && name != WAITING_NOTE && !is_kept(name));
    // What translates requests goes before what translates their replies.
    pinned.sort_by_key(|(name, _)| {
        (name == DEFERRED, matches!(Hook::of_program(name), Some(Hook::Egress { .. })))
    });
    for (name, path) in &pinned {
        match (open_hook(path), target) {
            (Some((Kind::Link, fd)), _) => link::detach(fd.as_fd()).with_context(context)?,
            (_, Target::Device(ifindex)) if name == DEFERRED => {
                qdiscs::remove_queue(socket, ifindex).with_context(context)?;
            }
            (Some((Kind::Program, _)), Target::Device(ifindex)) => {
                filters::remove(socket, ifindex, name).with_context(context)?;
            }
            _ => {}
        }
        pins::remove(path).with_context(context)?;
    }
    if kept.is_empty() {
        if let (Target::Device(ifindex), true) = (target, directory.join(QDISC_NOTE).exists()) {
            remove_idle_clsact(socket, ifindex).with_context(context)?;
        }
        pins::remove(&directory).with_context(context)?;
    }
    Ok(pinned.len())
}

/// Leaves the qdisc if another owner has put a filter on it.
fn remove_idle_clsact(socket: &mut Socket, ifindex: u32) -> io::Result<()> {
    for side in [Side::Ingress, Side::Egress] {
        if !filters::list(socket, ifindex, Parent::Hook(side))?.is_empty() {
            return Ok(());
        }
    }
    qdiscs::remove_clsact(socket, ifindex)
}

/// Removes the filters and queues whose pins are lost, which nothing else would. Returns how many.
pub fn remove_stray_filters() -> Result<usize> {
    let mut socket = Socket::open(libc::NETLINK_ROUTE).context("cannot open a netlink socket")?;
    let mut removed = 0;
    for link in &if_nameindex().context("cannot list the devices")? {
        for program in Hook::ALL.iter().filter(|hook| hook.side().is_some()) {
            let found = filters::remove(&mut socket, link.index(), program.program());
            removed += usize::from(found.context("cannot remove a tc filter")?);
        }
    }
    for ifindex in qdiscs::with_queue(&mut socket).context("cannot list the qdiscs")? {
        qdiscs::remove_queue(&mut socket, ifindex).context("cannot remove a qdisc")?;
        removed += 1;
    }
    Ok(removed)
}

/// Detaches and unpins every hook, and returns how many.
pub fn detach_all(pin_dir: &Path) -> Result<usize> {
    let mut socket = Socket::open(libc::NETLINK_ROUTE).context("cannot open a netlink socket")?;
    let targets = targets(pin_dir).context("cannot list the hooks")?;
    targets.into_iter().map(|target| detach(&mut socket, pin_dir, target, &[])).sum()
}
