//! The chart's values, held against the agent's flags and configuration fields.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use weir_tests::{Lab, tools};

use crate::support::{agent_arguments, helm, release, warnings};

const ADDRESS: &str = "--set=apiServer=https://192.0.2.1";

/// Each value that sets a flag, as a file would spell it, and the flag.
const SETTINGS: [(&str, &str); 20] = [
    ("algorithm: maglev", "--algorithm=maglev"),
    ("failover: false", "--failover=false"),
    ("externalTraffic: dsr", "--external-traffic=dsr"),
    ("offload: off", "--offload=off"),
    ("forward: stack", "--forward=stack"),
    ("socketLb: all", "--socket-lb=all"),
    ("snatPorts: 1024-29999", "--snat-ports=1024-29999"),
    ("xdp: [eth*, ens*]", "--xdp=eth*,ens*"),
    ("excludeDevices: lan*", "--exclude-devices=lan*"),
    ("uplinks: [wg0]", "--uplinks=wg0"),
    ("podLinks: [tap*]", "--pod-links=tap*"),
    ("maxFlows: 2000000", "--max-flows=2000000"),
    ("maxPendingFlows: 1", "--max-pending-flows=1"),
    ("maxFrontends: 2", "--max-frontends=2"),
    ("maxBackends: 3", "--max-backends=3"),
    ("maxAffinity: 33554432", "--max-affinity=33554432"),
    ("serviceMetrics: 0", "--service-metrics=0"),
    ("metricsPort: 10349", "--extra-metrics-bind-address=0.0.0.0:10349"),
    ("logLevel: debug", "--v=4"),
    ("loggingFormat: json", "--logging-format=json"),
];

/// The flags that follow from the pod's mounts and probes, or have no use in a cluster.
const NOT_VALUES: [&str; 5] =
    ["--manifests", "--pin-dir", "--cgroup-root", "--tunnel-key-file", "--readiness-bind-address"];

/// The steps share an API server and the release.
#[test]
fn values_reach_the_agent_or_are_reported() {
    let lab = Lab::builder().api_server().build();
    the_released_values_mean_what_they_did(&lab);
    each_setting_becomes_its_flag(&lab);
    every_field_of_the_agents_is_known(&lab);
    a_mistyped_key_installs_and_is_named(&lab);
}

#[test]
fn each_of_the_agents_own_flags_has_a_value_with_the_same_choices() {
    let help = std::process::Command::new(tools::weir()).args(["run", "--help"]).output().unwrap();
    let help = String::from_utf8(help.stdout).unwrap();
    let own = help.split_once("weir's own options:").unwrap().1;
    let own = own.split_once("kube-proxy's options:").unwrap().0;
    let schema = include_str!("../../../deploy/chart/values.schema.json");
    let schema: Value = serde_json::from_str(schema).unwrap();
    let entries: Vec<_> = own.split("\n      --").skip(1).collect();
    assert!(entries.len() > NOT_VALUES.len(), "{own}");
    for entry in entries {
        let flag = format!("--{}", entry.split_whitespace().next().unwrap());
        if NOT_VALUES.contains(&flag.as_str()) {
            continue;
        }
        let setting = SETTINGS.iter().find(|(_, set)| set.starts_with(&format!("{flag}=")));
        let (value, _) = setting.unwrap_or_else(|| panic!("{flag} has no value in the chart"));
        let allowed = schema["properties"][value.split_once(':').unwrap().0]["enum"].as_array();
        let allowed: BTreeSet<_> =
            allowed.into_iter().flatten().filter_map(Value::as_str).collect();
        let choices =
            entry.lines().filter_map(|it| it.trim().strip_prefix("- ")?.split(':').next());
        assert_eq!(allowed, choices.collect(), "{flag}");
    }
}

fn release_with(lab: &Lab, values: &str) -> String {
    fs::write(lab.folder().join("values.yaml"), values).unwrap();
    release(lab, &format!("--values LAB/values.yaml {ADDRESS}"))
}

