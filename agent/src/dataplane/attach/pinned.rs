//! Hooks as the pins tell of them, whichever agent made them.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::net::if_::if_nameindex;

use super::clsact::{Clsact, QDISC_NOTE};
use super::hook::{Hook, open_hook};
use crate::dataplane::pins;
use crate::dataplane::sys::{Kind, link, load};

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
    /// A filter on a clsact qdisc.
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
    let mut clsact = Clsact::open().with_context(context)?;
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
                    let attached = clsact.has(ifindex, &program).with_context(context)?;
                    (Mechanism::Clsact, id, attached)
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
    clsact: &mut Clsact,
    pin_dir: &Path,
    target: Target,
    kept: &[&str],
) -> Result<usize> {
    let directory = target.path(pin_dir);
    let context = || format!("cannot detach what is pinned in {}", directory.display());
    let mut pinned = pins::children(&directory).with_context(context)?;
    pinned.retain(|(name, _)| name != QDISC_NOTE && !kept.contains(&name.as_str()));
    // What translates requests goes before what translates their replies.
    pinned.sort_by_key(|(name, _)| matches!(Hook::of_program(name), Some(Hook::Egress { .. })));
    for (name, path) in &pinned {
        match (open_hook(path), target) {
            (Some((Kind::Link, fd)), _) => link::detach(fd.as_fd()).with_context(context)?,
            (Some((Kind::Program, _)), Target::Device(ifindex)) => {
                clsact.remove(ifindex, name).with_context(context)?;
            }
            _ => {}
        }
        pins::remove(path).with_context(context)?;
    }
    if kept.is_empty() {
        if let (Target::Device(ifindex), true) = (target, directory.join(QDISC_NOTE).exists()) {
            clsact.remove_idle_qdisc(ifindex).with_context(context)?;
        }
        pins::remove(&directory).with_context(context)?;
    }
    Ok(pinned.len())
}

/// Removes the filters whose pins are lost, which nothing else would, and returns how many.
pub fn remove_stray_filters() -> Result<usize> {
    let mut clsact = Clsact::open().context("cannot open a netlink socket")?;
    let mut removed = 0;
    for link in &if_nameindex().context("cannot list the devices")? {
        for program in Hook::ALL.iter().filter(|hook| hook.side().is_some()) {
            let found = clsact.remove(link.index(), program.program());
            removed += usize::from(found.context("cannot remove a tc filter")?);
        }
    }
    Ok(removed)
}

/// Detaches and unpins every hook, and returns how many.
pub fn detach_all(pin_dir: &Path) -> Result<usize> {
    let mut clsact = Clsact::open().context("cannot open a netlink socket")?;
    let targets = targets(pin_dir).context("cannot list the hooks")?;
    targets.into_iter().map(|target| detach(&mut clsact, pin_dir, target, &[])).sum()
}
