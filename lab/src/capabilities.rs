//! Runs a program as a container would.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// `CAP_NET_ADMIN`, `CAP_PERFMON` and `CAP_BPF`: what weir's pod has.
pub const POD_CAPABILITIES: [u64; 3] = [12, 38, 39];

/// Root's program gets just the bounding set, so this takes all the others out of that.
pub fn with_capabilities(mut command: Command, kept: &[u64]) -> Command {
    let kept = kept.to_vec();
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            for capability in (0..64).filter(|number| !kept.contains(number)) {
                libc::prctl(libc::PR_CAPBSET_DROP, capability);
            }
            Ok(nix::sys::prctl::set_no_new_privs()?)
        });
    }
    command
}