/// The configuration that the agent makes of these arguments, which it must accept.
fn configuration(lab: &Lab, arguments: &[&str]) -> Value {
    let file = lab.folder().join("written.yaml");
    let output = lab.n1.weir(arguments).arg("--write-config-to").arg(&file).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_saphyr::from_str(&fs::read_to_string(file).unwrap()).unwrap()
}

fn the_released_values_mean_what_they_did(lab: &Lab) {
    let notes = release_with(lab, include_str!("released-values.yaml"));
    assert!(warnings(&notes).is_empty(), "{notes}");
    assert_eq!(agent_arguments(lab), ["run", "--readiness-bind-address=unix:/run/weir/probe.sock"]);
}

fn each_setting_becomes_its_flag(lab: &Lab) {
    let values = SETTINGS.map(|(value, _)| value).join("\n");
    release_with(lab, &format!("{values}\nextraArgs: [--v=6]"));
    let arguments = agent_arguments(lab);
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    for (value, flag) in SETTINGS {
        assert!(arguments.contains(&flag), "{value}: {arguments:?}");
    }
    assert_eq!(configuration(lab, &arguments)["logging"]["verbosity"], 6, "extraArgs come last");
}

fn paths(prefix: &str, value: &Value) -> Vec<String> {
    match value.as_object().filter(|fields| !fields.is_empty()) {
        Some(fields) => {
            fields.iter().flat_map(|(name, it)| paths(&format!("{prefix}.{name}"), it)).collect()
        }
        None => vec![prefix[1..].to_owned()],
    }
}

fn every_field_of_the_agents_is_known(lab: &Lab) {
    let mut config = configuration(lab, &["run"]);
    // The agent reads this one, and does not write it.
    config["logging"]["vmodule"] = json!([{"filePattern": "proxier", "verbosity": 4}]);
    let listed = include_str!("../../../deploy/chart/config-fields.txt").lines();
    let listed: BTreeSet<_> = listed.chain(["apiVersion", "kind"]).map(String::from).collect();
    assert_eq!(listed, paths("", &config).into_iter().collect(), "config-fields.txt is outdated");

    config["featureGates"] = json!({"AnyGate": true});
    let notes = release_with(lab, &json!({"config": config}).to_string());
    assert!(warnings(&notes).is_empty(), "{notes}");
}

fn a_mistyped_key_installs_and_is_named(lab: &Lab) {
    let warning = |key: &str, nearest: Option<&str>| {
        let hint = nearest.map_or(".".into(), |nearest| format!("; is it {nearest}?"));
        format!("the unknown value {key:?} is ignored{hint}")
    };
    let keys = [
        ("config.clusterCidr", Some("config.clusterCIDR")),
        ("config.contrack", Some("config.conntrack")),
        ("config.ipvs.syncPeriode", Some("config.ipvs.syncPeriod")),
        ("config.logging.options.json.splitStrem", Some("config.logging.options.json.splitStream")),
        ("config.max-flows", Some("maxFlows")),
        ("config.mdoe", Some("config.mode")),
        ("config.strictARP", Some("config.ipvs.strictARP")),
        ("config.wxyz", None),
    ];
    let values = keys.map(|(key, _)| format!("{key}=x")).join(",");
    let notes = release(lab, &format!("{ADDRESS} --set={values}"));
    assert_eq!(warnings(&notes), keys.map(|(key, nearest)| warning(key, nearest)));

    // Tools that only render the chart show no notes.
    let values = "resources.limit.cpu=1,tolerations[0].efect=NoSchedule";
    let rendered = helm(lab, &format!("template weir DEPLOY/chart {ADDRESS} --set={values}"));
    let keys =
        [("resources.limit", "resources.limits"), ("tolerations.efect", "tolerations.effect")];
    assert_eq!(warnings(&rendered), keys.map(|(key, nearest)| warning(key, Some(nearest))));
}
