use serde_json::{Value, json};

use super::Fleet;

fn pod(name: &str, day: u8, state: &Value) -> Value {
    json!({
        "metadata": {"name": name, "creationTimestamp": format!("2026-01-0{day}T00:00:00Z")},
        "spec": {"nodeName": "n1"},
        "status": {"phase": "Running", "containerStatuses": [{"name": "weir", "state": state}]},
    })
}

/// The pod that is asked on `n1`, or why none is.
fn choice(pods: &[&Value]) -> String {
    let pods: Vec<_> = serde_json::from_value(json!(pods)).unwrap();
    let fleet = Fleet::of(&["n1".into()].into(), &pods);
    let asked = fleet.agents.into_iter().map(|agent| agent.pod);
    asked.chain(fleet.absent.into_iter().map(|it| it.failure.message)).collect()
}

#[test]
fn in_a_rollout_the_pod_that_serves_is_asked() {
    let running = json!({"running": {}});
    let (mut old, new) = (pod("old", 1, &running), pod("new", 2, &running));
    assert_eq!(choice(&[&new, &old]), "old");
    assert_eq!(choice(&[&pod("old", 1, &json!({"waiting": {}})), &new]), "new");
    old["metadata"]["deletionTimestamp"] = json!("2026-01-03T00:00:00Z");
    assert_eq!(choice(&[&old, &new]), "new");
    assert_eq!(choice(&[&old]), "old");
}

#[test]
fn a_pod_that_does_not_run_gives_its_first_cause() {
    let mut stuck = pod("p", 1, &json!({"waiting": {"reason": "PodInitializing"}}));
    let failed = json!({"terminated": {"reason": "Error", "message": "starting\nno bpffs\n"}});
    stuck["status"]["initContainerStatuses"] = json!([{"name": "init", "state": failed}]);
    assert_eq!(choice(&[&stuck]), "the pod p is not running: Error: no bpffs");

    let mut evicted = pod("p", 1, &json!({"running": {}}));
    evicted["status"]["phase"] = json!("Failed");
    evicted["status"]["reason"] = json!("Evicted");
    assert_eq!(choice(&[&evicted]), "the pod p is not running: Evicted");

    let terms = json!({"nodeSelectorTerms": [{"matchFields": [{"values": ["n1"]}]}]});
    let unscheduled = json!({
        "metadata": {"name": "p"},
        "spec": {
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        },
        "status": {
            "conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "no CPU"}],
        },
    });
    assert_eq!(choice(&[&unscheduled]), "the pod p is not running: Unschedulable: no CPU");
}
