//! A memory cgroup for the agent, as a pod has one. It outlives each process in it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use weir_tests::{Node, Proxy, tools};

/// How one version of cgroups names things.
struct Version {
    mount_flags: &'static str,
    limit: &'static str,
    usage: &'static str,
}

const V1: Version = Version {
    mount_flags: "-t cgroup -o memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
};
const V2: Version =
    Version { mount_flags: "-t cgroup2", limit: "memory.max", usage: "memory.current" };

/// Make it before the lab, so that it is dropped after the lab's processes have ended.
pub struct MemoryCgroup {
    path: PathBuf,
    version: Version,
}

impl MemoryCgroup {
    pub fn new(limit: u64) -> Self {
        let (parent, version) = parent();
        let path = parent.join(format!("weir-test-{:016x}", fastrand::u64(..)));
        fs::create_dir(&path).unwrap();
        let cgroup = Self { path, version };
        cgroup.set_limit(limit);
        cgroup
    }

    pub fn set_limit(&self, bytes: u64) {
        fs::write(self.path.join(self.version.limit), bytes.to_string()).unwrap();
    }

    pub fn usage(&self) -> u64 {
        fs::read_to_string(self.path.join(self.version.usage)).unwrap().trim().parse().unwrap()
    }

    /// The node's agent, which sees this cgroup as a container sees its own.
    pub fn agent(&self, node: &Node, flags: &[&str]) -> Command {
        let script = format!(
            "mkdir -p /run/own && mount {} none /run/own && exec \"$@\"",
            self.version.mount_flags
        );
        let mut command = node.command("unshare");
        command.args(["--cgroup", "--mount", "sh", "-c", &script, "sh"]).arg(tools::weir());
        command.args(node.proxy_command(Proxy::Weir).get_args()).args(flags);
        let mut members = File::options().write(true).open(self.path.join("cgroup.procs")).unwrap();
        // SAFETY: the closure only makes a system call.
        unsafe { command.pre_exec(move || members.write_all(b"0")) };
        command
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

/// The nearest cgroup around this process whose children have a memory controller.
fn parent() -> (PathBuf, Version) {
    let [mounts, membership] =
        ["mounts", "cgroup"].map(|file| fs::read_to_string(format!("/proc/self/{file}")).unwrap());
    let own = |kind: &str, option: &str, prefix: &str| {
        let mut mounts = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let mount = mounts.find(|fields| fields[2] == kind && fields[3].contains(option))?;
        let (_, path) = membership.lines().find_map(|line| line.split_once(prefix))?;
        Some(Path::new(mount[1]).join(path))
    };
    if let Some(own) = own("cgroup", "memory", ":memory:/") {
        return (own, V1);
    }
    let delegates = |cgroup: &&Path| {
        fs::read_to_string(cgroup.join("cgroup.subtree_control"))
            .is_ok_and(|controllers| controllers.contains("memory"))
    };
    let own = own("cgroup2", "", "0::/").expect("cgroup v2 is mounted");
    (own.ancestors().find(delegates).expect("the memory controller is on").to_owned(), V2)
}
