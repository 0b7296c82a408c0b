//! Puts programs on hooks. The pins are the only record, so any agent can go on from another's.

mod clsact;
mod filters;
mod hook;
mod links;
mod pinned;
mod qdiscs;
mod survey;
mod tc;

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use weir_abi::names::program;

use super::pins::{self, PinDir};
use super::programs::Programs;
use super::sys::{Kind, link};
pub use hook::{Hook, Outcome};
use hook::{Side, WAITING_NOTE, open_hook};
pub use pinned::{Mechanism, PinnedHook, Target, detach_all, pinned_hooks, remove_stray_filters};
pub use survey::{Order, Survey};
pub use tc::{Placement, Site};
use tc::{Request, Tc};

pub struct Attacher<'a> {
    pin_dir: &'a Path,
    programs: &'a Programs,
    tc: Tc<'a>,
}

impl<'a> Attacher<'a> {
    pub(super) fn new(pins: &'a PinDir, programs: &'a Programs, clsact: bool) -> Result<Self> {
        let tc = Tc::open(programs, clsact).context("cannot open a netlink socket")?;
        Ok(Self { pin_dir: pins.path(), programs, tc })
    }

    /// Whether new tc hooks are clsact filters.
    pub fn uses_filters(&self) -> bool {
        !self.tc.uses_tcx
    }

    fn path(&self, target: Target, program: &str) -> PathBuf {
        target.path(self.pin_dir).join(program)
    }

    /// Makes sure that a hook of a device runs this agent's program.
    pub fn ensure(&mut self, ifindex: u32, hook: Hook) -> Result<Outcome> {
        match self.place(ifindex, hook, Site::Uplink)? {
            Placement::Attached { outcome, .. } => Ok(outcome),
            Placement::Waiting => bail!("it has no qdisc yet"),
        }
    }

    /// [`Self::ensure`], for a device whose role is known.
    pub(crate) fn place(&mut self, ifindex: u32, hook: Hook, site: Site) -> Result<Placement> {
        let name = hook.program();
        let (program, pin) = (self.programs.get(name)?, self.path(Target::Device(ifindex), name));
        match hook.side() {
            Some(at) => self.tc.ensure(Request { ifindex, side: at, name, pin: &pin, site }),
            None => links::ensure_xdp(&pin, &program, ifindex).map(Placement::from),
        }
    }

    /// Whether another owner has a program or filter beside `hook`, which is at ingress.
    pub(crate) fn is_ingress_shared(&mut self, ifindex: u32, hook: Hook) -> Result<bool> {
        self.is_shared(ifindex, Side::Ingress, hook.program())
    }

    /// Whether another owner has a program, filter or qdisc on an Ethernet device.
    pub(crate) fn is_busy(&mut self, ifindex: u32) -> Result<bool> {
        Ok(self.is_shared(ifindex, Side::Ingress, program::INGRESS)?
            || self.is_shared(ifindex, Side::Egress, program::EGRESS)?
            || qdiscs::has_root(&mut self.tc.clsact.socket, ifindex)?)
    }

    fn is_shared(&mut self, ifindex: u32, side: Side, name: &str) -> Result<bool> {
        let pin = self.path(Target::Device(ifindex), name);
        self.tc.is_shared(Request { ifindex, side, name, pin: &pin, site: Site::default() })
    }

    /// Tells `weir status` whether a device's hooks wait for its CNI.
    pub(crate) fn note_waiting(&self, ifindex: u32, waiting: bool) -> Result<()> {
        let note = self.path(Target::Device(ifindex), WAITING_NOTE);
        let noted = if waiting { std::fs::create_dir_all(&note) } else { pins::remove(&note) };
        noted.with_context(|| format!("cannot write {}", note.display()))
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
            changed |= links::ensure(&path, &program, id, || {
                link::create(program.as_fd(), fd, program.attach_type, 0)
            })
            .with_context(|| format!("cannot attach {name} to the cgroup {shown}"))?;
        }
        Ok(changed)
    }

    /// Detaches what is pinned for a target, except these programs.
    pub fn retain(&mut self, target: Target, programs: &[&str]) -> Result<()> {
        pinned::detach(&mut self.tc.clsact.socket, self.pin_dir, target, programs).map(drop)
    }

    /// The targets that have pins.
    pub fn targets(&self) -> Result<Vec<Target>> {
        Ok(pinned::targets(self.pin_dir)?)
    }

    /// Each pinned hook, with the program of this agent's that it should run.
    fn replacements(&self) -> Result<Vec<(PinnedHook, String)>> {
        let mut hooks = pinned_hooks(self.pin_dir)?;
        hooks.retain(|hook| hook.attached && self.programs.names().any(|own| own == hook.program));
        let deferring = hooks.iter().filter(|hook| hook.program == program::DEFERRED);
        let deferring: Vec<_> = deferring.map(|hook| hook.target).collect();
        let replacement = |hook: PinnedHook| {
            let defers = hook.program == program::EGRESS && deferring.contains(&hook.target);
            let program = if defers { program::DEFER.to_owned() } else { hook.program.clone() };
            (hook, program)
        };
        Ok(hooks.into_iter().map(replacement).collect())
    }

    /// Verifies what [`Self::replace_pinned`] needs, so that the switch itself is brief.
    pub(super) fn load_pinned(&mut self) -> Result<()> {
        for (hook, program) in self.replacements()? {
            self.programs.get(&program)?;
            if let (Mechanism::Clsact, Target::Device(ifindex)) = (hook.mechanism, hook.target) {
                self.tc.clsact.prepare(ifindex, &hook.program, &program)?;
            }
        }
        Ok(())
    }

    /// Puts this agent's programs in the place of an earlier one's.
    pub(super) fn replace_pinned(&mut self) -> Result<()> {
        for (hook, name) in self.replacements()? {
            let program = self.programs.get(&name)?;
            let path = self.path(hook.target, &hook.program);
            let replaced = match (open_hook(&path), hook.target) {
                (Some((Kind::Link, link)), _) => {
                    link::update(link.as_fd(), program.as_fd()).map_err(anyhow::Error::from)
                }
                (_, Target::Device(ifindex)) => {
                    self.tc.clsact.replace(ifindex, &hook.program, &name, &path)
                }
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
