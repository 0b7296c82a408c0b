use std::fs;
use std::time::Duration;

use anyhow::ensure;
use serde_json::{Value, json};
use weir_tests::{Family, Lab, Node, Signal, eventually, tools};

use crate::support::{Ran, find, finds, refusal, run};

/// Waits for a status with this exit code and finding.
#[track_caller]
fn status_finds(node: &Node, code: i32, [level, check, words]: [&str; 3], act: impl Fn()) -> Value {
    eventually(|| {
        let ran = std::thread::scope(|scope| {
            let status = scope.spawn(|| run(node, "status -o json --sample 100ms"));
            while !status.is_finished() {
                act();
                std::thread::sleep(Duration::from_millis(10));
            }
            status.join().unwrap()
        });
        ensure!(ran.code == code && finds(&ran.json(), level, check, words), "{}", ran.stdout);
        Ok(ran.json())
    })
}

#[track_caller]
fn well(node: &Node) -> Value {
    eventually(|| {
        let ran = run(node, "status -o json --sample 0");
        ensure!(ran.code == 0 && ran.json()["findings"] == json!([]), "{}", ran.stdout);
        Ok(ran.json())
    })
}

#[test]
fn follows_a_node_from_health_to_ruin_and_back() {
    let lab = Lab::builder().flags(&["--xdp=eth0"]).start_n1();
    let node = &lab.n1;
    assert!(refusal(&lab.n2, "status").contains("pinned nothing"));
    let service = lab.deploy(lab.service().backends(&[&lab.a1]));
    assert_eq!(run(node, "flows --protocol tcp --delete").code, 0);
    let _held = lab.c1.tcp(service.cluster_ip(Family::V4)).hold();

    let status = well(node);
    let devices = &status["hooks"]["devices"];
    assert_eq!(find(devices, "name", "eth0")["attached"], json!(["ingress", "egress", "xdp"]));
    assert_eq!(find(devices, "name", "veth-a1")["role"], "pod-link");
    assert_eq!(find(&status["maps"], "name", "weir_flows")["entries"], 2);
    assert!(find(&status["forwarded"], "name", "stack")["total"].as_u64() >= Some(4));
    let index = find(devices, "name", "eth0")["index"].clone();

    let mut elsewhere = lab.client.command(tools::weir());
    let elsewhere =
        Ran::of(elsewhere.args(["status", "-ojson", "--sample=0", "--pin-dir"]).arg(node.pins()));
    assert!(finds(&elsewhere.json(), "unknown", "hooks", "hostNetwork"), "{elsewhere:?}");

    node.stop(Signal::SIGKILL);
    lab.add_pod(node, "late");
    let status = status_finds(node, 1, ["error", "agent", "down for"], || {});
    assert!(finds(&status, "note", "hooks", "veth-late"), "{status:#}");
    fs::remove_dir_all(node.pins().join(format!("hooks/{index}"))).unwrap();
    fs::remove_file(node.pins().join("hooks/cgroup/weir_connect4")).unwrap();
    let status = status_finds(node, 1, ["error", "hooks", "eth0: a tc hook is missing"], || {});
    assert!(finds(&status, "error", "hooks", "Socket programs"), "{status:#}");

    node.start(&[]);
    well(node);
    node.sysctls(&[("ipv4/ip_forward", "0")]);
    status_finds(node, 1, ["error", "forwarding", "net.ipv4.ip_forward=1"], || {});
}

#[test]
fn names_what_is_wrong_with_the_services() {
    let lab = Lab::builder().flags(&["--max-backends=8"]).start_n1();
    let node = &lab.n1;
    let address = node.vip();
    let empty = lab.deploy(lab.service().balancer(address));
    let refused = || drop(lab.c1.tcp(empty.cluster_ip(Family::V4)).ask());
    status_finds(node, 0, ["warning", "drops", "no_endpoints"], refused);
    lab.delete(&empty);
    assert_eq!(find(&well(node)["dropped"], "name", "no_endpoints")["recent"], 0);

    lab.apply(&empty);
    lab.deploy(lab.service().balancer(address));
    status_finds(node, 0, ["warning", "claims", "weir explain"], || {});

    lab.apply(&lab.service().backends(&lab.pods()));
    status_finds(node, 1, ["error", "unprogrammed", "1 Service"], || {});
}
