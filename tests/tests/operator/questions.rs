//! How the commands can be asked, and what they do with a slip.

use std::process::Command;

use serde_json::Value;
use weir_tests::{Addresses, Endpoint, Family, Lab};

use crate::support::{Ran, command, find, finds, refusal, run, text};

#[test]
fn explain_takes_one_port_and_shows_long_lists_on_request() {
    let lab = Lab::builder().start_n1();
    let pod = |last: u8| Endpoint {
        addresses: Addresses::new([10, 244, 2, last], [0xfd00, 0x244, 2, 0, 0, 0, 0, last.into()]),
        ..lab.b1.endpoint()
    };
    let mut web = lab.service().named("web").with_node_ports().endpoints((100..115).map(pod));
    (web.families, web.ports[1].port, web.ports[1].node_port) = (vec![Family::V4], 53, 30053);
    let web = lab.deploy(web);
    let name = &web.ports[1].name;
    let ways = ["web:53", "default/web --port 53", &format!("web:{name}"), "web:30053"];
    for way in ways {
        let answer = run(&lab.n1, &format!("explain {way} -o json")).json();
        let paths = answer["paths"].as_array().unwrap();
        assert!(paths.len() == 2 && paths.iter().all(|it| it["portName"] == **name), "{answer:#}");
        assert_eq!(answer["endpoints"].as_array().unwrap().len(), 15);
    }
    let unknown = refusal(&lab.n1, "explain web:54");
    assert!(unknown.contains("has no port 54") && unknown.contains("53/UDP"), "{unknown}");

    let short = text(&lab.n1, "explain web:53");
    assert!(short.contains("--all shows all 15") && !short.contains("10.244.2.114"), "{short}");
    for words in ["explain web:53 --all", "services -o wide --all"] {
        let long = text(&lab.n1, words);
        assert!(long.contains("10.244.2.114") && !long.contains(" more"), "{long}");
    }
}

#[test]
fn a_mistyped_namespace_gets_a_hint_and_json_comes_alone() {
    let lab = Lab::builder().start_n1();
    lab.deploy(lab.service().named("web").backends(&[&lab.a1]));
    for command in ["services", "flows", "trace", "explain web"] {
        let ran = run(&lab.n1, &format!("{command} -n defualt"));
        assert!(ran.stderr.contains("did you mean default"), "{command}: {ran:?}");
    }
    for words in [
        "status --sample 0 --config /nowhere",
        "services -n defualt",
        "flows -n defualt",
        "flows web --delete",
        "trace --duration 10ms",
        "explain web",
        "verify",
        "preflight",
    ] {
        let ran = run(&lab.n1, &format!("{words} -o json"));
        let mut documents = serde_json::Deserializer::from_str(&ran.stdout).into_iter::<Value>();
        assert!(ran.stderr.is_empty() && documents.all(|it| it.is_ok()), "{words}: {ran:?}");
    }
    assert_eq!(run(&lab.n1, "status -o json --sample 0").json()["node"], "n1");
}

#[test]
fn commands_go_by_the_agents_flags_unless_they_are_given_their_own() {
    let lab = Lab::builder().flags(&["--exclude-devices=veth-a1"]).start_n1();
    let role = |words| {
        let answer = run(&lab.n1, words).json();
        assert!(!finds(&answer, "error", "cgroup", ""), "{answer:#}");
        find(&answer["devices"], "name", "veth-a1")["role"].clone()
    };
    assert_eq!(role("preflight -o json"), "unhooked");
    assert_eq!(role("preflight -o json --forward=stack"), "pod-link");
    assert!(text(&lab.n1, "verify").contains("The maps match"));
    let node = |command: &mut Command| Ran::of(command).json()["node"].clone();
    assert_eq!(node(&mut command(&lab.n1, "verify -o json")), "n1");
    assert_eq!(node(command(&lab.n1, "verify -o json").env("WEIR_NODE_NAME", "n2")), "n2");
}

#[test]
fn every_row_has_its_counters_and_the_nodes_own_tcp_its_bytes() {
    let lab = Lab::builder().start_n1();
    for failover in ["true", "false"] {
        let service = lab.service().with_node_ports().annotated("failover", failover);
        let service = lab.deploy(service.backends(&[&lab.b1]));
        lab.n1.tcp(service.cluster_ip(Family::V4)).sizes(5000, 5000).answer();
        let listing = run(&lab.n1, &format!("services {} -o json", service.name)).json();
        let traffic = &listing["items"][0]["traffic"];
        assert!(traffic["flows"] == 1 && traffic["bytes"].as_u64() > Some(10_000), "{traffic}");
    }
    let table = text(&lab.n1, "services -n default");
    let is_number = |cell: &str| cell.starts_with(|first: char| first.is_ascii_digit());
    let has_counters = |row: &str| row.split_whitespace().rev().take(3).all(is_number);
    assert!(table.lines().count() > 16 && table.lines().skip(1).all(has_counters), "{table}");
}
