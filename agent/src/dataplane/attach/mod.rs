//! Puts programs on hooks. The pins are the only record, so any agent can go on from another's.

mod clsact;
mod hook;
mod pinned;
mod survey;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use aya_obj::generated::{BPF_F_AFTER, BPF_F_BEFORE, XDP_FLAGS_DRV_MODE};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use weir_abi::names::program;

use super::pins::{self, PinDir};
use super::programs::{Program, Programs};
use super::sys::{Kind, link};
use clsact::Clsact;
pub use hook::{Hook, Outcome};
use hook::{Side, open_hook, tcx_type};
pub use pinned::{Mechanism, PinnedHook, Target, detach_all, pinned_hooks, remove_stray_filters};
pub use survey::Survey;

pub struct Attacher<'a> {
    pin_dir: &'a Path,
    programs: &'a Programs,
    clsact: Clsact,
    tcx: bool,
}

impl<'a> Attacher<'a> {
    pub(super) fn new(pins: &'a PinDir, programs: &'a Programs, clsact: bool) -> Result<Self> {
        const LOOPBACK: u32 = 1;
        let tcx = !clsact && link::query(LOOPBACK, tcx_type(Side::Ingress)).is_ok();
        let clsact = Clsact::open().context("cannot open a netlink socket")?;
        Ok(Self { pin_dir: pins.path(), programs, clsact, tcx })
    }

    /// Whether new tc hooks are clsact filters.
    pub fn uses_filters(&self) -> bool {
        !self.tcx
    }

    fn path(&self, target: Target, program: &str) -> PathBuf {
        target.path(self.pin_dir).join(program)
    }

    /// Makes sure that a hook of a device runs this agent's program.
    pub fn ensure(&mut self, ifindex: u32, hook: Hook) -> Result<Outcome> {
        let program = self.programs.get(hook.program())?;
        let path = self.path(Target::Device(ifindex), hook.program());
        let Some(side) = hook.side() else {
            return ensure_xdp(&path, &program, ifindex);
        };
        // A filter stays a filter, since a link beside it would translate twice.
        if self.tcx && !matches!(open_hook(&path), Some((Kind::Program, _))) {
            ensure_tcx(&path, &program, ifindex, side).context("cannot attach at tcx")
        } else {
            self.clsact.ensure(&path, hook.program(), &program, ifindex, side)
        }
    }

    /// Makes sure that the socket programs run in a cgroup, and says whether they did not.
    pub fn ensure_sockets(&mut self, cgroup: &Path) -> Result<bool> {
        let shown = cgroup.display();
        let directory =
            File::open(cgroup).with_context(|| format!("cannot open --cgroup-root {shown}"))?;
        if !statfs(cgroup).is_ok_and(|stat| stat.filesystem_type() == CGROUP2_SUPER_MAGIC) {
            bail!("{shown} is not a cgroup v2 directory: give one as --cgroup-root");
        }
        let (id, fd) = (directory.metadata()?.ino(), directory.as_raw_fd().cast_unsigned());
        let mut changed = false;
        for name in program::SOCKET {
            let (program, path) = (self.programs.get(name)?, self.path(Target::Cgroup, name));
            changed |= ensure_link(&path, &program, id, || {
                link::create(program.as_fd(), fd, program.attach_type, 0)
            })
            .with_context(|| format!("cannot attach {name} to the cgroup {shown}"))?;
        }
        Ok(changed)
    }

    /// Detaches what is pinned for a target, except these programs.
    pub fn retain(&mut self, target: Target, programs: &[&str]) -> Result<()> {
        pinned::detach(&mut self.clsact, self.pin_dir, target, programs).map(drop)
    }

    /// The targets that have pins.
    pub fn targets(&self) -> Result<Vec<Target>> {
        Ok(pinned::targets(self.pin_dir)?)
    }

