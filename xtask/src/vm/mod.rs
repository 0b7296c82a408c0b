//! Runs commands on another kernel, in QEMU.
//!
//! The guest sees the host's files at their usual paths, and its changes to them are thrown away.
//! A guest of another architecture has a root of its own, and sees the workspace and the cache.
//! The processor is emulated, so this needs neither root nor KVM.

mod emulator;
mod kernel;

use std::{
    ffi::OsStr,
    fs,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};

pub use self::{emulator::Emulator, kernel::Kernel};
use crate::{
    paths,
    process::{self, Daemon, quote},
};

/// How much longer the tests wait for anything under emulation.
const SLOWDOWN: &str = "10";

const BOOT_OPTIONS: &str = "quiet loglevel=3 panic=-1 mitigations=off init_on_alloc=0";

const MOUNT_OPTIONS: &str = "-t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose";

/// Ends a guest that hangs.
const DEADLINE: Duration = Duration::from_hours(3);

pub struct Vm {
    kernel: Kernel,
    /// Lines of shell. A command that fails fails the run, and the later ones still run.
    script: Vec<String>,
}

impl Vm {
    pub fn new(kernel: Kernel) -> Self {
        let mut vm = Self { kernel, script: Vec::new() };
        vm.env("WEIR_SLOW", SLOWDOWN);
        for (name, value) in process::settings() {
            vm.env(&name.to_string_lossy(), &value);
        }
        vm.env("WEIR_IN_VM", "1");
        vm.env("HOME", "/root");
        if kernel.foreign_root().is_some() {
            vm.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
            vm.script.push(format!("mkdir /host && mount {MOUNT_OPTIONS} host /host"));
            for folder in [paths::workspace(), &paths::target(), &paths::cache()].map(quote) {
                vm.script.push(format!("mkdir -p {folder} && mount --bind /host{folder} {folder}"));
            }
        } else {
            vm.env("PATH", &paths::search_path());
        }
        if kernel.hardened {
            vm.script.push("echo 2 >/proc/sys/net/core/bpf_jit_harden || status=$?".into());
        }
        vm.env("WEIR_TOOLS", &paths::tools());
        vm.script.push(format!(
            "mkdir -p /lib/modules && mount --bind {} /lib/modules",
            quote(kernel.modules())
        ));
        vm
    }

    pub fn env(&mut self, name: &str, value: &(impl AsRef<OsStr> + ?Sized)) {
        self.script.push(format!("export {name}={}", quote(value)));
    }

    pub fn command(&mut self, directory: &Path, words: &[impl AsRef<OsStr>]) {
        let line = words.iter().map(quote).collect::<Vec<_>>().join(" ");
        self.script.push(format!("cd {} && {line} </dev/null || status=$?", quote(directory)));
    }

    pub fn run(&self) -> Result<()> {
        process::announce(&format!("booting Linux {}", self.kernel));
        let scratch = paths::target().join(format!("vm/{}", std::process::id()));
        paths::fresh_directory(&scratch)?;
        let outcome = self.boot(&scratch);
        fs::remove_dir_all(&scratch)?;
        outcome
    }

    /// The command that boots the guest, which gets `scratch` as its writable /run/job.
    pub fn qemu(&self, scratch: &Path) -> Result<Command> {
        let script = format!(
            "status=0\n{}\necho $status >/run/job/status\nsync\nexec /run/busybox poweroff -f\n",
            self.script.join("\n")
        );
        fs::write(scratch.join("script"), script)?;

        let emulator = Emulator(self.kernel.architecture);
        let root = self.kernel.foreign_root();
        let mut qemu = emulator.command();
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            // With two emulated processors, one may run stale code that the other has patched, and
            // the guest's kernel then panics at an `int3`.
            .args(["-accel", "tcg", "-smp", "1", "-m", "4G"])
            .args(["-serial", "stdio", "-kernel"])
            .arg(self.kernel.image()?)
            .arg("-initrd")
            .arg(self.kernel.write_initramfs(scratch)?)
            .arg("-append")
            .arg(format!("console={} {BOOT_OPTIONS}", emulator.console()))
            .args(["-virtfs", &share("job", scratch)]);
        let host = Path::new("/");
        for (tag, path) in [("root", root.as_deref().unwrap_or(host)), ("host", host)] {
            qemu.args(["-virtfs", &format!("{},readonly=on", share(tag, path))]);
        }
        Ok(qemu)
    }

    fn boot(&self, scratch: &Path) -> Result<()> {
        let mut guest = Daemon::in_view(&mut self.qemu(scratch)?)?;
        let started = Instant::now();
        while guest.is_running()? {
            ensure!(started.elapsed() < DEADLINE, "the guest was still running after three hours");
            thread::sleep(Duration::from_millis(250));
        }

        match fs::read_to_string(scratch.join("status")).as_deref().map(str::trim) {
            Ok("0") => Ok(()),
            Ok(status) => bail!("a command failed on Linux {} (status {status})", self.kernel),
            Err(_) => bail!("Linux {} stopped before its commands had ended", self.kernel),
        }
    }
}

fn share(tag: &str, path: &Path) -> String {
    let path = path.to_string_lossy().replace(',', ",,");
    format!("local,path={path},mount_tag={tag},security_model=none,multidevs=remap")
}
