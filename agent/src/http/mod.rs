//! The health, health-check, metrics and probe ports.
//!
//! They are served by a thread of their own, so that a long sync never delays an answer.

mod answer;
mod connections;
mod listeners;
mod probe;
mod state;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Context;
use jiff::Timestamp;
pub use probe::get;
pub(crate) use probe::kube_proxys_metrics;
pub use state::BindFailure;
use state::{Check, Readiness, Shared};
use tokio::task::LocalSet;

use crate::config::Settings;
use crate::metrics::Metrics;

/// How long `--bind-address-hard-fail` waits for the previous agent to finish closing its ports.
const HANDOVER: Duration = Duration::from_secs(1);

/// The agent's handle on the ports. They close when the last clone is dropped.
#[derive(Clone)]
pub struct Servers {
    shared: Arc<Shared>,
    _thread: Arc<Thread>,
}

impl Servers {
    /// Starts the thread and binds the probe socket. The node's ports wait for [`Self::open_ports`].
    pub fn start(settings: &Settings, metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        let shared = Arc::new(Shared::new(settings, metrics));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(1)
            .build()
            .context("cannot start the HTTP server")?;
        let probe = settings.http.readiness.as_ref().map(|address| {
            let _context = runtime.enter();
            probe::Listener::bind(address)
                .with_context(|| format!("cannot listen on --readiness-bind-address {address}"))
        });
        let probe = probe.transpose()?;
        let served = shared.clone();
        let handle = thread::Builder::new()
            .name("weir-http".into())
            .spawn(move || {
                let tasks = LocalSet::new();
                if let Some(probe) = probe {
                    tasks.spawn_local(probe.serve(served.clone()));
                }
                tasks.block_on(&runtime, listeners::maintain(served));
            })
            .context("cannot start the HTTP server")?;
        let thread = Thread { shared: shared.clone(), handle: Some(handle) };
        Ok(Self { shared, _thread: Arc::new(thread) })
    }

    /// Takes the node's ports, each as soon as it is free.
    pub fn open_ports(&self) -> anyhow::Result<()> {
        let settings = &self.shared.settings;
        if settings.hard_fail && !self.shared.state().released {
            let deadline = Instant::now() + HANDOVER;
            for address in settings.healthz.into_iter().chain(settings.metrics) {
                while let Err(error) = listeners::bind_node_port(address) {
                    anyhow::ensure!(
                        Instant::now() < deadline,
                        "cannot listen on {address}: {error}; stop what holds it, or drop \
                         --bind-address-hard-fail to wait for it"
                    );
                    thread::sleep(HANDOVER / 20);
                }
            }
        }
        self.shared.set_for_listeners(|state| &mut state.open, true);
        Ok(())
    }

    /// Leaves the node's ports to kube-proxy, or takes them back.
    pub fn release_ports(&self, released: bool) {
        self.shared.set_for_listeners(|state| &mut state.released, released);
    }

    /// This one stays open while the others are left to kube-proxy.
    pub(crate) fn serve_metrics_also_on(&self, address: Option<SocketAddr>) {
        self.shared.set_for_listeners(|state| &mut state.extra_metrics, address);
    }

    /// Sets where health-check ports listen, by family; `None` is every address.
    pub fn set_check_addresses(&self, addresses: [Option<Vec<IpAddr>>; 2]) {
        self.shared.set_for_listeners(|state| &mut state.check_addresses, addresses);
    }

    pub fn set_families(&self, families: [bool; 2]) {
        self.shared.metrics.set_families(families);
        self.shared.set_for_listeners(|state| &mut state.families, families);
    }

    /// Says that this process has verified its programs and listed the cluster.
    pub fn set_ready(&self) {
        self.shared.state().readiness = Readiness::Ready;
    }

    /// Says that this process serves no more, though it lives on.
    pub(crate) fn set_retired(&self) {
        self.shared.state().readiness = Readiness::Retired;
    }

    pub fn set_node_eligible(&self, eligible: bool) {
        self.shared.state().node_eligible = eligible;
    }

    /// Notes that a change waits to be applied.
    pub fn queued(&self) {
        self.shared.metrics.stamp_queued(Timestamp::now());
        self.shared.state().waiting_since.get_or_insert_with(Instant::now);
    }

    /// Notes a successful sync, and since when the oldest change that it left has been waiting.
    pub fn synced(&self, still_waiting: Option<Instant>) {
        let now = Timestamp::now();
        self.shared.metrics.stamp_synced(now);
        let mut state = self.shared.state();
        (state.last_sync, state.waiting_since) = (Some(now), still_waiting);
    }

    /// Serves, updates or ends a Service's health check.
    pub fn set_service(&self, id: u64, service: &weir_abi::Service) {
        self.shared.set_check(id, Check::of(service));
    }

    pub fn remove_service(&self, id: u64) {
        self.shared.set_check(id, None);
    }

    /// The failures since the last call, each reported once for as long as it lasts.
    pub fn take_bind_failures(&self) -> Vec<BindFailure> {
        std::mem::take(&mut self.shared.state().bind_failures)
    }
}

struct Thread {
    shared: Arc<Shared>,
    handle: Option<JoinHandle<()>>,
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.shared.set_for_listeners(|state| &mut state.stopping, true);
        if let Some(handle) = self.handle.take() {
            // A panic there has been reported already.
            drop(handle.join());
        }
    }
}
