//! Debian's kernels, and the initramfs that boots one from the host's files.

use std::{
    fmt,
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, builder::PossibleValue};

use crate::{
    dist::Architecture,
    paths,
    process::{Run, command},
};

#[derive(Clone, Copy, PartialEq)]
pub struct Kernel {
    name: &'static str,
    version: &'static str,
    pub architecture: Architecture,
    /// Has `bpf_jit_harden=2`, which makes programs longer and their jumps farther.
    pub hardened: bool,
    /// Parts of the names of tests whose subject it is too old to have.
    pub lacks: &'static [&'static str],
}

impl ValueEnum for Kernel {
    fn value_variants<'a>() -> &'a [Self] {
        &[
            Self::OLDEST,
            Self::NEWER,
            Self { name: "6.1-hardened", hardened: true, ..Self::OLDEST },
            Self { name: "6.12-hardened", hardened: true, ..Self::NEWER },
            Self { name: "6.1-arm64", architecture: Architecture::Arm64, ..Self::OLDEST },
            Self { name: "6.12-arm64", architecture: Architecture::Arm64, ..Self::NEWER },
        ]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(self.name.into())
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

/// What it takes to mount the host's files. Later modules load on demand.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

impl Kernel {
    pub const OLDEST: Self = Self {
        name: "6.1",
        version: "6.1",
        architecture: Architecture::Amd64,
        hardened: false,
        lacks: &["netkit"],
    };
    const NEWER: Self = Self { name: "6.12", version: "6.12", lacks: &[], ..Self::OLDEST };

    pub fn metapackage(self) -> String {
        let architecture = self.architecture.name();
        if self.version == Self::OLDEST.version {
            format!("linux-image-{architecture}")
        } else {
            format!("linux-image-{}-{architecture}", self.version)
        }
    }

    /// Hardening is a setting, and needs no package of its own.
    pub fn package_name(self) -> &'static str {
        self.name.trim_end_matches("-hardened")
    }

    /// Where its package is unpacked.
    pub fn folder(self) -> PathBuf {
        paths::cache().join(format!("linux-{}", self.package_name()))
    }

    /// The guest's root, if it cannot run the host's programs.
    pub fn foreign_root(self) -> Option<PathBuf> {
        let folder = paths::cache().join(format!("debian-{}", self.architecture.name()));
        (self.architecture != Architecture::HOST).then_some(folder)
    }

    /// The full name, as `uname -r` prints it.
    fn release(self) -> Result<String> {
        let files = paths::list(&self.folder().join("boot"))?;
        let release = files
            .iter()
            .find_map(|file| file.file_name()?.to_str()?.strip_prefix("vmlinuz-"))
            .context("the package holds no kernel")?;
        ensure!(
            release.starts_with(&format!("{}.", self.version)),
            "the package holds Linux {release}"
        );
        Ok(release.to_owned())
    }

    pub fn image(self) -> Result<PathBuf> {
        Ok(self.folder().join(format!("boot/vmlinuz-{}", self.release()?)))
    }

    pub fn modules(self) -> PathBuf {
        self.folder().join("lib/modules")
    }

    /// Indexes the modules of a package that was just unpacked.
    pub fn prepare(self) -> Result<()> {
        if !self.modules().exists() {
            paths::link(&self.folder().join("usr/lib/modules"), &self.modules())?;
        }
        command("depmod").arg("--basedir").arg(self.folder()).arg(self.release()?).run()
    }

    pub fn write_initramfs(self, scratch: &Path) -> Result<PathBuf> {
        let root = scratch.join("initramfs");
        fs::create_dir_all(&root)?;
        let programs = self.foreign_root().map_or_else(paths::tools_bin, |root| root.join("bin"));
        fs::copy(programs.join("busybox"), root.join("busybox"))?;
        fs::write(root.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
        let mut names = vec!["busybox".to_owned(), "init".to_owned()];
        for (order, module) in self.boot_modules()?.iter().enumerate() {
            let name = format!("{order:02}.ko");
            // With --force, xz copies a file that is not compressed.
            let copy = File::create(root.join(&name))?;
            command("xz").args(["-dc", "--force", module]).stdout(copy).run()?;
            names.push(name);
        }

        let (listing, archive) = (scratch.join("names"), scratch.join("initramfs.cpio"));
        fs::write(&listing, names.join("\n"))?;
        command("busybox")
            .args(["cpio", "-o", "-H", "newc", "-F"])
            .arg(&archive)
            .current_dir(&root)
            .stdin(File::open(listing)?)
            .read()?;
        Ok(archive)
    }

    /// The module files, each after those that it depends on.
    fn boot_modules(self) -> Result<Vec<String>> {
        let listing = command("modprobe")
            .args(["--show-depends", "--all", "--config=/dev/null", "--set-version"])
            .arg(self.release()?)
            .arg("--dirname")
            .arg(self.folder())
            .args(BOOT_MODULES)
            .read()?;
        let mut files = Vec::new();
        for file in listing.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let file = file.trim().to_owned();
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}
