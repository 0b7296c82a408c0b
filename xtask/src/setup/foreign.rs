//! A Debian system of another architecture, unpacked to be a guest's root.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};

use super::apt;
use crate::{
    dist::Architecture,
    paths,
    process::{Run, command},
};

/// What the lab and the tests of kernel features run.
const PACKAGES: &str = "bpftool busybox-static conntrack coreutils dash ethtool findutils grep \
    iproute2 iptables iputils-ping kmod mount netbase nftables procps sed util-linux wireguard-tools";

pub fn unpack_system(architecture: Architecture, folder: &Path) -> Result<()> {
    let apt = Apt::new(architecture, folder)?;
    (apt.command("apt-get"))
        .args(["install", "--download-only", "--yes", "--no-install-recommends"])
        .args(PACKAGES.split_whitespace())
        .read()?;
    apt.extract()?;
    // The packages' scripts, which cannot run here, would make these.
    for name in ["iptables", "ip6tables"] {
        paths::link(Path::new("xtables-nft-multi"), &folder.join("usr/sbin").join(name))?;
    }
    ["dev", "proc", "root", "run", "sys", "tmp"]
        .iter()
        .try_for_each(|name| Ok(fs::create_dir_all(folder.join(name))?))
}

pub fn unpack_kernel(architecture: Architecture, metapackage: &str, folder: &Path) -> Result<()> {
    let apt = Apt::new(architecture, folder)?;
    let package = apt::first_dependency_by(apt.command("apt-cache"), metapackage)?;
    apt.command("apt-get")
        .args(["download", &package])
        .current_dir(folder.join(ARCHIVES))
        .read()?;
    apt.extract()
}

const STATE: &str = "apt";
const ARCHIVES: &str = "apt/archives";

/// The machine's sources, with package lists of its own. The machine's apt does not notice it.
struct Apt<'a> {
    architecture: Architecture,
    folder: &'a Path,
}

impl<'a> Apt<'a> {
    fn new(architecture: Architecture, folder: &'a Path) -> Result<Self> {
        ensure!(apt::is_debian_12(), "a guest of another architecture needs Debian 12's apt");
        for part in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(folder.join(STATE).join(part))?;
        }
        fs::write(folder.join(STATE).join("status"), "")?;
        let apt = Self { architecture, folder };
        apt::update(apt.command("apt-get"));
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let (state, name) = (self.folder.join(STATE), self.architecture.name());
        let mut apt = command(program);
        for setting in [
            format!("APT::Architecture={name}"),
            format!("APT::Architectures={name}"),
            format!("Dir::Cache={}", state.display()),
            format!("Dir::State={}", state.display()),
            format!("Dir::State::status={}/status", state.display()),
        ] {
            apt.args(["-o", &setting]);
        }
        apt
    }

    fn extract(self) -> Result<()> {
        for archive in paths::list(&self.folder.join(ARCHIVES))? {
            if archive.extension().is_some_and(|extension| extension == "deb") {
                apt::extract(&archive, self.folder)?;
            }
        }
        Ok(fs::remove_dir_all(self.folder.join(STATE))?)
    }
}
