//! QEMU, for each architecture.

use std::{path::PathBuf, process::Command};

use crate::{dist::Architecture, paths, process};

pub struct Emulator(pub Architecture);

impl Emulator {
    pub fn package(&self) -> &'static str {
        match self.0 {
            Architecture::Amd64 => "qemu-system-x86",
            Architecture::Arm64 => "qemu-system-arm",
        }
    }

    pub fn program(&self) -> String {
        format!("qemu-system-{}", self.0.processor())
    }

    /// Where it is unpacked on a machine that has none.
    pub fn folder(&self) -> PathBuf {
        paths::cache().join(match self.0 {
            Architecture::Amd64 => "qemu",
            Architecture::Arm64 => "qemu-arm64",
        })
    }

    pub fn console(&self) -> &'static str {
        match self.0 {
            Architecture::Amd64 => "ttyS0",
            Architecture::Arm64 => "ttyAMA0",
        }
    }

    /// With the machine and its processor chosen.
    pub fn command(&self) -> Command {
        let mut qemu =
            paths::find_program(&self.program()).map_or_else(|| self.unpacked(), process::command);
        match self.0 {
            Architecture::Amd64 => qemu.args(["-cpu", "max,la57=off"]),
            // `max` has pointer authentication, which is very slow to emulate.
            Architecture::Arm64 => qemu.args(["-machine", "virt", "-cpu", "neoverse-n1"]),
        };
        qemu
    }

    fn unpacked(&self) -> Command {
        let root = self.folder();
        let libraries = root.join("usr/lib/x86_64-linux-gnu");
        let mut qemu = process::command(root.join("usr/bin").join(self.program()));
        let older_libraries = root.join("lib/x86_64-linux-gnu");
        qemu.env(
            "LD_LIBRARY_PATH",
            format!("{}:{}", libraries.display(), older_libraries.display()),
        )
        .env("QEMU_MODULE_DIR", libraries.join("qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(root.join(firmware));
        }
        qemu
    }
}
