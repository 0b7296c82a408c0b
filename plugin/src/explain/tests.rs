use serde_json::{Value, json};

use super::ClusterExplanation;
use crate::ask::Answers;
use crate::output::Format;

fn path(kind: &str, frontend: &str, backends: impl Iterator<Item = u8>) -> Value {
    let backends: Vec<_> = backends.map(|host| format!("10.0.0.{host}:8080")).collect();
    let route = |client| json!({"client": client, "outcome": "forwarded", "backends": backends});
    let routes = ["pod", "node"].map(route);
    json!({"service": "shop/web", "kind": kind, "frontend": frontend, "routes": routes})
}

fn cluster_ip(backends: impl Iterator<Item = u8>) -> Value {
    path("ClusterIP", "10.96.0.1:80/TCP", backends)
}

fn explanation(paths: &[Value], flows: u32, problem: Option<&str>) -> Value {
    let endpoint = json!({
        "endpoint": "10.0.0.1:8080", "protocol": "TCP", "node": "n1", "state": "ready",
        "answerMicros": flows * 700,
        "flows": flows, "failures": u8::from(problem.is_some()), "problem": problem,
    });
    let finding = problem.map(|it| json!({"level": "error", "reason": "Refuses", "message": format!("10.0.0.1:8080 {it}.")}));
    let findings = Vec::from_iter(finding);
    json!({"subject": "shop/web", "findings": findings, "paths": paths, "endpoints": [endpoint]})
}

#[test]
fn figures_steps_and_the_order_of_backends_are_no_difference() {
    let mut reversed = cluster_ip((1..=3).rev());
    reversed["steps"] = json!(["It answers on the node's 192.168.0.2."]);
    let nodes = [explanation(&[cluster_ip(1..=3)], 5, None), explanation(&[reversed], 70, None)];
    assert!(!ClusterExplanation::of("web", &Answers::given(&nodes)).differs);
}

#[test]
fn a_finding_alone_is_a_difference() {
    let nodes = [None, Some("refuses")].map(|it| explanation(&[cluster_ip(1..=3)], 0, it));
    assert!(ClusterExplanation::of("web", &Answers::given(&nodes)).differs);
}

#[test]
fn text() {
    let usual = [cluster_ip(1..=8), path("NodePort", "0.0.0.0:30080/TCP", 1..=1)];
    let answers = Answers::given(&[
        explanation(&[cluster_ip((1..=7).chain([9]))], 1, Some("refuses")),
        explanation(&usual, 2, None),
        json!({"subject": "shop/web", "paths": usual}),
    ]);
    insta::assert_snapshot!(Format::Text.show(&ClusterExplanation::of("web", &answers)).unwrap());
}

#[test]
fn json() {
    let answers = Answers::given(&[
        json!({"subject": "shop/web", "paths": [cluster_ip(1..=1)]}),
        json!({"subject": "shop/web", "findings": [{"level": "error", "reason": "Gone"}]}),
    ]);
    insta::assert_snapshot!(Format::Json.show(&ClusterExplanation::of("web", &answers)).unwrap());
}
