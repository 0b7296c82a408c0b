//! Runs the commands that the plugin's page shows.

use std::fs;

use anyhow::ensure;
use weir_tests::eventually_within;

use crate::support::{PATIENCE, Ran, Stage, repository};

#[test]
fn the_examples_work() {
    let stage = Stage::new();
    stage.deploy(stage.shop("web").backends(&[&stage.a1, &stage.b1]));
    let page = fs::read_to_string(repository("docs/plugin.md")).unwrap();
    let blocks = page.split("```sh\n").skip(1);
    let examples: Vec<_> = blocks.flat_map(|it| it.split("```").next().unwrap().lines()).collect();
    assert!(examples.len() >= 4, "{examples:?}");
    for example in examples {
        // They have the usual timeouts, which a machine that stalls may reach.
        let ran = eventually_within(PATIENCE, || {
            let ran = Ran::of(stage.shell(example));
            ensure!(ran.code == 0, "{example}: {ran}");
            Ok(ran)
        });
        let expected = match example.split(' ').nth(2) {
            Some("explain") => "shop/web is the same on 2 nodes",
            Some("trace") => "Tracing 2 nodes",
            Some("report") => "Wrote the reports of 2 nodes",
            _ => "n1",
        };
        assert!(ran.to_string().contains(expected), "{example} does not say {expected:?}: {ran}");
    }
}
