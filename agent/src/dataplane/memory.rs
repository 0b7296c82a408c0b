//! The memory limit of this process's cgroup, to which the kernel charges the maps that it makes.

use std::path::Path;
use std::{fs, io};

use super::mounts::{self, Mount};

/// What cgroup v1 shows for no limit is just below 2^63.
const UNLIMITED: u64 = 1 << 62;

/// In bytes: the lowest on the way up from this process's cgroup, as far as that can be seen.
pub fn memory_limit() -> Option<u64> {
    limit_in(&mounts::read().ok()?, &fs::read_to_string("/proc/self/cgroup").ok()?)
}

fn limit_in(mounts: &[Mount], membership: &str) -> Option<u64> {
    let of_mount = |mount: &Mount| {
        let (controller, file) = match mount.file_system.as_str() {
            "cgroup2" => ("", "memory.max"),
            "cgroup" => ("memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let own = membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(Path::new(path))
        })?;
        let limits = own.strip_prefix(&mount.root).ok()?.ancestors().filter_map(|cgroup| {
            fs::read_to_string(mount.point.join(cgroup).join(file)).ok()?.trim().parse().ok()
        });
        limits.min()
    };
    mounts.iter().filter_map(of_mount).min().filter(|limit| *limit < UNLIMITED)
}

/// Adds what to change to an error that comes of a lack of memory.
pub fn explain_lack_of_memory(error: anyhow::Error) -> anyhow::Error {
    let lacks_memory = error.chain().any(|cause| {
        cause.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::OutOfMemory)
            || cause.downcast_ref() == Some(&nix::Error::ENOMEM)
    });
    if lacks_memory { anyhow::anyhow!("{error:#}{}", remedy("--max-flows")) } else { error }
}

/// To follow the text of `ENOMEM`. `flag` sizes the map that is most likely too large.
pub(super) fn remedy(flag: &str) -> String {
    let limit = memory_limit().map(|bytes| format!(" of {} MiB", bytes >> 20)).unwrap_or_default();
    format!(
        "; weir is out of memory, and its maps count towards its limit{limit}: raise that \
         (resources.limits.memory in the chart), or lower {flag}"
    )
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        let top = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("v2/pods/memory.max", "900\n"),
            ("v2/pods/a/memory.max", "max\n"),
            ("v2/pods/b/memory.max", "500\n"),
            ("v1/memory.limit_in_bytes", "9223372036854771712\n"),
            ("v1/a/memory.limit_in_bytes", "700\n"),
        ] {
            let file = top.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        let top = top.path().display();
        let mounts = mounts::parse(&format!(
            "1 0 0:1 / {top}/v2 rw - cgroup2 none rw\n2 0 0:2 /pods {top}/v1 rw - cgroup none rw"
        ));
        for (membership, limit) in [
            ("0::/pods/a", Some(900)),
            ("0::/pods/b", Some(500)),
            ("0::/system", None),
            ("5:cpu:/pods/b\n4:memory:/pods/a\n0::/", Some(700)),
            ("4:memory:/pods/b\n0::/", None),
        ] {
            assert_eq!(limit_in(&mounts, membership), limit, "{membership}");
        }
    }

    #[test]
    fn only_a_lack_of_memory_gets_the_remedy() {
        let told = |code| {
            let failed = Err::<(), _>(io::Error::from_raw_os_error(code)).context("cannot copy");
            format!("{:#}", explain_lack_of_memory(failed.unwrap_err()))
        };
        let text = told(libc::ENOMEM);
        assert!(text.starts_with("cannot copy: ") && text.ends_with("lower --max-flows"), "{text}");
        assert!(!told(libc::EINVAL).contains("memory"));
    }
}
