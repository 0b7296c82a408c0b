use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use weir_abi::diagnosis::FaultKind;
use weir_abi::health::Failure;
use weir_abi::{Counter, Reason, Traffic, family, names};

use super::{KernelSample, Metrics, Reading, ServiceFault, ServiceTraffic};
use crate::manual::{assert_current, code, table};

/// Metrics with a value in every family.
fn busy_agent(service_name: &'static str) -> Arc<Metrics> {
    let metrics = Metrics::new();
    let took = Duration::from_millis(3);
    metrics.set_families([true, false]);
    metrics.sync_finished(took, true);
    metrics.programmed(took);
    metrics.stamp_queued(Timestamp::UNIX_EPOCH);
    metrics.stamp_synced(Timestamp::from_second(7).unwrap());
    metrics.health_answered(false, false);
    metrics.health_answered(true, true);
    metrics.set_no_local_endpoints(family::IPV4, true, 2);
    metrics.api_request("GET", "api:6443", None, took);
    metrics.set_map_use(names::FLOWS, 3, 8);
    metrics.repaired("hook", 1);
    metrics.set_hooks("tc", 4);
    metrics.read_with(move || {
        let service = ServiceTraffic {
            namespace: "shop".into(),
            name: service_name.into(),
            traffic: Traffic { packets: 1, bytes: 60, flows: 1 },
        };
        let sample = KernelSample {
            counters: Counter::ALL.iter().map(|&counter| (counter, counter as u64)).collect(),
            services: vec![service.clone(), service],
        };
        let fault = |kind| ServiceFault {
            namespace: "shop".into(),
            name: service_name.into(),
            kind,
            count: 2,
        };
        let (dropped, failed) =
            (FaultKind::Drop(Reason::SourceRange), FaultKind::Backend(Failure::Refuses));
        Ok(Reading { faults: [dropped, failed, failed].map(fault).into(), ..sample.into() })
    });
    metrics
}

#[test]
fn dashboards_find_their_series() {
    let text = busy_agent("web").render();
    for series in [
        r#"kubeproxy_sync_proxy_rules_duration_seconds_bucket{ip_family="IPv4",le="0.002"} 0"#,
        r#"kubeproxy_sync_proxy_rules_duration_seconds_bucket{ip_family="IPv4",le="16.384"} 1"#,
        r#"kubeproxy_sync_partial_proxy_rules_duration_seconds_count{ip_family="IPv4"} 0"#,
        r#"kubeproxy_network_programming_duration_seconds_bucket{ip_family="IPv4",le="300"} 1"#,
        r#"kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family="IPv4",traffic_policy="external"} 2"#,
        r#"kubeproxy_proxy_healthz_total{code="503"} 1"#,
        r#"rest_client_requests_total{code="<error>",host="api:6443",method="GET"} 1"#,
        r#"weir_forwarded_packets_total{path="xdp"} 2"#,
        r#"weir_flow_events_total{event="flow_opened"} 8"#,
        r#"weir_dropped_packets_total{reason="no_endpoints"} 32"#,
        r#"weir_map_write_failures_total{map="weir_flows"} 0"#,
        r#"weir_service_bytes_total{service_namespace="shop",service_name="web"} 60"#,
        r#"weir_service_dropped_packets_total{service_namespace="shop",service_name="web",reason="source_range"} 2"#,
        r#"weir_service_backend_failures_total{service_namespace="shop",service_name="web",reason="refuses"} 4"#,
    ] {
        assert_eq!(text.lines().filter(|line| *line == series).count(), 1, "{series} in {text}");
    }
    assert!(!text.contains("IPv6"));
}

fn value(text: &str, name: &str) -> f64 {
    text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
}

#[test]
fn label_values_stay_text() {
    let text = busy_agent("a\"} 1\nforged\\").render();
    assert!(text.contains(r#"service_name="a\"} 1\nforged\\"} 60"#), "{text}");
}

#[test]
fn staleness_grows_until_the_source_is_back() {
    let metrics = Metrics::new();
    metrics.set_stale_since(Instant::now().checked_sub(Duration::from_secs(1)));
    assert!(value(&metrics.render(), "weir_state_stale_seconds") >= 1.0);
    metrics.set_stale_since(None);
    assert!(value(&metrics.render(), "weir_state_stale_seconds") <= 0.0);
}

#[test]
fn unreadable_counters_leave_the_rest_of_a_scrape() {
    let metrics = Metrics::new();
    metrics.read_kernel_with(|| anyhow::bail!("gone"));
    assert!(value(&metrics.render(), "process_resident_memory_bytes") > 1e6);
}

#[test]
fn the_manual_lists_every_metric() {
    let text = busy_agent("web").render();
    let rows = text.split("# HELP ").skip(1).map(|block| {
        let mut lines = block.lines();
        let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
        let kind = lines.next().unwrap().rsplit(' ').next().unwrap();
        let pairs = lines.next().unwrap().split(['{', ',']).skip(1);
        let labels = pairs.filter_map(|pair| pair.split('=').next()).filter(|&name| name != "le");
        [code(name), kind.into(), labels.map(code).collect::<Vec<_>>().join(", "), help.into()]
    });
    let (own, shared): (BTreeSet<_>, _) = rows.partition(|row| row[0].starts_with("`weir_"));
    let head = ["Name", "Type", "Labels", "Meaning"];
    assert_current("metrics.md", "own", &table(head, own.into_iter()));
    assert_current("metrics.md", "shared", &table(head, shared.into_iter()));

    let rows = Reason::ALL.iter().map(|counter| {
        let label = match counter {
            _ if counter.is_forward() => "path",
            _ if counter.is_failure() => "reason",
            _ => "event",
        };
        [code(label), code(counter.name()), counter.meaning().into()]
    });
    assert_current("metrics.md", "counters", &table(["Label", "Value", "Meaning"], rows));
}
