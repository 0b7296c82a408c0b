use anyhow::ensure;
use serde_json::json;
use weir_tests::{Family, Signal, Slice, eventually_within, tools};

use crate::support::{PATIENCE, Stage, column, running};

#[test]
fn shows_where_nodes_differ() {
    let stage = Stage::new();
    let web = stage.deploy(stage.shop("web").backends(&[&stage.a1, &stage.b1]));
    let local = stage.service().named("web").backends(&[&stage.a1]);
    stage.deploy(local.with("internalTrafficPolicy", "Local"));
    // Traffic on one node alone is no difference.
    let _held = stage.c1.tcp(web.cluster_ip(Family::V4)).hold();

    let same = stage.run("explain web -n shop");
    same.says(0, &["shop/web is the same on 2 nodes.", "On all 2 nodes:"]);
    let address =
        format!("{} --from {}", web.cluster_ip(Family::V4), stage.client.address(Family::V4));
    let by_address = stage.json(&format!("explain {address}"), 0);
    assert_eq!(column(&by_address["paths"][0]["variants"][0]["routes"], "client"), ["outside"]);

    let backend = stage.a1.at(Family::V4, 8080);
    stage.run("explain default/web").says(
        1,
        &[
            "default/web differs among 2 nodes.",
            "error (NoLocalEndpoint, default/web) on n2:",
            &format!("forwarded to {backend}"),
            "On n2:\n from pod, node, outside: dropped",
        ],
    );
    let differing = stage.json("explain default/web", 1);
    let variants = &differing["paths"][0]["variants"];
    assert_eq!([&variants[0]["nodes"], &variants[1]["nodes"]], [&json!(["n1"]), &json!(["n2"])]);

    let slip = stage.run("explain shop/wbe");
    slip.says(2, &["No answer from n1, n2: no Service shop/wbe; did you mean shop/web?"]);

    stage.add_node("down", Some(&running()));
    stage.run("explain shop/web").says(3, &["is the same on 2 nodes.", "No answer from down"]);

    stage.n2.stop(Signal::SIGKILL);
    stage.deploy(web.backends(&[&stage.a2]));
    let behind = stage.json("explain shop/web", 1);
    let findings = behind["findings"].as_array().unwrap();
    let missed = findings.iter().find(|finding| finding["reason"] == "NotProgrammed").unwrap();
    assert_eq!((&behind["differs"], &missed["nodes"]), (&json!(true), &json!(["n2"])));
}

#[test]
fn names_a_backend_that_refuses_once_for_all_nodes() {
    let stage = Stage::new();
    let web = stage.shop("web").slices([Slice::of(&[&stage.b1]).on_port(9)]);
    let (web, backend) = (stage.deploy(web), stage.b1.at(Family::V4, 9));
    // A finding lasts only while its failures are recent.
    eventually_within(PATIENCE, || {
        for (client, tries) in [(&stage.c1, 5), (&stage.c2, 8)] {
            (0..tries).for_each(|_| drop(client.tcp(web.cluster_ip(Family::V4)).ask()));
        }
        let ran = stage.run("explain shop/web --port tcp --all");
        let mut rows = ran.stdout.lines().filter(|it| it.starts_with(&format!("{backend}/TCP")));
        ensure!(rows.any(|row| row.contains("refuses") && row.ends_with("(from n1, n2)")), "{ran}");
        ensure!(
            ran.stdout.contains("is the same on 2 nodes") && !ran.stdout.contains("UDP"),
            "{ran}"
        );
        let ran = stage.run("status --all");
        ensure!(ran.stdout.contains("warning (backends) on all 2 nodes"), "{ran}");
        Ok(())
    });
}

#[test]
fn compares_with_a_node_of_the_last_release() {
    let mut stage = Stage::new();
    stage.deploy(stage.shop("web").backends(&[&stage.a1]));
    stage.set_runtime("n2", stage.container(&stage.n2, tools::released()));
    let mixed = stage.json("explain web", 0);
    assert_eq!(mixed["paths"][0]["variants"][0]["nodes"], json!(["n1", "n2"]), "{mixed:#}");
    let ran = stage.run("explain web --node n2 --port 80");
    ran.says(2, &["No answer from n2: unexpected argument '--port'", "too old"]);
}
