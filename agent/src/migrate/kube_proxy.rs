//! What can be seen of a kube-proxy on this node.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use crate::http::kube_proxys_metrics;

const LAST_SYNC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";

pub(super) fn is_running(metrics_address: Option<SocketAddr>) -> bool {
    metrics_address.and_then(kube_proxys_metrics).is_some() || has_process()
}

/// Finds one that has no ports, since weir was there first, if this process can see the node's.
fn has_process() -> bool {
    let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    let here = network("/proc/self".as_ref());
    let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.any(|process| {
        let process = process.path();
        // weir, too, may have been started under that name.
        fs::read_to_string(process.join("comm")).is_ok_and(|name| name == "kube-proxy\n")
            && network(&process) == here
            && !has_weirs_threads(&process)
    })
}

fn has_weirs_threads(process: &Path) -> bool {
    let mut threads = fs::read_dir(process.join("task")).into_iter().flatten().flatten();
    threads.any(|thread| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name.starts_with("weir-"))
    })
}

/// Whether it has written its rules for each of these families. Its health port cannot tell: that
/// is healthy before the first sync.
pub(super) fn has_synced(metrics_address: SocketAddr, families: [bool; 2]) -> bool {
    kube_proxys_metrics(metrics_address).is_some_and(|text| shows_sync(&text, families))
}

fn shows_sync(metrics: &str, families: [bool; 2]) -> bool {
    let synced = |family: &str| {
        let series =
            metrics.lines().filter_map(|line| line.strip_prefix(LAST_SYNC)?.split_once(' '));
        // Older releases have one series for both families.
        series
            .filter(|(labels, _)| labels.is_empty() || labels.contains(family))
            .any(|(_, time)| time.parse().is_ok_and(|time: f64| time > 0.0))
    };
    synced("")
        && ["IPv4", "IPv6"].into_iter().zip(families).all(|(name, used)| !used || synced(name))
}

/// The TCP ports on which anything listens.
pub(super) fn listening_ports() -> BTreeSet<u16> {
    const LISTEN: &str = "0A";
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let sockets = tables.iter().flatten().flat_map(|table| table.lines());
    let ports = sockets.filter_map(|socket| {
        let mut fields = socket.split_whitespace();
        let (_, port) = fields.nth(1)?.split_once(':')?;
        u16::from_str_radix(port, 16).ok().filter(|_| fields.nth(1) == Some(LISTEN))
    });
    ports.collect()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_listener_is_found_by_its_port() {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        // A read of the kernel's list may skip an entry while other sockets come and go.
        assert!(
            (0..20).any(|_| listening_ports().contains(&listener.local_addr().unwrap().port()))
        );
    }

    #[test]
    fn every_family_in_use_must_have_synced() {
        let text = format!(
            "{LAST_SYNC}{{ip_family=\"IPv4\"}} 1.7e+09\n{LAST_SYNC}{{ip_family=\"IPv6\"}} 0\n"
        );
        assert!(shows_sync(&text, [true, false]) && !shows_sync(&text, [true, true]));
        assert!(shows_sync(&format!("{LAST_SYNC} 1.7e+09"), [true, true]));
        assert!(!shows_sync("kubeproxy_other 1", [false, false]));
    }
}
