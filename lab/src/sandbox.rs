//! The only things of a lab that the rest of the machine can see: a cgroup and a folder.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{env, process};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

const PREFIX: &str = "weir-lab-";

/// Waits for its input to end, then removes the cgroup `$1` with its processes, and the folder `$2`.
const JANITOR: &str = r#"
read -r _
echo 1 > "$1/cgroup.kill"
for _ in $(seq 200); do
    [ -d "$1" ] && ! find "$1" -depth -type d -delete || break
    sleep 0.05
done
rm -rf "$2"
"#;

/// Removed, with every process in it, when it is dropped or this process dies.
pub struct Sandbox {
    cgroup: PathBuf,
    pub folder: PathBuf,
    janitor: Child,
    /// Tells other processes that the sandbox is in use.
    _lock: File,
}

impl Sandbox {
    pub fn new() -> Self {
        static PARENT: LazyLock<PathBuf> = LazyLock::new(prepare);
        static COUNT: AtomicU32 = AtomicU32::new(0);
        assert!(
            nix::unistd::geteuid().is_root(),
            "the lab needs root to make network namespaces: run it through `cargo xtask`"
        );
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("{PREFIX}{}-{count}-{:04x}", process::id(), fastrand::u16(..));
        let (cgroup, folder) = (PARENT.join(&name), env::temp_dir().join(&name));
        let janitor = janitor(&cgroup, &folder);
        create(&cgroup);
        let lock = File::open(&cgroup).expect("the new cgroup opens");
        lock.lock().expect("the new cgroup locks");
        create(&folder);
        Self { cgroup, folder, janitor, _lock: lock }
    }

    pub fn cgroup(&self, name: &str) -> PathBuf {
        let path = self.cgroup.join(name);
        create(&path);
        path
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the janitor's input first.
        let _ = self.janitor.wait();
    }
}

fn create(path: &Path) {
    fs::create_dir_all(path)
        .unwrap_or_else(|error| panic!("cannot make {}: {error}", path.display()));
}

fn janitor(cgroup: &Path, folder: &Path) -> Child {
    Command::new("sh")
        .args(["-c", JANITOR, "weir-lab-janitor"])
        .args([cgroup, folder])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // Out of the reach of Ctrl-C.
        .process_group(0)
        .spawn()
        .expect("sh starts")
}

/// Readies this process for labs, and returns the cgroup under which they go.
fn prepare() -> PathBuf {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("limits can be read");
    setrlimit(Resource::RLIMIT_NOFILE, most, most).expect("a soft limit can be raised");
    let parent = own_cgroup();
    remove_abandoned(&parent);
    parent
}

fn own_cgroup() -> PathBuf {
    let mounts = fs::read_to_string("/proc/self/mounts").expect("/proc is mounted");
    let mount = mounts
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>())
        .find(|fields| fields.get(2) == Some(&"cgroup2"))
        .expect("the lab needs cgroup v2: mount it with `mount -t cgroup2 none DIR`")[1];
    let cgroups = fs::read_to_string("/proc/self/cgroup").expect("/proc is mounted");
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    Path::new(mount).join(own)
}

/// Removes the sandboxes of processes that were killed together with their janitors.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_abandoned = || {
            // A young one may be about to be locked.
            let age = entry.metadata().ok()?.modified().ok()?.elapsed().ok()?;
            Some(age > Duration::from_mins(1) && File::open(entry.path()).ok()?.try_lock().is_ok())
        };
        if entry.file_name().to_string_lossy().starts_with(PREFIX) && is_abandoned() == Some(true) {
            let _ = janitor(&entry.path(), &env::temp_dir().join(entry.file_name())).wait();
        }
    }
}
