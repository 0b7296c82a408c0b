//! The plain manifests, which are generated from the Helm chart.

use std::fs;

use anyhow::{Result, ensure};

use crate::{
    paths,
    process::{Run, command},
};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The image's name in the chart and in the archive. No registry but one's own can answer for it.
pub const IMAGE: &str = "localhost/weir";

const GENERATED: &str = "# Generated from deploy/chart by `cargo xtask manifests`.";

/// Each of the chart's tasks, and what it is for.
const TASKS: [(&str, &str); 5] = [
    ("migrate", "Removes what kube-proxy left on the node named below."),
    ("drain", "Hands the node named below back to kube-proxy, and then removes weir's state."),
    ("cleanup", "Removes weir's state from the node named below, at once."),
    ("debug", "A pod for weir's commands on the node named below, also when its agent is down."),
    (
        "uninstall",
        "Removes weir's state from every node. It refuses while the DaemonSet weir exists.",
    ),
];

fn render(purpose: &str, settings: &str) -> Result<String> {
    let rendered = command("helm")
        .args(["template", "weir", "deploy/chart", "--namespace=kube-system"])
        .arg(format!("--set=existingConfigMap=kube-proxy,{settings}"))
        // A key in a published file would be everybody's.
        .arg("--set=tunnel.existingSecret=weir-tunnel")
        .read()?;
    let lines = rendered.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source:"));
    Ok([GENERATED, &format!("# {purpose}")]
        .into_iter()
        .chain(lines)
        .flat_map(|line| [line, "\n"])
        .collect())
}

/// Pairs of a path in the workspace and its content.
fn generate() -> Result<Vec<(String, String)>> {
    let purpose = "weir for a cluster made by kubeadm, whose ConfigMap kube-proxy it mounts.";
    let kustomization = format!(
        "{GENERATED}\napiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\n\
         resources:\n  - weir.yaml\nimages:\n  - name: {IMAGE}\n    newTag: {VERSION}\n"
    );
    let mut files = vec![
        ("deploy/weir.yaml".to_owned(), render(purpose, "task.name=")?),
        ("deploy/kustomization.yaml".to_owned(), kustomization),
    ];
    for (task, purpose) in TASKS {
        let content = render(purpose, &format!("task.name={task},task.node=my-node"))?;
        files.push((format!("deploy/tasks/{task}.yaml"), content));
    }
    Ok(files)
}

pub fn write_manifests() -> Result<()> {
    for (path, content) in generate()? {
        fs::write(paths::workspace().join(path), content)?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    command("helm")
        .args(["lint", "--strict", "--quiet", "deploy/chart"])
        .arg("--set=apiServer=https://192.0.2.1:6443,podMonitor.enabled=true")
        .run()?;
    let chart = fs::read_to_string(paths::workspace().join("deploy/chart/Chart.yaml"))?;
    for field in ["version", "appVersion"] {
        let wanted = format!("{field}: {VERSION}");
        ensure!(chart.lines().any(|line| line == wanted), "Chart.yaml must say `{wanted}`");
    }
    for (path, content) in generate()? {
        ensure!(
            fs::read_to_string(paths::workspace().join(&path)).is_ok_and(|found| found == content),
            "{path} differs from the chart: run `cargo xtask manifests`"
        );
    }
    Ok(())
}
