//! The metrics that kube-proxy has, under its names, labels and buckets.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets, linear_buckets};
use prometheus_client::registry::Registry;

use super::register::{Labels, Seconds, add, register};

pub(super) const FAMILIES: [&str; 2] = ["IPv4", "IPv6"];

type Histograms<L> = Family<L, Histogram, fn() -> Histogram>;

pub(super) struct ProxyMetrics {
    pub running: [AtomicBool; 2],
    pub sync: Histograms<Labels<1>>,
    pub full_sync: Histograms<Labels<1>>,
    pub partial_sync: Histograms<Labels<1>>,
    pub programming: Histograms<Labels<1>>,
    pub last_sync: Family<Labels<1>, Seconds>,
    pub last_queued: Family<Labels<1>, Seconds>,
    pub no_local_endpoints: Family<Labels<2>, Gauge>,
    pub healthz: Family<Labels<1>, Counter>,
    pub livez: Family<Labels<1>, Counter>,
    pub requests: Family<[(&'static str, String); 3], Counter>,
    pub request_duration: Histograms<[(&'static str, String); 2]>,
}

fn sync_buckets() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 15))
}

fn programming_buckets() -> Histogram {
    Histogram::new(
        linear_buckets(0.25, 0.25, 2)
            .chain(linear_buckets(1.0, 1.0, 59))
            .chain(linear_buckets(60.0, 5.0, 12))
            .chain(linear_buckets(120.0, 30.0, 7)),
    )
}

fn request_buckets() -> Histogram {
    Histogram::new([0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0])
}

impl ProxyMetrics {
    pub(super) fn new(r: &mut Registry) -> Self {
        let mut histograms = |name: &str, help, buckets| {
            let name = format!("kubeproxy_{name}_duration_seconds");
            register(r, &name, help, Histograms::new_with_constructor(buckets))
        };
        Self {
            running: Default::default(),
            sync: histograms("sync_proxy_rules", "Time to apply a batch of changes", sync_buckets),
            full_sync: histograms(
                "sync_full_proxy_rules",
                "The same, for batches that cover every Service",
                sync_buckets,
            ),
            partial_sync: histograms(
                "sync_partial_proxy_rules",
                "The same, for the other batches",
                sync_buckets,
            ),
            programming: histograms(
                "network_programming",
                "Time from a change to a pod or Service until this node has applied it",
                programming_buckets,
            ),
            last_sync: add(
                r,
                "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
                "When changes were last applied",
            ),
            last_queued: add(
                r,
                "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds",
                "When a change last arrived",
            ),
            no_local_endpoints: add(
                r,
                "kubeproxy_sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local traffic policy and no endpoint on this node",
            ),
            healthz: add(r, "kubeproxy_proxy_healthz", "Answers to /healthz"),
            livez: add(r, "kubeproxy_proxy_livez", "Answers to /livez"),
            requests: add(r, "rest_client_requests", "Requests to the API server"),
            request_duration: register(
                r,
                "rest_client_request_duration_seconds",
                "Time until the API server's answer began",
                Histograms::new_with_constructor(request_buckets),
            ),
        }
    }

    /// weir applies a change to both families at once, so each is given the same figures.
    pub fn families(&self) -> impl Iterator<Item = Labels<1>> {
        (FAMILIES.into_iter().zip(&self.running))
            .filter(|(_, running)| running.load(Ordering::Relaxed))
            .map(|(name, _)| [("ip_family", name)])
    }

    pub fn observe(&self, histograms: &Histograms<Labels<1>>, took: Duration) {
        for family in self.families() {
            histograms.get_or_create(&family).observe(took.as_secs_f64());
        }
    }

    pub fn stamp(&self, gauges: &Family<Labels<1>, Seconds>, time: Timestamp) {
        for family in self.families() {
            gauges.get_or_create(&family).set(time.as_duration().as_secs_f64());
        }
    }
}
