//! A guided tour of weir, with real requests.

mod download;
mod stage;
mod tour;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use weir_lab::Builder;

use stage::Stage;

#[derive(clap::Args)]
pub struct Options {
    /// Leave the network up until Ctrl-C, and print things to try
    #[arg(long)]
    keep: bool,
}

const EXAMPLES: [(&str, &str); 5] = [
    ("broken.yaml", include_str!("../../../examples/broken.yaml")),
    ("cloud.yaml", include_str!("../../../examples/cloud.yaml")),
    ("local.yaml", include_str!("../../../examples/local.yaml")),
    ("moving.yaml", include_str!("../../../examples/moving.yaml")),
    ("web.yaml", include_str!("../../../examples/web.yaml")),
];

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

fn is_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn run(options: &Options) -> Result<()> {
    catch_interrupts()?;
    // Signals go to the main thread, so on another they interrupt no system call.
    let shown = thread::scope(|scope| scope.spawn(|| show(options)).join());
    let shown =
        shown.map_err(|_| anyhow::anyhow!("the demo could not go on; its network is gone"))?;
    stage::print("\nThe demo's network is gone, and nothing of it is left on this machine.");
    if is_interrupted() { Ok(()) } else { shown }
}

fn show(options: &Options) -> Result<()> {
    let lab = Builder::default().build();
    for (name, text) in EXAMPLES {
        fs::write(lab.cluster.manifests().join(name), text)?;
    }
    let stage = Stage::new(&lab)?;
    tour::introduce(&stage)?;
    lab.start_proxies();
    tour::lead(&stage)?;
    if options.keep {
        tour::suggest(&stage)?;
        while !is_interrupted() {
            thread::sleep(Duration::from_millis(100));
        }
    } else {
        stage.say("\nTo try things yourself, run `cargo xtask demo --keep`.");
    }
    Ok(())
}

fn catch_interrupts() -> Result<()> {
    extern "C" fn note(_: i32) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    let action = SigAction::new(SigHandler::Handler(note), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}
