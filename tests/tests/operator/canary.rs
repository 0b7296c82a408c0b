//! A node that runs weir beside kube-proxy, which holds the health and metrics ports.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::ensure;
use serde_json::Value;
use weir_tests::{Family, Lab, Metrics, Process, Proxy, eventually};

use crate::support::{command, complaints, finds, run};

#[test]
fn it_has_its_metrics_its_diagnosis_and_word_of_a_drain() {
    let lab = Lab::builder().proxy(Proxy::Weir).api_server().build();
    let node = &lab.n1;
    let service = lab.service().backends(&[&lab.a1]);
    lab.apply(&service);
    let log = lab.folder().join("kube-proxy.log");
    let _kube_proxy = Process::start(node.proxy_command(Proxy::Nftables), &log);
    assert!(!node.metrics().text.contains("weir_"));

    node.launch(&["--extra-metrics-bind-address=127.0.0.1:10349"]);
    let status_finds = |level, check, words| -> Value {
        eventually(|| {
            let ran = run(node, "status -o json --sample 0");
            ensure!(ran.code == 0 && finds(&ran.json(), level, check, words), "{ran:?}");
            Ok(ran.json())
        })
    };
    let status = status_finds("note", "ports", "kube-proxy runs too");
    assert_eq!(status["agent"]["reports"]["lostClaims"], 0);
    assert_eq!(complaints(node), [""; 0]);
    let is_draining = |expected: f64| {
        eventually(|| {
            let extra = SocketAddr::from((Ipv4Addr::LOCALHOST, 10349));
            let found =
                Metrics { text: node.get(extra, "/metrics")?.body }.get("weir_draining", &[]);
            ensure!(found == Some(expected), "{found:?}");
            Ok(())
        });
    };
    is_draining(0.0);

    // It keeps the drain from ending.
    let _held = lab.c1.tcp(service.cluster_ip(Family::V4)).hold();
    let _drain = Process::start(command(node, "cleanup --drain"), &lab.folder().join("drain.log"));
    is_draining(1.0);
    status_finds("warning", "draining", "--cancel-drain");
}
