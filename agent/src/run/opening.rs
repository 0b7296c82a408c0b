//! Takes the pin directory and loads the programs, on a thread of its own.

use std::sync::Arc;
use std::thread;

use anyhow::Context;
use tokio::sync::mpsc;
use tracing::warn;

use super::remembered::Remembered;
use crate::config::Settings;
use crate::dataplane::{Dataplane, Options, PinDir, Sizes, memory_limit, pinned_capacity};

pub(super) enum Stage {
    /// Another agent holds the directory, and this one's programs have passed the verifier.
    StandingBy,
    /// The directory is this agent's, and holds another's state.
    Remembered(Remembered),
    Open(Arc<Dataplane>),
}

pub(super) struct Opening(mpsc::UnboundedReceiver<anyhow::Result<Stage>>);

impl Opening {
    pub fn start(pins: PinDir, settings: &Settings) -> anyhow::Result<Self> {
        let options = options(&pins, settings);
        let (sender, receiver) = mpsc::unbounded_channel();
        // Nobody listens once the agent is stopping.
        let tell = move |stage| drop(sender.send(stage));
        thread::Builder::new()
            .name("weir-load".into())
            .spawn(move || {
                let opened = open(&pins, &options, |stage| tell(Ok(stage)));
                tell(opened.map(Stage::Open));
            })
            .context("cannot start a thread")?;
        Ok(Self(receiver))
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> anyhow::Result<Stage> {
        self.0.recv().await.context("loading the programs was cut short")?
    }
}

fn open(pins: &PinDir, options: &Options, tell: impl Fn(Stage)) -> anyhow::Result<Arc<Dataplane>> {
    let lock = if let Some(lock) = pins.try_lock()? {
        lock
    } else {
        Dataplane::unpinned(&Options { sizes: Sizes::SMALL, ..Options::default() })?;
        tell(Stage::StandingBy);
        pins.lock()?
    };
    if let Some(state) = Remembered::read(pins.path()) {
        tell(Stage::Remembered(state));
    }
    Dataplane::open(lock, options)
}

fn options(pins: &PinDir, settings: &Settings) -> Options {
    let (limits, default) = (settings.limits, Sizes::beside(|map| pinned_capacity(pins, map)));
    let sizes = Sizes {
        flows: limits.flows.unwrap_or(default.flows),
        pending_flows: limits.pending_flows.unwrap_or(default.pending_flows),
        frontends: limits.frontends.unwrap_or(default.frontends),
        backends: limits.backends.unwrap_or(default.backends),
        affinity: limits.affinity.unwrap_or(default.affinity),
        service_metrics: settings.service_metrics.into(),
    };
    if let Some(limit) = memory_limit().filter(|limit| sizes.bytes_when_full() > *limit) {
        warn!(
            "with a full flow table the maps take {} MiB, more than the memory limit of {} MiB, at \
             which the kernel refuses new flows and kills the agent: raise the limit \
             (resources.limits.memory in the chart), or lower --max-flows",
            sizes.bytes_when_full() >> 20,
            limit >> 20
        );
    }
    Options { sizes, log: settings.log.debug(), ..Options::default() }
}
