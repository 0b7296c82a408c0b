//! Whether Prometheus can reach the agent where the PodMonitor sends it.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::ensure;
use serde_json::json;
use weir_tests::{Lab, Process, Proxy, eventually};

use crate::support::{agent_arguments, attempt, config_map, helm, release, stored, warnings};

#[test]
fn the_pod_monitor_finds_the_metrics_or_the_chart_says_why_not() {
    let lab = Lab::builder().api_server().build();
    define_pod_monitors(&lab);
    the_port_follows_the_values(&lab);
    a_canary_is_scraped_beside_kube_proxy(&lab);
}

/// Helm reads the cluster only for a chart whose kinds the cluster knows.
fn define_pod_monitors(lab: &Lab) {
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podmonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "versions": [
                {"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}},
            ],
        },
    });
    lab.cluster.api().put(&definition).unwrap();
    eventually(|| {
        let output = attempt(lab, "kubectl", "get podmonitors");
        ensure!(output.status.success(), "{output:?}");
        Ok(())
    });
}

fn render(lab: &Lab, values: &str) -> String {
    let values = format!("--set=podMonitor.enabled=true,{values}");
    helm(lab, &format!("template weir DEPLOY/chart --dry-run=server {values}"))
}

fn scraped_port(rendered: &str) -> u16 {
    rendered.split_once("\"${1}:").unwrap().1.split_once('"').unwrap().0.parse().unwrap()
}

fn the_port_follows_the_values(lab: &Lab) {
    for (name, address) in [("closed", "\"\""), ("open", "0.0.0.0:9000")] {
        let data = json!({"config.conf": format!("metricsBindAddress: {address}")});
        lab.cluster.api().put(&config_map(name, &data)).unwrap();
    }
    let check = |values: &str, port, warning: Option<&str>| {
        let rendered = render(lab, values);
        assert_eq!(scraped_port(&rendered), port, "{values}");
        match (&warnings(&rendered)[..], warning) {
            ([], None) => {}
            ([found], Some(words)) if found.contains(words) => {}
            (found, _) => panic!("{values}: {found:?}"),
        }
        rendered
    };
    let rendered = check("existingConfigMap=closed", 10349, None);
    assert!(rendered.contains("--extra-metrics-bind-address=0.0.0.0:10349"), "{rendered}");
    check("existingConfigMap=unreadable", 10249, Some("loopback"));
    check("existingConfigMap=open", 9000, None);
    for (values, bound, port, warning) in [
        ("config.mode=nftables", "0.0.0.0:10249", 10249, None),
        ("config.metricsBindAddress=", "0.0.0.0:10249", 10249, None),
        ("config.metricsBindAddress=0.0.0.0:9000", "0.0.0.0:9000", 9000, None),
        ("config.metricsBindAddress=fd00::5", "fd00::5", 10249, None),
        ("config.metricsBindAddress=127.0.0.1:9000", "127.0.0.1:9000", 10349, None),
        ("config.metricsBindAddress=127.0.0.1,metricsPort=9000", "127.0.0.1", 9000, None),
        ("unlabelledNodes=kube-proxy", "0.0.0.0:10249", 10249, Some("--set metricsPort=")),
    ] {
        let rendered = check(&format!("apiServer=https://192.0.2.1,{values}"), port, warning);
        assert!(rendered.contains(&format!("metricsBindAddress: {bound}\n")), "{rendered}");
    }
}

fn a_canary_is_scraped_beside_kube_proxy(lab: &Lab) {
    let (node, folder) = (&lab.n1, lab.folder());
    let usual = SocketAddr::from((Ipv4Addr::LOCALHOST, 10249));
    let _kube_proxy =
        Process::start(node.proxy_command(Proxy::Nftables), &folder.join("kube-proxy.log"));
    eventually(|| Ok(node.get(usual, "/metrics")?));

    let values = "apiServer=https://192.0.2.1,unlabelledNodes=kube-proxy,metricsPort=10349";
    release(lab, &format!("--set={values}"));
    // The lab's folder stands in for the pod's mounts.
    let here = folder.to_str().unwrap();
    let mounted = |text: &str| text.replace("/var/lib/kube-proxy", here).replace("/run/weir", here);
    fs::write(folder.join("config.conf"), mounted(&stored(lab, "config.conf"))).unwrap();
    fs::copy(lab.cluster.api().kubeconfig("kube-proxy"), folder.join("kubeconfig.conf")).unwrap();
    let arguments: Vec<_> = agent_arguments(lab).iter().map(|word| mounted(word)).collect();
    let mut agent = node.weir(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    agent.env("WEIR_CONFIG", folder.join("config.conf")).env("WEIR_NODE_NAME", "n1");
    node.launch_command(agent);

    let rendered = render(lab, values);
    assert!(warnings(&rendered).is_empty(), "{rendered}");
    let target = SocketAddr::from((node.addresses.v4, scraped_port(&rendered)));
    eventually(|| {
        node.assert_running();
        let metrics = lab.n2.get(target, "/metrics")?.body;
        ensure!(metrics.contains("weir_build_info"), metrics);
        Ok(())
    });
}
