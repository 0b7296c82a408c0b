//! Runs one test in several kinds of lab at once.

use std::{panic, thread};

use crate::{Builder, Cni, Lab, Proxy};

/// Runs `work` on each item, side by side: most of a test's time goes on waiting.
pub fn in_parallel<T: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        let failures: Vec<_> =
            threads.into_iter().filter_map(|thread| thread.join().err()).collect();
        if let Some(cause) = failures.into_iter().next() {
            panic::resume_unwind(cause);
        }
    });
}

impl Builder {
    /// Turns XDP on for the uplinks, if the proxy is weir.
    pub fn xdp(self) -> Self {
        if self.proxy == Proxy::Weir { self.flags(&["--xdp=eth*"]) } else { self }
    }
}

/// Runs `test` in the four shared labs: each CNI, with and without XDP.
pub fn everywhere(test: impl Fn(&Lab) + Sync) {
    let mut builders = Vec::from(Cni::ALL.map(|cni| Lab::builder().cni(cni)));
    if builders[0].proxy == Proxy::Weir {
        builders.extend(builders.clone().into_iter().map(Builder::xdp));
    }
    in_parallel(builders, |builder| test(&builder.shared()));
}

/// For a test that needs labs of its own: gives it the routed CNI with XDP, and the overlay without.
pub fn on_each_cni(test: impl Fn(Builder) + Sync) {
    in_parallel([Lab::builder().xdp(), Lab::builder().cni(Cni::Overlay)], test);
}

/// For a test that needs routed labs of its own: gives it one with XDP, and one without.
pub fn with_and_without_xdp(test: impl Fn(Builder) + Sync) {
    in_parallel([Lab::builder().xdp(), Lab::builder()], test);
}
