use std::path::Path;
use std::process::Output;

use serde_json::{Value, json};
use weir_tests::{Lab, tools};

const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/weir";

/// Runs a command line in which `DEPLOY` and `LAB` stand for those folders. It may name another
/// namespace than kube-system.
pub fn attempt(lab: &Lab, program: &str, words: &str) -> Output {
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy");
    let expand = |word: &str| match word.split_once('/').unwrap_or((word, "")) {
        ("DEPLOY", rest) => deploy.join(rest),
        ("LAB", rest) => lab.folder().join(rest),
        _ => word.into(),
    };
    (lab.switch.command(tools::installed(program)))
        .arg("--namespace=kube-system")
        .args(words.split_whitespace().map(expand))
        .env("KUBECONFIG", lab.cluster.api().kubeconfig("admin"))
        .env("HOME", lab.folder())
        .output()
        .unwrap()
}

fn succeed(lab: &Lab, program: &str, words: &str) -> String {
    let output = attempt(lab, program, words);
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{program} {words}: {complaint}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn helm(lab: &Lab, words: &str) -> String {
    succeed(lab, "helm", words)
}

pub fn kubectl(lab: &Lab, words: &str) -> String {
    succeed(lab, "kubectl", words)
}

pub fn stored(lab: &Lab, key: &str) -> String {
    lab.cluster.api().get(CONFIG_MAP).unwrap()["data"][key].as_str().unwrap().to_owned()
}

pub fn config_map(name: &str, data: &Value) -> Value {
    let metadata = json!({"name": name, "namespace": "kube-system"});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
}

/// Installs or upgrades the chart with these flags and no earlier values, and returns its notes.
pub fn release(lab: &Lab, flags: &str) -> String {
    helm(lab, &format!("upgrade weir DEPLOY/chart --install --reset-values {flags}"))
}

pub fn warnings(output: &str) -> Vec<&str> {
    output.lines().filter_map(|line| Some(line.split_once("WARNING: ")?.1)).collect()
}

/// The arguments that the installed DaemonSet gives the agent, from `run` on.
pub fn agent_arguments(lab: &Lab) -> Vec<String> {
    let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/weir";
    let daemonset = lab.cluster.api().get(path).unwrap();
    let arguments = &daemonset["spec"]["template"]["spec"]["containers"][0]["args"];
    serde_json::from_value(arguments.clone()).unwrap()
}
