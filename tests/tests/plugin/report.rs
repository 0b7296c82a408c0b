use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;
use weir_tests::stdout_of;

use crate::support::{Stage, column, running};

#[test]
fn merges_the_nodes_archives_with_an_index() {
    let mut stage = Stage::new();
    stage.deploy(stage.shop("web").backends(&[&stage.a1, &stage.b1]));
    stage.deploy(stage.service().named("web"));
    stage.add_node("down", Some(&running()));
    stage.add_node("odd", Some(&running()));
    let folder = stage.folder().to_owned();
    stage.set_runtime("odd", move |_| {
        let mut tar = Command::new("tar");
        tar.args(["-czP", "--transform=s,^,top/../../,", "config.conf"]).current_dir(&folder);
        tar
    });

    let ran = stage.run("report web:tcp -n shop --file all.tar.gz");
    ran.says(
        3,
        &[
            "No answer from down",
            "No answer from odd: its archive is refused: top/../../config.conf",
            "Wrote the reports of 2 nodes to all.tar.gz.",
        ],
    );
    let mode = fs::metadata(stage.folder().join("all.tar.gz")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    let member = |archive: &str, path: &str| {
        let pattern = format!("weir-report-*/{path}");
        let flags = ["--wildcards", "--no-wildcards-match-slash", "-xzOf", archive, &pattern];
        stdout_of(Command::new("tar").args(flags).current_dir(stage.folder()))
    };
    for node in ["n1", "n2"] {
        let explanation = member("all.tar.gz", &format!("nodes/{node}/explain-1.txt"));
        assert!(explanation.starts_with(&format!("shop/web on node {node}")), "{explanation}");
    }
    let index = member("all.tar.gz", "index.txt");
    for phrase in ["nodes/n2", "weir-n2", "status.json", "No answer from down"] {
        assert!(index.contains(phrase), "no {phrase} in {index}");
    }
    let index: Value = serde_json::from_str(&member("all.tar.gz", "index.json")).unwrap();
    assert_eq!(column(&index["nodes"], "node"), ["n1", "n2"]);
    assert_eq!(column(&index["unanswered"], "reason"), ["ExecFailed", "BadAnswer"]);

    let piped = stage.run("report --node n2 --file - > piped.tar.gz");
    assert_eq!((piped.code, &*piped.stderr), (0, "Wrote the reports of 1 node.\n"));
    assert!(member("piped.tar.gz", "nodes/n2/services.txt").contains("web"));

    assert!(stage.refusal("report --file all.tar.gz").contains("all.tar.gz exists"));
    assert!(stage.refusal("report --file no/such.tar.gz").contains("cannot make no/such.tar.gz"));
    assert_eq!(stage.json("report --node down --file none.tar.gz", 2)["file"], Value::Null);
    assert!(!stage.folder().join("none.tar.gz").exists());
}
