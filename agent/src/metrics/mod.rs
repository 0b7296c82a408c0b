//! Prometheus metrics: kube-proxy's, for the dashboards that exist, and weir's own.

mod kernel;
mod process;
mod proxy;
mod record;
mod register;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub use kernel::{KernelSample, ServiceTraffic};
pub(crate) use kernel::{Reading, ServiceFault};
use prometheus_client::encoding::prometheus_text;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use register::{Labels, Seconds, add, register, saturate};
use weir_abi::health::Failure;

/// Every metric of the agent.
pub struct Metrics {
    pub service_changes: Counter,
    pub endpoint_changes: Counter,
    pub service_changes_pending: Gauge,
    pub endpoint_changes_pending: Gauge,
    pub services: Gauge,
    pub unprogrammed_services: Gauge,
    pub lost_claims: Gauge,
    pub unbound_ports: Gauge,
    pub refusing_devices: Gauge,
    pub imported_flows: Counter,
    write_failures: Family<Labels<1>, Counter>,
    repairs: Family<Labels<1>, Counter>,
    map_entries: Family<Labels<1>, Gauge>,
    map_capacity: Family<Labels<1>, Gauge>,
    hooks: Family<Labels<1>, Gauge>,
    tunnel_nodes: Family<Labels<1>, Gauge>,
    draining: Gauge,
    ejected_backends: Gauge,
    ejections: Family<Labels<1>, Counter>,
    returns: Counter,
    gc_duration: Histogram,
    expired_entries: Counter,
    staleness: Seconds,
    stale_since: Mutex<Option<Instant>>,
    proxy: proxy::ProxyMetrics,
    kernel: kernel::Kernel,
    registry: Registry,
}

impl Metrics {
    pub fn new() -> Arc<Self> {
        let mut registry = Registry::default();
        let kernel = kernel::Kernel::default();
        registry.register_collector(Box::new(kernel.clone()));
        registry.register_collector(Box::new(process::Process::new()));
        let r = &mut registry;
        add::<Family<Labels<1>, Gauge>>(r, "weir_build_info", "Always 1")
            .get_or_create(&[("version", env!("CARGO_PKG_VERSION"))])
            .set(1);
        let ejections: Family<_, _> =
            add(r, "weir_backend_ejections", "Backends ejected, by how they failed");
        for failure in Failure::ALL {
            drop(ejections.get_or_create(&[("reason", failure.name())]));
        }
        Arc::new(Self {
            services: add(r, "weir_services", "Services that this node serves"),
            unprogrammed_services: add(
                r,
                "weir_unprogrammed_services",
                "Services whose latest change could not be written, as when a map is full",
            ),
            lost_claims: add(
                r,
                "weir_lost_claims",
                "Addresses and ports that a Service asks for and another one holds",
            ),
            unbound_ports: add(
                r,
                "weir_unbound_ports",
                "Health, metrics and health-check sockets that weir is still trying to bind",
            ),
            refusing_devices: add(
                r,
                "weir_refusing_devices",
                "Devices on which the agent cannot attach one of its programs",
            ),
            imported_flows: add(
                r,
                "weir_imported_flows",
                "Flows found in conntrack at the first start, and left to finish there",
            ),
            write_failures: add(r, "weir_map_write_failures", "Writes that a map refused"),
            repairs: add(r, "weir_repairs", "Hooks and entries put back after outside changes"),
            map_entries: add(r, "weir_map_entries", "Entries in a map"),
            map_capacity: add(r, "weir_map_capacity", "Entries that a map can hold"),
            hooks: add(r, "weir_hooks", "Attached programs"),
            tunnel_nodes: add(
                r,
                "weir_tunnel_nodes",
                "Other nodes with endpoints of Services that tunnel",
            ),
            ejected_backends: add(
                r,
                "weir_ejected_backends",
                "Backends that get no new flows, since they fail",
            ),
            draining: add(r, "weir_draining", "1 once `weir cleanup --drain` has begun"),
            ejections,
            returns: add(r, "weir_backend_returns", "Ejections that have ended"),
            gc_duration: register(
                r,
                "weir_sweep_duration_seconds",
                "Time for one pass over the flow tables",
                Histogram::new(exponential_buckets(0.001, 4.0, 9)),
            ),
            expired_entries: add(r, "weir_expired_flow_entries", "Idle flow entries removed"),
            staleness: add(
                r,
                "weir_state_stale_seconds",
                "How long the Services' source has been out of reach; 0 while it is current",
            ),
            stale_since: Mutex::default(),
            service_changes: add(
                r,
                "kubeproxy_sync_proxy_rules_service_changes",
                "Changes to Services",
            ),
            endpoint_changes: add(
                r,
                "kubeproxy_sync_proxy_rules_endpoint_changes",
                "Changes to EndpointSlices",
            ),
            service_changes_pending: add(
                r,
                "kubeproxy_sync_proxy_rules_service_changes_pending",
                "Changes to Services that are not yet applied",
            ),
            endpoint_changes_pending: add(
                r,
                "kubeproxy_sync_proxy_rules_endpoint_changes_pending",
                "Changes to EndpointSlices that are not yet applied",
            ),
            proxy: proxy::ProxyMetrics::new(r),
            kernel,
            registry,
        })
    }

