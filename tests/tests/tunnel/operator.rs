//! The commands show the tunnel from both ends.

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use weir_tests::{Endpoint, Family, Node, Process, eventually, stdout_of};

use super::*;

fn first_line(output: &str) -> Option<Value> {
    serde_json::from_str(output.lines().find(|line| line.starts_with('{'))?).ok()
}

#[test]
fn explain_services_flows_and_trace_show_both_ends() {
    let lab = Lab::builder().start();
    let nameless = Endpoint { node: None, ..lab.b2.endpoint() };
    let absent = Endpoint { node: Some("n3".into()), ..lab.c2.endpoint() };
    let mixed = service(&lab, "dsr", &[]).endpoints([lab.a1.endpoint(), nameless, absent]);
    let mixed = lab.deploy(mixed.named("mixed"));
    let web = deploy(
        &lab,
        service(&lab, "tunnel", &[&lab.b1]).named("web").annotated("algorithm", "maglev"),
    );
    let manifests = format!("--manifests={}", lab.cluster.manifests().display());
    let ask = |node: &Node, words: &[&str]| {
        let mut command = node.weir(words);
        stdout_of(command.args([&manifests, "--hostname-override", &node.name]))
    };
    let explained = [(&lab.n1, &web), (&lab.n2, &web), (&lab.n1, &mixed)].map(|(node, service)| {
        let subject = format!("{}/tcp", service.vip(Family::V4));
        ask(node, &["explain", &subject, "--from", "198.51.100.10"])
    });
    let listed = stdout_of(&mut lab.n1.weir(&["services", "web"]));
    insta::assert_snapshot!(format!("{}\n{listed}", explained.join("\n")));
    lab.nodes().into_iter().for_each(|node| drop(ask(node, &["verify"])));

    let probe = lab.client.tcp(web.vip(Family::V4));
    let (flow, _) = probe.hold();
    let backend = lab.b1.at(Family::V4, 8080);
    for (node, path, entry, outcome) in [
        (&lab.n1, "to-tunnel", Value::Null, "encapsulated"),
        (&lab.n2, "from-tunnel", json!(lab.n1.addresses.v4), "decapsulated"),
    ] {
        let client = flow.local().to_string();
        let shown = eventually(|| {
            let words = ["flows", "web", "-o", "json", "--client", &client];
            first_line(&stdout_of(&mut node.weir(&words))).context("there is no flow")
        });
        let fields = ["path", "source", "backend", "entryNode", "state"].map(|it| &shown[it]);
        assert_eq!(json!(fields), json!([path, client, backend, entry, "established"]));

        let log = lab.folder().join(format!("{}-trace.log", node.name));
        let trace = Process::start(node.weir(&["trace", "web", "-o", "json"]), &log);
        let event = eventually(|| {
            probe.ask()?;
            let event = first_line(&trace.log()).context("nothing is traced")?;
            ensure!(event["type"] == "packet", "{event}");
            Ok(event)
        });
        let fields = [&event["outcome"], &event["newFlow"], &event["translated"]["destination"]];
        assert_eq!(json!(fields), json!([outcome, true, backend]));
    }
}
