//! What Pod Security admission needs from weir's namespace.

use std::fs;

use anyhow::ensure;
use serde_json::json;
use weir_tests::{Lab, eventually};

use crate::support::{attempt, helm, kubectl, release};

const FLAGS: &str = "--namespace=proxy --set=apiServer=https://192.0.2.1";

#[test]
fn baseline_refuses_the_pods_and_the_command_in_the_notes_admits_them() {
    let lab = &Lab::builder().api_server().build();
    kubectl(lab, "create namespace proxy");
    let notes = release(lab, FLAGS);
    assert!(notes.contains("If the cluster enforces Pod Security by default"), "{notes}");

    kubectl(lab, "label namespace proxy pod-security.kubernetes.io/enforce=baseline");
    let notes = release(lab, FLAGS);
    assert!(notes.contains("enforces the Pod Security level baseline"), "{notes}");

    // No controller runs here, so the agent's pod is made from its template.
    let path = "/apis/apps/v1/namespaces/proxy/daemonsets/weir";
    let spec = &lab.cluster.api().get(path).unwrap()["spec"]["template"]["spec"];
    let agent = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec});
    let task = "--set=task.name=debug,task.node=n1";
    let debug = helm(lab, &format!("template weir DEPLOY/chart {FLAGS} {task}"));
    let pods = [agent.to_string(), debug];
    let complaint = |pod: &str| {
        fs::write(lab.folder().join("pod.yaml"), pod).unwrap();
        let create = "create --namespace=proxy --dry-run=server --filename LAB/pod.yaml";
        let output = attempt(lab, "kubectl", create);
        (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
    };
    // Admission reads namespaces from a cache, which may lag.
    for pod in &pods {
        eventually(|| {
            let complaint = complaint(pod).unwrap_or_default();
            ensure!(complaint.contains("violates PodSecurity \"baseline"), complaint);
            Ok(())
        });
    }

    let remedy = notes.lines().find(|line| line.contains("pod-security.kubernetes.io")).unwrap();
    kubectl(lab, remedy.trim().strip_prefix("kubectl ").unwrap());
    for pod in &pods {
        eventually(|| complaint(pod).map_or(Ok(()), |it| Err(anyhow::anyhow!(it))));
    }
    let notes = release(lab, FLAGS);
    assert!(!notes.contains("Pod Security"), "{notes}");
}
