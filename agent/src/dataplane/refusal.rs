//! Says why the kernel refused a load, and what to do about it.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Result, bail};

use super::memory;

/// Pages that the kernel does not write to cost nothing.
const LOG_SIZE: usize = 64 << 20;

/// Loads quietly, which is faster, and on failure once more to hear the reason.
pub fn explained(what: &str, load: impl Fn(&mut [u8]) -> io::Result<OwnedFd>) -> Result<OwnedFd> {
    let error = match load(&mut []) {
        Ok(fd) => return Ok(fd),
        // The log would end at some innocent instruction, and take yet more memory.
        Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
            bail!("cannot load {what}: {error}{}", remedy(&error))
        }
        Err(error) => error,
    };
    let mut log = vec![0; LOG_SIZE];
    if let Ok(fd) = load(&mut log) {
        return Ok(fd);
    }
    let log = log.split(|byte| *byte == 0).next().unwrap_or_default();
    let remedy = remedy(&error);
    if log.is_empty() {
        bail!("the kernel refused {what}: {error}{remedy}");
    }
    match save_log(log) {
        Ok(path) => bail!("the kernel refused {what}: {error}{remedy}; its log is in {path}"),
        Err(unsaved) => {
            let log = String::from_utf8_lossy(log);
            let reason = log.lines().rfind(|line| !line.starts_with("processed ")).unwrap_or("");
            bail!("the kernel refused {what}: {reason}{remedy}; its log was not saved: {unsaved}")
        }
    }
}

fn save_log(log: &[u8]) -> io::Result<String> {
    let path = std::env::temp_dir().join(format!("weir-verifier-{:08x}.log", fastrand::u32(..)));
    let mut file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(&path)?;
    file.write_all(log)?;
    Ok(path.display().to_string())
}

pub fn remedy(error: &io::Error) -> String {
    let release = nix::sys::utsname::uname().map(|name| name.release().display().to_string());
    let release = release.unwrap_or_default();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    match error.raw_os_error() {
        Some(libc::ENOMEM) => memory::remedy("--max-flows"),
        Some(libc::ENOSYS) => "; boot a kernel with CONFIG_BPF_SYSCALL".into(),
        Some(libc::EPERM) => "; weir needs its capabilities in the host's user namespace, and a \
                              seccomp profile that allows bpf()"
            .into(),
        _ if version.as_slice() < [6, 1].as_slice() => {
            format!("; weir needs Linux 6.1 or later, and this is {release}")
        }
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lack_of_memory_is_not_blamed_on_the_program() {
        let refusal = explained("weir_ingress", |log| {
            assert!(log.is_empty(), "it asked for a log");
            Err(io::Error::from_raw_os_error(libc::ENOMEM))
        });
        let text = refusal.unwrap_err().to_string();
        assert!(text.contains("out of memory") && text.contains("limits.memory"), "{text}");
    }
}