    pub fn write_failed(&self, map: &'static str) {
        self.write_failures.get_or_create(&[("map", map)]).inc();
    }

    pub fn repaired(&self, kind: &'static str, count: u64) {
        self.repairs.get_or_create(&[("kind", kind)]).inc_by(count);
    }

    pub fn set_map_use(&self, map: &'static str, entries: u64, capacity: u64) {
        self.map_entries.get_or_create(&[("map", map)]).set(saturate(entries));
        self.map_capacity.get_or_create(&[("map", map)]).set(saturate(capacity));
        // A counter must be seen at zero for its first step to show in a rate.
        drop(self.write_failures.get_or_create(&[("map", map)]));
    }

    pub fn set_hooks(&self, kind: &'static str, count: impl TryInto<i64>) {
        self.hooks.get_or_create(&[("kind", kind)]).set(saturate(count));
    }

    pub(crate) fn set_tunnel_nodes(&self, [answering, silent]: [usize; 2]) {
        for (state, count) in [("answering", answering), ("silent", silent)] {
            self.tunnel_nodes.get_or_create(&[("state", state)]).set(saturate(count));
        }
    }

    pub(crate) fn set_draining(&self, is_draining: bool) {
        self.draining.set(is_draining.into());
    }

    pub(crate) fn set_ejected_backends(&self, count: usize) {
        self.ejected_backends.set(saturate(count));
    }

    pub(crate) fn backend_ejected(&self, failure: Failure) {
        self.ejections.get_or_create(&[("reason", failure.name())]).inc();
    }

    pub(crate) fn backend_returned(&self) {
        self.returns.inc();
    }

    /// Notes one pass of the garbage collector.
    pub fn collected_garbage(&self, took: Duration, removed: u64) {
        self.gc_duration.observe(took.as_secs_f64());
        self.expired_entries.inc_by(removed);
    }

    /// Notes since when the source of Services has been out of reach; `None` while it is current.
    pub fn set_stale_since(&self, since: Option<Instant>) {
        *self.stale_since.lock().unwrap_or_else(PoisonError::into_inner) = since;
    }

    /// Sets what reads the programs' counters. It is called for each scrape, and may block.
    pub fn read_kernel_with(
        &self,
        read: impl Fn() -> anyhow::Result<KernelSample> + Send + Sync + 'static,
    ) {
        self.read_with(move || read().map(Reading::from));
    }

    pub(crate) fn read_with(
        &self,
        read: impl Fn() -> anyhow::Result<Reading> + Send + Sync + 'static,
    ) {
        self.kernel.set_reader(Arc::new(read));
    }

    /// Everything, in Prometheus's text format.
    pub fn render(&self) -> String {
        let since = *self.stale_since.lock().unwrap_or_else(PoisonError::into_inner);
        self.staleness.set(since.map_or(0.0, |since| since.elapsed().as_secs_f64()));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).expect("a String takes any text");
        text
    }
}
