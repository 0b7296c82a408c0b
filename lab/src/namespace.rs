//! Anonymous namespaces, which last as long as a descriptor or a process holds them.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{env, panic, process, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

/// Where a node's BPF file system and cgroup are, as its processes see them.
pub const BPF_MOUNT: &str = "/run/lab/bpf";
pub const CGROUP_MOUNT: &str = "/run/lab/cgroup";

/// A network namespace and a mount namespace.
pub struct Namespace {
    pub network: File,
    mounts: Mounts,
}

struct Mounts {
    namespace: File,
    root: File,
}

impl Namespace {
    /// Has a `/sys`, a `/run` and a BPF file system of its own, and shows `cgroup` alone.
    pub fn new(cgroup: &Path) -> Self {
        on_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("the lab needs to make network namespaces");
            Self { network: open("/proc/thread-self/ns/net"), mounts: Mounts::new(cgroup) }
        })
    }

    /// Moves the calling thread in. It must not share its file-system state with another.
    pub fn join(&self) -> nix::Result<()> {
        setns(&self.mounts.namespace, CloneFlags::CLONE_NEWNS)?;
        setns(&self.network, CloneFlags::CLONE_NEWNET)
    }

    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_new_thread(|| {
            let directory = env::current_dir();
            unshare(CloneFlags::CLONE_FS)
                .and_then(|()| self.join())
                .expect("the namespace can be entered");
            // A directory that the namespace hides leaves the thread at the root.
            let _ = directory.and_then(env::set_current_dir);
            work()
        })
    }

    /// Names the network namespace to other processes.
    pub fn path(&self) -> PathBuf {
        descriptor_path(&self.network)
    }

    pub fn mounts_path(&self) -> PathBuf {
        descriptor_path(&self.mounts.namespace)
    }

    /// How a process outside reaches `path` of the inside.
    pub fn reach(&self, path: &Path) -> PathBuf {
        descriptor_path(&self.mounts.root).join(path.strip_prefix("/").unwrap_or(path))
    }
}

impl Mounts {
    fn new(cgroup: &Path) -> Self {
        let mount = |source: &Path, target: &str, kind: Option<&str>, flags| {
            fs::create_dir_all(target).expect("a mount point can be made");
            mount(Some(source), target, kind, flags, None::<&str>)
                .unwrap_or_else(|error| panic!("cannot mount {target} for the lab: {error}"));
        };
        let fresh = |kind: &str, target| mount(kind.as_ref(), target, Some(kind), MsFlags::empty());
        unshare(CloneFlags::CLONE_NEWNS).expect("the lab needs to make mount namespaces");
        mount("none".as_ref(), "/", None, MsFlags::MS_REC | MsFlags::MS_PRIVATE);
        fresh("tmpfs", "/run");
        fresh("bpf", BPF_MOUNT);
        mount(cgroup, CGROUP_MOUNT, None, MsFlags::MS_BIND);
        // This shows the node's own devices, and hides the machine's cgroups and pins.
        fresh("sysfs", "/sys");
        Self { namespace: open("/proc/thread-self/ns/mnt"), root: open("/") }
    }
}

fn open(path: &str) -> File {
    File::open(path).unwrap_or_else(|error| panic!("cannot open {path}: {error}"))
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()).into()
}

fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}
