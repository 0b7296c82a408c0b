//! The kernel, the privileges and the mounts. Where it can, this asks the agent's own checks.

use std::path::{Path, PathBuf};

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::sys::utsname::uname;
use nix::unistd::{AccessFlags, access};

use crate::config::{Settings, SocketMode};
use crate::dataplane::{Dataplane, Options, PinDir, Sizes, find_cgroup_root, missing_capabilities};
use crate::inspect::{Finding, Level};

const OLDEST_KERNEL: (u32, u32) = (6, 1);

pub(super) fn kernel() -> Finding {
    let release = uname().map(|it| it.release().display().to_string()).unwrap_or_default();
    match version(&release) {
        Some(version) if version >= OLDEST_KERNEL => {
            Level::Ok.of("kernel", format!("Linux {release}."))
        }
        // Vendors bring features back to old kernels, so loading the programs has the last word.
        Some(_) => Level::Warning
            .of("kernel", format!("Linux {release} is older than any that weir is tested on."))
            .remedy("Run Linux 6.1 or later."),
        None => Level::Unknown.of("kernel", format!("Cannot read a version from {release:?}.")),
    }
}

fn version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

pub(super) fn capabilities() -> Finding {
    match missing_capabilities().join(", ") {
        missing if missing.is_empty() => {
            Level::Ok.of("capabilities", "This process has BPF, NET_ADMIN and PERFMON.")
        }
        missing => Level::Error
            .of("capabilities", format!("This process lacks {missing}."))
            .remedy("Run as root, or add them to the container's capabilities."),
    }
}

/// Loads them over small maps of their own, and lets go of both.
pub(super) fn programs() -> Finding {
    if !missing_capabilities().is_empty() {
        return Level::Unknown.of("programs", "Without the capabilities, they cannot be tried.");
    }
    match Dataplane::unpinned(&Options { sizes: Sizes::SMALL, ..Options::default() }) {
        Ok(_) => Level::Ok.of("programs", "The kernel accepts weir's programs."),
        Err(error) => failure("programs", &error),
    }
}

pub(super) fn pin_dir(settings: &Settings) -> Finding {
    let pins = match PinDir::check(&settings.pin_dir) {
        Ok(pins) => pins,
        Err(error) => return failure("bpffs", &error),
    };
    let existing = pins.path().ancestors().find(|path| path.exists()).unwrap_or(Path::new("/"));
    match access(existing, AccessFlags::W_OK) {
        Ok(()) => {
            Level::Ok.of("bpffs", format!("{} is on a BPF file system.", pins.path().display()))
        }
        Err(error) => Level::Error
            .of("bpffs", format!("Cannot write to {}: {}.", existing.display(), error.desc()))
            .remedy("Mount it writable, and run as its owner."),
    }
}

pub(super) fn cgroup(settings: &Settings) -> (Option<PathBuf>, Finding) {
    if settings.socket_mode() == SocketMode::Off {
        return (None, Level::Ok.of("cgroup", "With --socket-lb=off, weir needs no cgroup."));
    }
    let root = match settings.cgroup_root.clone().map_or_else(find_cgroup_root, Ok) {
        Ok(root) => root,
        Err(error) => return (None, failure("cgroup", &error)),
    };
    if statfs(&root).is_ok_and(|stat| stat.filesystem_type() == CGROUP2_SUPER_MAGIC) {
        let message = format!("weir would serve the sockets under {}.", root.display());
        return (Some(root), Level::Ok.of("cgroup", message));
    }
    let message = format!("{} is not a cgroup v2 directory.", root.display());
    (None, Level::Error.of("cgroup", message).remedy("Give the node's as --cgroup-root."))
}

/// The agent's errors say what to do.
fn failure(check: &'static str, error: &anyhow::Error) -> Finding {
    Level::Error.of(check, format!("{error:#}."))
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_vendors_releases() {
        let releases = ["6.1.0-37-amd64", "5.14.0-503.el9.x86_64", "6.12+deb13", "6", ""];
        let versions = [Some((6, 1)), Some((5, 14)), Some((6, 12)), None, None];
        assert_eq!(releases.map(super::version), versions);
    }
}
