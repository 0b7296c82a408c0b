//! Runs commands on another kernel, in QEMU.
//!
//! The guest sees the host's files at their usual paths, and its changes to them are thrown away.
//! The processor is emulated, so this needs neither root nor KVM.

mod kernel;

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};

pub use self::kernel::Kernel;
use crate::{
    paths,
    process::{self, Daemon, quote},
};

pub const QEMU: &str = "qemu-system-x86_64";

/// How much longer the tests wait for anything under emulation.
const SLOWDOWN: &str = "10";

/// Ends a guest that hangs.
const DEADLINE: Duration = Duration::from_hours(1);

/// Where QEMU is unpacked on a machine that has none.
pub fn qemu_folder() -> PathBuf {
    paths::cache().join("qemu")
}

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
        vm.env("HOME", "/root");
        vm.env("PATH", &paths::search_path());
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

        let mut qemu = emulator();
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            // With two emulated processors, one may run stale code that the other has patched, and
            // the guest's kernel then panics at an `int3`.
            .args(["-accel", "tcg", "-cpu", "max,la57=off", "-smp", "1", "-m", "4G"])
            .args(["-serial", "stdio", "-kernel"])
            .arg(self.kernel.image()?)
            .arg("-initrd")
            .arg(self.kernel.write_initramfs(scratch)?)
            .args([
                "-append",
                "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off init_on_alloc=0",
            ])
            .args(["-virtfs", &format!("{},readonly=on", share("host", Path::new("/")))])
            .args(["-virtfs", &share("job", scratch)]);
        Ok(qemu)
    }

    fn boot(&self, scratch: &Path) -> Result<()> {
        let mut guest = Daemon::in_view(&mut self.qemu(scratch)?)?;
        let started = Instant::now();
        while guest.is_running()? {
            ensure!(started.elapsed() < DEADLINE, "the guest was still running after an hour");
            thread::sleep(Duration::from_millis(250));
        }

        match fs::read_to_string(scratch.join("status")).as_deref().map(str::trim) {
            Ok("0") => Ok(()),
            Ok(status) => bail!("a command failed on Linux {} (status {status})", self.kernel),
            Err(_) => bail!("Linux {} stopped before its commands had ended", self.kernel),
        }
    }
}

fn emulator() -> Command {
    if let Some(installed) = paths::find_program(QEMU) {
        return process::command(installed);
    }
    let root = qemu_folder();
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    let mut qemu = process::command(root.join("usr/bin").join(QEMU));
    let older_libraries = root.join("lib/x86_64-linux-gnu");
    qemu.env("LD_LIBRARY_PATH", format!("{}:{}", libraries.display(), older_libraries.display()))
        .env("QEMU_MODULE_DIR", libraries.join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(root.join(firmware));
    }
    qemu
}

fn share(tag: &str, path: &Path) -> String {
    let path = path.to_string_lossy().replace(',', ",,");
    format!("local,path={path},mount_tag={tag},security_model=none,multidevs=remap")
}
