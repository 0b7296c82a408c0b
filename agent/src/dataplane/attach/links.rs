//! Attaches with links: at tcx, at XDP and to a cgroup.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use aya_obj::generated::{BPF_F_BEFORE, XDP_FLAGS_DRV_MODE};
use weir_abi::names::program::IDLE;

use super::hook::{Outcome, Side, open_hook, tcx_type};
use crate::dataplane::pins;
use crate::dataplane::programs::{Form, Program, Programs};
use crate::dataplane::sys::{Kind, link};

/// Updates the pinned link if it is still on `target`, and otherwise pins a new one.
pub fn ensure(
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

/// The ID of the program in a pinned link.
pub fn program_id(path: &Path) -> Option<u32> {
    let (_, link) = open_hook(path).filter(|(kind, _)| matches!(kind, Kind::Link))?;
    link::link_info(link.as_fd()).ok().map(|info| info.program_id)
}

/// Keeps a program first on a tcx hook.
pub fn ensure_tcx(
    path: &Path,
    programs: &Programs,
    name: &str,
    ifindex: u32,
    side: Side,
) -> Result<Outcome> {
    let (program, hook) = (programs.get(name)?, tcx_type(side));
    let create = |program: &Program| link::create(program.as_fd(), ifindex, hook, BPF_F_BEFORE);
    let mut present = link::query(ifindex, hook)?;
    let changed = !present.contains(&program.id);
    if changed {
        ensure(path, &program, ifindex.into(), || create(&program))?;
        present = link::query(ifindex, hook)?;
    } else if !path.exists() {
        // The kernel detaches a link a moment after its last pin has gone.
        bail!("its pin was removed");
    }

    if !present.contains(&program.id) {
        // The link followed an earlier device of this index into another namespace.
        pins::pin(create(&program)?.as_fd(), path)?;
    } else if present[0] != program.id {
        // A link cannot move, and a hook takes a program only once, so a twin serves in between.
        // Adding and removing a link take milliseconds, so both happen while it is idle.
        let (idle, twin) = (programs.get(IDLE)?, programs.get_as(name, Form::Twin)?);
        let (_, old) = open_hook(path).context("its pin was removed")?;
        let new = create(&idle)?;
        link::update(new.as_fd(), twin.as_fd())?;
        // Before the old link idles, so that the pinned one serves wherever the agent stops.
        pins::pin(new.as_fd(), path)?;
        link::update(old.as_fd(), idle.as_fd())?;
        link::update(new.as_fd(), program.as_fd())?;
        link::detach(old.as_fd())?;
    }
    Ok(Outcome { changed, outer_programs: Vec::new() })
}

pub fn ensure_xdp(path: &Path, program: &Program, ifindex: u32) -> Result<Outcome> {
    let create = || link::create(program.as_fd(), ifindex, program.attach_type, XDP_FLAGS_DRV_MODE);
    let changed = ensure(path, program, ifindex.into(), create).map_err(|error| {
        match error.raw_os_error() {
            Some(libc::EBUSY | libc::EEXIST) => {
                anyhow!("another owner's XDP program is on it; leave it out of --xdp")
            }
            Some(libc::EOPNOTSUPP) => {
                anyhow!("its driver has no native XDP; leave it out of --xdp")
            }
            _ => anyhow!("its driver refused XDP: {error}; check its MTU and its number of queues"),
        }
    })?;
    Ok(Outcome { changed, outer_programs: Vec::new() })
}
