//! Short forms of `cargo xtask compare`, `soak` and `bench`.

use std::fs;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use serde_json::Value;

/// Runs `weir-lab`, and gives whether it succeeded and all that it printed.
fn lab(arguments: &str) -> (bool, String) {
    // Each has an API server, and the soak must not lose requests to a starved machine.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut command = Command::new(weir_tests::tools::weir_lab());
    let output = command.args(arguments.split(' ')).output().expect("weir-lab starts");
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.success(), printed)
}

#[test]
fn weir_behaves_like_kube_proxy() {
    // These seeds span two setups: iptables on the routed CNI, and nftables on the overlay.
    let (agrees, printed) = lab("compare --first 4 --seeds 8");
    assert!(agrees && printed.contains("8 seeds"), "{printed}");
}

#[test]
fn weir_behaves_like_kube_proxy_beside_real_network_software() {
    let (agrees, printed) =
        lab("compare --seeds 2 --no-shrink --beside portmap,bandwidth,bird,keepalived");
    assert!(agrees && printed.contains("2 seeds"), "{printed}");
}

#[test]
fn a_broken_rule_is_caught_and_shrunk() {
    let (agrees, printed) = lab("compare --seeds 1 --weir-flag=--masquerade-all");
    assert!(!agrees, "{printed}");
    let (_, shrunk) = printed.split_once("edits to 1:\n").unwrap_or_else(|| panic!("{printed}"));
    assert!(shrunk.starts_with("  Iptables mode, Routed CNI\n"), "{printed}");
    assert!(shrunk.contains("Endpoint(") && shrunk.contains("to ClusterIp"), "{printed}");
}

#[test]
fn a_minute_of_faults_costs_no_request_and_leaks_nothing() {
    let (passed, printed) = lab("soak --minutes 1");
    assert!(passed && printed.contains(" 0 failed"), "{printed}");
}

#[test]
fn the_benchmark_reports_tables_samples_and_plots() {
    let folder = tempfile::tempdir().unwrap();
    let (json, plots) = (folder.path().join("figures.json"), folder.path().join("plots"));
    let (ran, printed) = lab(&format!(
        "bench --quick --only programs,growth --services 10,20 --rounds 2 --markdown --json {} --plots {}",
        json.display(),
        plots.display()
    ));
    assert!(ran && printed.contains("| Later packet of a flow, 20 Services"), "{printed}");
    let figures: Value = serde_json::from_str(&fs::read_to_string(json).unwrap()).unwrap();
    let first = &figures["parts"]["programs"][0];
    assert_eq!((&first["id"], &first["contender"]), (&"xdp_ipv4".into(), &"weir_xdp".into()));
    assert_eq!(first["samples"].as_array().map(Vec::len), Some(2));
    assert!(fs::read_to_string(plots.join("map_memory.svg")).unwrap().contains("<polyline"));
}
