use std::fs;

use serde_json::json;
use weir_tests::{eventually_within, stdout_of, tools};

use crate::support::{NAMESPACE, PATIENCE, Ran, Stage, column, running};

/// The steps share an API server, and each leaves it changed.
#[test]
fn choose_the_nodes_and_the_credentials() {
    let stage = Stage::new();
    nodes_are_chosen_by_name_and_by_label(&stage);
    kubectls_flags_reach_every_kubectl(&stage);
    a_role_for_weirs_namespace_is_enough(&stage);
    weirs_namespace_is_never_guessed(&stage);
}

#[track_caller]
fn answering(stage: &Stage, flags: &str) -> String {
    let ran = stage.run(&format!("status -o json {flags}"));
    let status: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert!(status["unanswered"] == json!([]) && ran.stderr.is_empty(), "{ran}");
    column(&status["nodes"], "node").join(" ")
}

fn nodes_are_chosen_by_name_and_by_label(stage: &Stage) {
    let zone = "-l topology.kubernetes.io/zone";
    assert_eq!(answering(stage, "--node n2"), "n2");
    assert_eq!(answering(stage, &format!("{zone}=zone-1")), "n1");
    assert!(stage.refusal("status --node n1,n9").contains("found no Node n9"));
    assert!(stage.refusal(&format!("status {zone}=x")).contains("found no Node with the labels"));
    assert!(stage.refusal("status -l '(('").contains("cannot list the Nodes"));
}

fn kubectls_flags_reach_every_kubectl(stage: &Stage) {
    let nobody = format!("--kubeconfig {}", stage.cluster.api().kubeconfig("nobody").display());
    let refusal = stage.refusal(&format!("status {nobody}"));
    assert!(refusal.contains(r#"User "nobody" cannot list"#), "{refusal}");
    let flags =
        "--token admin --context lab --cluster=lab --request-timeout 5m --disable-compression";
    assert_eq!(answering(stage, &format!("{nobody} {flags}")), "n1 n2");
    assert!(stage.refusal("status --user stranger").contains("stranger"));
    assert!(stage.refusal("status -s https://127.0.0.1:1 --token admin").contains("127.0.0.1:1"));

    let before_the_command =
        Ran::of(stage.shell("kubectl weir --context elsewhere status -o json"));
    before_the_command.says(2, &[r#""kind":"Error""#, "elsewhere"]);
    assert_eq!(before_the_command.stderr, "");

    fs::create_dir(stage.folder().join("empty")).unwrap();
    let alone =
        Ran::of(stage.shell(&format!("env PATH=empty {} status", tools::plugin().display())));
    assert!(alone.code == 2 && alone.stderr.contains("cannot start kubectl"), "{alone}");
}

fn a_role_for_weirs_namespace_is_enough(stage: &Stage) {
    let grant = |role: &str, rights: &str, check: &str| {
        let kubectl = |words: String| {
            let mut kubectl = stage.cluster.api().kubectl();
            kubectl.args(words.split(' ')).args(["--namespace", NAMESPACE]);
            kubectl
        };
        stdout_of(&mut kubectl(format!("create role {role} {rights}")));
        stdout_of(&mut kubectl(format!("create rolebinding {role} --role={role} --group=oncall")));
        eventually_within(PATIENCE, || {
            let allowed =
                kubectl(format!("auth can-i {check} --as=ada --as-group=oncall")).output()?;
            anyhow::ensure!(allowed.status.success(), "{allowed:?}");
            Ok(())
        });
    };
    let ada = format!("--as ada --as-group staff --as-group oncall --weir-namespace {NAMESPACE}");
    grant("read", "--verb=get,list --resource=pods", "list pods");
    assert!(stage.refusal("status --as ada --as-group oncall").contains("--weir-namespace"));
    let ran = stage.run(&format!("status {ada}"));
    ran.says(2, &["No answer from n1", "pods/exec", "Nodes without a weir pod are not shown"]);
    grant("exec", "--verb=get,create --resource=pods/exec", "create pods --subresource=exec");
    assert_eq!(answering(stage, &ada), "n1 n2");
}

fn weirs_namespace_is_never_guessed(stage: &Stage) {
    let refusal = stage.refusal("status --weir-namespace shop");
    assert!(refusal.contains("found no weir pod in the namespace shop"), "{refusal}");
    stage.put_pod("shop", "n1", &running());
    assert!(stage.refusal("status").contains("the namespaces kube-system, shop have pods"));
    assert_eq!(answering(stage, &format!("--weir-namespace {NAMESPACE}")), "n1 n2");
}
