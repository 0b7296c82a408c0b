//! What a process uses, as the kernel reports it.

use std::fs;
use std::time::Duration;

use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub struct Usage(pub u32);

impl Usage {
    /// Resident memory that is not a file's, in KiB.
    pub fn heap(self) -> u64 {
        self.status("RssAnon:")
    }

    /// The most resident memory so far, in KiB.
    pub fn peak_memory(self) -> u64 {
        self.status("VmHWM:")
    }

    /// What each open descriptor is, such as `socket:[INODE]`.
    pub fn descriptors(self) -> Vec<String> {
        let links = fs::read_dir(format!("/proc/{}/fd", self.0)).expect("the process runs");
        let targets = links.flatten().flat_map(|link| fs::read_link(link.path()));
        targets.map(|target| target.display().to_string()).collect()
    }

    /// With that of the children that have ended, such as `nft` and `iptables-restore`.
    pub fn cpu(self) -> Duration {
        const CHILDREN_FIELD: usize = 13;
        const CLOCK_TICK: Duration = Duration::from_millis(10);
        let stat = self.read("stat");
        let fields = stat.rsplit_once(") ").expect("the name is in brackets").1.split(' ');
        let children = fields.skip(CHILDREN_FIELD).take(2).flat_map(str::parse::<u32>).sum();
        let own = clock_getcpuclockid(Pid::from_raw(self.0.cast_signed())).and_then(clock_gettime);
        Duration::from(own.expect("the process runs")) + CLOCK_TICK * children
    }

    fn status(self, name: &str) -> u64 {
        field(&self.read("status"), name).expect("the process has memory")
    }

    fn read(self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.0)).expect("the process runs")
    }
}

/// The number after `name` in one of `/proc`'s lists.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}
