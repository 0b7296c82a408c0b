//! What the agent notes in kube-proxy's metrics.

use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use weir_abi::family;

use super::Metrics;
use super::proxy::FAMILIES;
use super::register::saturate;

impl Metrics {
    pub(crate) fn set_families(&self, families: [bool; 2]) {
        let proxy = &self.proxy;
        for (running, value) in proxy.running.iter().zip(families) {
            running.store(value, Ordering::Relaxed);
        }
        for family in proxy.families() {
            for all in [&proxy.sync, &proxy.full_sync, &proxy.partial_sync, &proxy.programming] {
                drop(all.get_or_create(&family));
            }
        }
    }

    pub(crate) fn stamp_queued(&self, time: Timestamp) {
        self.proxy.stamp(&self.proxy.last_queued, time);
    }

    pub(crate) fn stamp_synced(&self, time: Timestamp) {
        self.proxy.stamp(&self.proxy.last_sync, time);
    }

    pub(crate) fn health_answered(&self, livez: bool, ok: bool) {
        let answers = if livez { &self.proxy.livez } else { &self.proxy.healthz };
        answers.get_or_create(&[("code", if ok { "200" } else { "503" })]).inc();
    }

    pub fn sync_finished(&self, took: Duration, full: bool) {
        let proxy = &self.proxy;
        proxy.observe(&proxy.sync, took);
        proxy.observe(if full { &proxy.full_sync } else { &proxy.partial_sync }, took);
    }

    /// Notes the time from a slice's `last-change-trigger-time` until it was applied.
    pub fn programmed(&self, latency: Duration) {
        self.proxy.observe(&self.proxy.programming, latency);
    }

    pub fn set_no_local_endpoints(&self, family: u8, external: bool, ports: impl TryInto<i64>) {
        let labels = [
            ("ip_family", FAMILIES[family::index(family)]),
            ("traffic_policy", if external { "external" } else { "internal" }),
        ];
        self.proxy.no_local_endpoints.get_or_create(&labels).set(saturate(ports));
    }

    /// Notes a request to the API server; `code` is `None` if no answer came.
    pub fn api_request(&self, method: &str, host: &str, code: Option<u16>, took: Duration) {
        let code = code.map_or_else(|| "<error>".to_owned(), |code| code.to_string());
        let labels = [("code", code), ("host", host.into()), ("method", method.into())];
        self.proxy.requests.get_or_create(&labels).inc();
        let labels = [("host", host.into()), ("verb", method.into())];
        self.proxy.request_duration.get_or_create(&labels).observe(took.as_secs_f64());
    }
}
