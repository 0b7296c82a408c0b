//! Installing, upgrading and uninstalling.

use std::fs;

use serde_json::{Value, json};
use weir_tests::{Family, Lab, Process, Service, Signal, eventually, tools};

use crate::support::{attempt, config_map, helm, kubectl, stored};

#[test]
fn weir_installs_on_a_real_api_server() {
    installs(&Lab::builder().api_server().build());
}

#[test]
fn weir_installs_and_serves_on_the_oldest_kubernetes_that_the_chart_accepts() {
    let lab = Lab::builder().oldest_api_server().build();
    let version = lab.cluster.api().get("/version").unwrap();
    let minor = version["gitVersion"].as_str().unwrap().split('.').nth(1).unwrap();
    let chart = include_str!("../../../deploy/chart/Chart.yaml");
    assert!(chart.contains(&format!("kubeVersion: \">=1.{minor}.0-0\"")), "{version}");
    installs(&lab);
}

/// The steps share an API server and the names of cluster-wide objects.
fn installs(lab: &Lab) {
    the_plain_manifests_are_accepted(lab);
    the_rendered_chart_cleans_nothing_up(lab);
    bad_values_are_refused_by_name(lab);
    an_address_stands_in_for_kube_proxy(lab);
    the_tunnels_key_is_made_once_and_kept(lab);
    let service = the_shipped_role_is_enough(lab);
    uninstalling_waits_for_the_last_node(lab);
    the_uninstaller_refuses_until_the_daemonset_is_gone(lab, &service);
    kube_proxys_settings_are_copied_and_outlive_it(lab);
}

fn the_plain_manifests_are_accepted(lab: &Lab) {
    let created = kubectl(lab, "apply --warnings-as-errors --validate=strict --kustomize DEPLOY");
    assert!(created.contains("daemonset.apps/weir created"), "{created}");
    let tasks = kubectl(
        lab,
        "create --warnings-as-errors --validate=strict --dry-run=server --filename DEPLOY/tasks",
    );
    assert_eq!(tasks.lines().count(), 8, "{tasks}");
    kubectl(lab, "delete --wait=false --filename DEPLOY/weir.yaml");
}

fn the_rendered_chart_cleans_nothing_up(lab: &Lab) {
    for values in ["apiServer=https://192.0.2.1", "existingConfigMap=x,uninstall.drainTimeout=1m"] {
        let rendered = helm(lab, &format!("template weir DEPLOY/chart --set={values}"));
        assert!(rendered.contains("kind: DaemonSet"), "{rendered}");
        for word in ["helm.sh/hook", "cleanup", "uninstall"] {
            assert!(!rendered.contains(word), "{word} in:\n{rendered}");
        }
    }
}

fn bad_values_are_refused_by_name(lab: &Lab) {
    for (values, named) in [
        ("init.enabled=true", "--set apiServer=https://HOST:PORT"),
        ("apiServer=10.0.0.1:6443", "apiServer"),
        ("apiserver=https://192.0.2.1", "apiserver"),
        ("existingConfigMap=kube-proxy,config.mode=nftables", "would have no effect"),
        ("existingConfigMap=kube-proxy,metricsPort=10249", "must differ"),
        ("algorithm=fastest", "maglev"),
        ("maxFlows=0", "maxFlows"),
        ("rollout.maxSurg=2", "maxSurg"),
        ("task.name=migrate", "--set task.node=NODE"),
    ] {
        let output = attempt(lab, "helm", &format!("install weir DEPLOY/chart --set={values}"));
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && complaint.contains(named), "{values}: {complaint}");
    }
}

