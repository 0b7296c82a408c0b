//! What a node needs once after each boot, and only a privileged process may do.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use nix::unistd::{SysconfVar, sysconf};

use crate::config::Conntrack;
use crate::conntrack::kernel as conntrack;

const SYSCTLS: &str = "/proc/sys/net/netfilter";
const HASH_SIZE: &str = "/sys/module/nf_conntrack/parameters/hashsize";
/// kube-proxy's cap on what it derives from the number of CPUs.
const MOST_TRACKED_FLOWS: u64 = 1 << 20;

/// Mounts the BPF file system unless it is there, and says whether it did.
pub fn mount_bpffs(path: &Path) -> Result<bool> {
    if statfs(path).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC) {
        return Ok(false);
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    fs::create_dir_all(path)
        .and_then(|()| Ok(mount(Some("bpf"), path, Some("bpf"), flags, Some("mode=0700"))?))
        .with_context(|| {
            let path = path.display();
            format!(
                "cannot mount the BPF file system on {path}, which takes a privileged container"
            )
        })?;
    Ok(true)
}

/// A number in a file of the kernel's that is not yet what it should be.
#[derive(Debug, Eq, PartialEq)]
pub struct Tuning {
    pub path: PathBuf,
    pub value: u64,
}

impl Tuning {
    /// What kube-proxy would set on this node; `None` if the kernel has no conntrack.
    pub fn for_conntrack(settings: &Conntrack) -> Option<Vec<Self>> {
        let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1);
        let read = |path: &Path| fs::read_to_string(path).ok()?.trim().parse().ok();
        // After a boot this runs before the CNI, so nothing has needed the module yet.
        read(&sysctl("max"))
            .or_else(|| conntrack::load().ok().and_then(|()| read(&sysctl("max"))))?;
        Some(Self::needed(settings, cpus.unsigned_abs(), read))
    }

    fn needed(settings: &Conntrack, cpus: u64, read: impl Fn(&Path) -> Option<u64>) -> Vec<Self> {
        let size = (u64::from(settings.max_per_core) * cpus).min(MOST_TRACKED_FLOWS);
        let size = (size != 0).then(|| size.max(settings.min.into()));
        let buckets = size.map(|size| size / 4);
        let seconds = |timeout: Option<Duration>| timeout.map(|timeout| timeout.as_secs());
        [
            (sysctl("max"), size),
            // It is only ever raised.
            (HASH_SIZE.into(), buckets.filter(|&least| read(HASH_SIZE.as_ref()) < Some(least))),
            (sysctl("tcp_timeout_established"), seconds(settings.tcp_established)),
            (sysctl("tcp_timeout_close_wait"), seconds(settings.tcp_close_wait)),
            (sysctl("tcp_be_liberal"), settings.tcp_be_liberal.then_some(1)),
            (sysctl("udp_timeout"), seconds(settings.udp)),
            (sysctl("udp_timeout_stream"), seconds(settings.udp_stream)),
        ]
        .into_iter()
        .filter_map(|(path, value)| Some(Self { path, value: value? }))
        .filter(|tuning| read(&tuning.path) != Some(tuning.value))
        .collect()
    }

    pub fn apply(&self) -> Result<()> {
        let Self { path, value } = self;
        fs::write(path, value.to_string())
            .with_context(|| format!("cannot set {} to {value}", path.display()))
    }
}

fn sysctl(name: &str) -> PathBuf {
    format!("{SYSCTLS}/nf_conntrack_{name}").into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;

    /// What is set where every number now reads 86400.
    fn tunings(flags: &str, cpus: u64) -> String {
        let settings = Settings::from_flags(flags.split_whitespace()).unwrap();
        let tunings = Tuning::needed(&settings.conntrack, cpus, |_| Some(86400)).into_iter();
        let names =
            tunings.map(|it| format!("{}={}", it.path.file_name().unwrap().display(), it.value));
        names.collect::<Vec<_>>().join(" ").replace("nf_conntrack_", "")
    }

    #[test]
    fn conntrack_is_sized_as_kube_proxy_sizes_it() {
        assert_eq!(tunings("", 2), "max=131072 tcp_timeout_close_wait=3600");
        assert_eq!(tunings("", 128), "max=1048576 hashsize=262144 tcp_timeout_close_wait=3600");
        let hands_off = "--conntrack-max-per-core=0 --conntrack-tcp-timeout-close-wait=0";
        assert_eq!(tunings(hands_off, 2), "");
        let more = format!("{hands_off} --conntrack-tcp-be-liberal --conntrack-udp-timeout=1m");
        assert_eq!(tunings(&more, 2), "tcp_be_liberal=1 udp_timeout=60");
    }
}
