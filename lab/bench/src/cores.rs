//! Keeps work on one core, where a veth also does the receiver's work.

use std::{panic, thread};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The cores that this process may use.
pub fn all() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::this()).expect("the affinity can be read");
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect()
}

/// Moves the calling thread to the core at `index` among them, for good.
pub fn pin(index: usize) {
    let mut set = CpuSet::new();
    set.set(all()[index])
        .and_then(|()| sched_setaffinity(THIS_THREAD, &set))
        .expect("it is allowed");
}

pub fn on_first<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let pinned = || {
        pin(0);
        work()
    };
    thread::scope(|scope| scope.spawn(pinned).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}