fn an_address_stands_in_for_kube_proxy(lab: &Lab) {
    helm(lab, "install weir DEPLOY/chart --set=apiServer=https://[2001:db8::1]:6443");
    assert!(stored(lab, "kubeconfig.conf").contains(r#"server: "https://[2001:db8::1]:6443""#));

    fs::write(lab.folder().join("hooks.yaml"), helm(lab, "get hooks weir")).unwrap();
    let accepted =
        kubectl(lab, "create --validate=strict --dry-run=server --filename LAB/hooks.yaml");
    assert!(accepted.contains("daemonset.apps/weir-uninstall"), "{accepted}");
}

fn the_tunnels_key_is_made_once_and_kept(lab: &Lab) {
    let keys = || kubectl(lab, "get secret weir-tunnel --template={{.data.keys|base64decode}}");
    assert!(keys().len() >= 32, "{}", keys());
    kubectl(lab, r#"patch secret weir-tunnel --patch={"stringData":{"keys":"old\nnew"}}"#);
    helm(lab, "upgrade weir DEPLOY/chart --reuse-values");
    assert_eq!(keys(), "old\nnew");

    let values = "existingConfigMap=x,tunnel.existingSecret=mine";
    let rendered = helm(lab, &format!("template weir DEPLOY/chart --set={values}"));
    assert!(rendered.contains("secretName: mine") && !rendered.contains("kind: Secret"));
}

fn the_shipped_role_is_enough(lab: &Lab) -> Service {
    kubectl(lab, "create clusterrolebinding lab --clusterrole=weir --user=nobody");
    let kubeconfig = lab.cluster.api().kubeconfig("nobody");
    // nftables mode reads the most.
    lab.n1.start(&[&format!("--kubeconfig={}", kubeconfig.display()), "--proxy-mode=nftables"]);
    let service = lab.deploy(lab.service().backends(&[&lab.a1]));
    lab.c1.tcp(service.cluster_ip(Family::V4)).reaches(&["a1"]);
    let headless = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": "default", "name": "headless"},
        "spec": {"clusterIP": "None", "ports": [{"port": 80}]},
    });
    lab.cluster.api().put(&headless).unwrap();
    lab.settle();
    let flags = ["verify", "--hostname-override=n1", "--kubeconfig", kubeconfig.to_str().unwrap()];
    eventually(|| {
        let output = lab.n1.weir(&flags).output()?;
        anyhow::ensure!(output.status.success(), "{output:?}");
        Ok(())
    });
    let log = lab.n1.log();
    assert!(!log.contains("cannot list") && !log.contains("cannot watch"), "{log}");
    assert!(!log.contains("headless"), "{log}");
    assert!(!log.contains("forbidden"), "{log}");
    service
}

/// Runs the hook's own command with the hook's own account, as if the hooks had been applied by hand.
fn the_uninstaller_refuses_until_the_daemonset_is_gone(lab: &Lab, service: &Service) {
    let api = lab.cluster.api();
    kubectl(lab, "create --filename LAB/hooks.yaml");
    let hook = api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/weir-uninstall").unwrap();
    let pod = &hook["spec"]["template"]["spec"];
    let arguments = pod["initContainers"][0]["args"].as_array().unwrap();
    // No kube-proxy runs here, for which the drain would wait.
    let arguments: Vec<_> = (arguments.iter().filter_map(Value::as_str))
        .map(|word| if word.starts_with("--timeout") { "--timeout=1s" } else { word })
        .collect();
    let account = pod["serviceAccountName"].as_str().unwrap();
    let uninstall = |token: &str| {
        let (kubeconfig, config) = (lab.folder().join("hook.json"), lab.folder().join("hook.conf"));
        let mut access: Value =
            serde_json::from_slice(&fs::read(api.kubeconfig("nobody")).unwrap()).unwrap();
        access["users"][0]["user"]["token"] = token.trim().into();
        fs::write(&kubeconfig, access.to_string()).unwrap();
        let settings = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": kubeconfig},
        });
        fs::write(&config, settings.to_string()).unwrap();
        let output = lab.n1.weir(&arguments).env("WEIR_CONFIG", config).output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    let token = kubectl(lab, &format!("create token {account}"));
    let refuses = |token, why| {
        let (removed, complaint) = uninstall(token);
        assert!(!removed && complaint.contains(why), "{complaint}");
        lab.c1.tcp(service.cluster_ip(Family::V4)).answer();
    };

    refuses(&*token, "the DaemonSet kube-system/weir exists; delete it first");
    lab.n1.wait_healthy();
    lab.n1.stop(Signal::SIGTERM);
    helm(lab, "uninstall weir --no-hooks");
    refuses("nobody", "cannot tell whether");
    let (removed, complaint) = uninstall(&token);
    assert!(removed && !lab.n1.pins().exists(), "{complaint}");
}

fn uninstalling_waits_for_the_last_node(lab: &Lab) {
    let api = lab.cluster.api();
    let mut wait = lab.n1.command(tools::weir());
    wait.args(["wait", "--daemonset=kube-system/weir", "--kubeconfig"])
        .arg(api.kubeconfig("admin"));
    let mut wait = Process::start(wait, &lab.folder().join("wait.log"));
    for (generation, ready, nodes) in [(0, 0, 0), (1, 1, 2), (1, 2, 2)] {
        let status = json!({"status": {
            "observedGeneration": generation,
            "numberReady": ready,
            "desiredNumberScheduled": nodes,
        }});
        let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/weir/status";
        api.request("PATCH", path, Some(&status)).unwrap();
        eventually(|| {
            let log = wait.log();
            anyhow::ensure!(log.contains(&format!("{ready} of {nodes} nodes")), log);
            Ok(())
        });
    }
    assert!(wait.wait().success());
}

fn kube_proxys_settings_are_copied_and_outlive_it(lab: &Lab) {
    let api = lab.cluster.api();
    let settings =
        "mode: ipvs\nconntrack: {min: 1048576}\nclientConnection: {kubeconfig: /old, qps: 7}";
    let kubeadm =
        [config_map("kube-proxy", &json!({"config.conf": settings, "kubeconfig.conf": "theirs"}))];
    let eks = [
        config_map("kube-proxy", &json!({"kubeconfig": "theirs"})),
        config_map("kube-proxy-config", &json!({"config": settings})),
    ];
    for layout in [&kubeadm[..], &eks] {
        for object in layout {
            api.put(object).unwrap();
        }
        helm(lab, "install weir DEPLOY/chart --set=config.mode=nftables");
        assert!(stored(lab, "config.conf").contains("mode: nftables"));

        for object in layout {
            api.delete(object).unwrap();
        }
        helm(lab, "upgrade weir DEPLOY/chart --reset-values");
        assert_eq!(stored(lab, "kubeconfig.conf"), "theirs");
        let config = stored(lab, "config.conf");
        for line in [
            "mode: ipvs",
            "min: 1048576",
            "qps: 7",
            "kubeconfig: /var/lib/kube-proxy/kubeconfig.conf",
        ] {
            assert!(config.lines().any(|found| found.trim() == line), "no `{line}` in:\n{config}");
        }
        helm(lab, "uninstall weir --no-hooks");
    }
}