    fn replaceable(&self) -> Result<Vec<PinnedHook>> {
        let mut hooks = pinned_hooks(self.pin_dir)?;
        hooks.retain(|hook| hook.attached && self.programs.names().any(|own| own == hook.program));
        Ok(hooks)
    }

    /// Verifies what [`Self::replace_pinned`] needs, so that the switch itself is brief.
    pub(super) fn load_pinned(&self) -> Result<()> {
        self.replaceable()?.iter().try_for_each(|hook| self.programs.get(&hook.program).map(drop))
    }

    /// Puts this agent's programs in the place of an earlier one's.
    pub(super) fn replace_pinned(&mut self) -> Result<()> {
        for hook in self.replaceable()? {
            let program = self.programs.get(&hook.program)?;
            let path = self.path(hook.target, &hook.program);
            let replaced = match (open_hook(&path), hook.target, Hook::of_program(&hook.program)) {
                (Some((Kind::Link, link)), ..) => {
                    link::update(link.as_fd(), program.as_fd()).map_err(anyhow::Error::from)
                }
                (_, Target::Device(ifindex), Some(hook)) => self.ensure(ifindex, hook).map(drop),
                _ => Ok(()),
            };
            // Its device may have just gone. If not, the hook is tried again with all the others.
            if let Err(error) = replaced {
                tracing::warn!(pin = %path.display(), "cannot replace a program: {error:#}");
            }
        }
        Ok(())
    }
}

/// Updates the pinned link if it is still on `target`, and otherwise pins a new one.
fn ensure_link(
    path: &Path,
    program: &Program,
    target: u64,
    create: impl FnOnce() -> io::Result<OwnedFd>,
) -> io::Result<bool> {
    if let Some((Kind::Link, link)) = open_hook(path) {
        let info = link::link_info(link.as_fd())?;
        if info.target() == target {
            if info.program_id == program.id {
                return Ok(false);
            }
            if link::update(link.as_fd(), program.as_fd()).is_ok() {
                return Ok(true);
            }
        }
    }
    pins::pin(create()?.as_fd(), path).map(|()| true)
}

fn ensure_tcx(path: &Path, program: &Program, ifindex: u32, side: Side) -> io::Result<Outcome> {
    let end = if side == Side::Ingress { BPF_F_BEFORE } else { BPF_F_AFTER };
    let create = || link::create(program.as_fd(), ifindex, tcx_type(side), end);
    let mut changed = false;
    let mut present = link::query(ifindex, tcx_type(side))?;
    if present.contains(&program.id) && !path.exists() {
        // The kernel detaches a link a moment after its last pin has gone.
        return Err(io::Error::other("its pin was removed"));
    }
    if !present.contains(&program.id) {
        changed = true;
        ensure_link(path, program, ifindex.into(), create)?;
        present = link::query(ifindex, tcx_type(side))?;
    }
    if !present.contains(&program.id) {
        // The link followed an earlier device of this index into another namespace.
        pins::pin(create()?.as_fd(), path)?;
        present.clear();
    }
    if side == Side::Egress {
        present.reverse();
    }
    let outer_programs = present.into_iter().take_while(|id| *id != program.id).collect();
    Ok(Outcome { changed, outer_programs })
}

fn ensure_xdp(path: &Path, program: &Program, ifindex: u32) -> Result<Outcome> {
    let create = || link::create(program.as_fd(), ifindex, program.attach_type, XDP_FLAGS_DRV_MODE);
    let changed =
        ensure_link(path, program, ifindex.into(), create).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::EBUSY | libc::EEXIST) => {
                    anyhow!("another owner's XDP program is on it; leave it out of --xdp")
                }
                Some(libc::EOPNOTSUPP) => {
                    anyhow!("its driver has no native XDP; leave it out of --xdp")
                }
                _ => anyhow!(
                    "its driver refused XDP: {error}; check its MTU and its number of queues"
                ),
            }
        })?;
    Ok(Outcome { changed, outer_programs: Vec::new() })
}
