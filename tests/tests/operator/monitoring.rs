//! The dashboard and the alert rules, in a real Prometheus that scrapes a real agent.

use std::fmt::Write;
use std::fs;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use weir_abi::Reason;
use weir_tests::{Failure, Family, Lab, Node, Process, Signal, Slice, eventually, tools};

use crate::support::repository;

const PROMETHEUS: &str = "127.0.0.1:9091";

fn ask(node: &Node, path: &str) -> Result<Value> {
    let response = node.get(PROMETHEUS.parse::<SocketAddr>()?, &format!("/api/v1/{path}"))?;
    ensure!(response.status == 200, "{path}: {}", response.body);
    Ok(serde_json::from_str::<Value>(&response.body)?["data"].take())
}

#[track_caller]
fn wait_for_series(node: &Node, query: &str) {
    let encoded = query.bytes().fold(String::new(), |mut text, byte| {
        write!(text, "%{byte:02x}").unwrap();
        text
    });
    eventually(|| {
        let answer = ask(node, &format!("query?query={encoded}"))?;
        ensure!(answer["result"] != json!([]), "no series for {query}");
        Ok(())
    });
}

/// Each of weir's metrics in a query, with its matchers.
fn selectors(query: &str) -> impl Iterator<Item = &str> {
    let starts =
        ["weir_", "kubeproxy_", "process_"].into_iter().flat_map(|it| query.match_indices(it));
    let outside_quotes =
        |(start, _): &(usize, _)| query[..*start].matches('"').count().is_multiple_of(2);
    starts.filter(outside_quotes).map(|(start, _)| {
        let rest = &query[start..];
        let name =
            rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len());
        &rest[..if rest[name..].starts_with('{') { rest.find('}').unwrap() + 1 } else { name }]
    })
}

fn elements(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

#[test]
fn every_query_finds_its_metrics() {
    let lab = Lab::builder().start_n1();
    let node = &lab.n1;
    let address = node.vip();
    let service = lab.deploy(lab.service().backends(&[&lab.a1]).balancer(address));
    let empty = lab.deploy(lab.service().balancer(address));
    let closed = lab.deploy(lab.service().slices([Slice::of(&[&lab.a2]).on_port(9)]));
    lab.c1.tcp(service.cluster_ip(Family::V4)).answer();
    // A Service has no series for its failures before the first.
    for broken in [&empty, &closed] {
        lab.c1.tcp(broken.cluster_ip(Family::V4)).fails(Failure::Refused);
    }

    let target = json!({"targets": ["127.0.0.1:10249"], "labels": {"node": "n1"}});
    let config = json!({
        "global": {"scrape_interval": "250ms", "evaluation_interval": "500ms"},
        "rule_files": [repository("deploy/monitoring/alerts.yaml")],
        "scrape_configs": [{"job_name": "kube-proxy", "static_configs": [target]}],
    });
    let folder = lab.folder();
    fs::write(folder.join("prometheus.yaml"), config.to_string()).unwrap();
    let mut command = node.command(tools::installed("prometheus"));
    command.arg("--config.file").arg(folder.join("prometheus.yaml"));
    command.arg("--storage.tsdb.path").arg(folder.join("tsdb"));
    command.args(["--web.listen-address", PROMETHEUS]);
    let _prometheus = Process::start(command, &folder.join("prometheus.log"));

    let dashboard = fs::read_to_string(repository("deploy/monitoring/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets = elements(&dashboard["panels"]).flat_map(|panel| elements(&panel["targets"]));
    let queries: Vec<_> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(queries.len() > 15);
    for query in queries {
        let query = query.replace("$instance", ".*").replace("$__rate_interval", "1m");
        selectors(&query).chain([query.as_str()]).for_each(|query| wait_for_series(node, query));
    }

    let rules = eventually(|| {
        let groups = ask(node, "rules")?;
        let rules: Vec<_> =
            elements(&groups["groups"]).flat_map(|it| elements(&it["rules"])).cloned().collect();
        ensure!(rules.len() > 5 && rules.iter().all(|rule| rule["health"] == "ok"), "{groups}");
        Ok(rules)
    });
    let tests = fs::read_to_string(repository("deploy/monitoring/alerts-test.yaml")).unwrap();
    for rule in &rules {
        let (name, query) = (rule["name"].as_str().unwrap(), rule["query"].as_str().unwrap());
        assert!(tests.contains(&format!("alertname: {name}\n")), "{name} has no test");
        assert!(selectors(query).inspect(|selector| wait_for_series(node, selector)).count() > 0);
        for matcher in query.split("reason=~\"").skip(1) {
            for reason in matcher.split('"').next().unwrap().split('|') {
                assert!(Reason::ALL.iter().any(|known| known.name() == reason), "{reason}");
            }
        }
    }

    wait_for_series(node, "ALERTS{alertname=\"WeirLostClaims\"}");
    for (alert, service, reason) in [
        ("WeirBackendsFailing", &closed, "refuses"),
        ("WeirServiceDropsPackets", &empty, "no_endpoints"),
    ] {
        let (namespace, name) = (&service.namespace, &service.name);
        let labels = format!("service_namespace={namespace:?},service_name={name:?}");
        wait_for_series(node, &format!("ALERTS{{alertname={alert:?},reason={reason:?},{labels}}}"));
    }
    node.stop(Signal::SIGKILL);
    wait_for_series(node, "ALERTS{alertname=\"WeirAgentDown\"}");
}
