//! Holds the layers of `docs/architecture.md` apart, by reading the source.

mod rules;
mod tree;

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use rules::{Layers, banned_paths, breaches, circles};
use tree::Tree;

const AGENT: &Layers = &[
    ("suggest", ""),
    ("text", ""),
    ("units", ""),
    ("config", "text"),
    ("logging", "config"),
    ("metrics", ""),
    ("http", "config metrics"),
    ("model", ""),
    ("k8s", "config model suggest text"),
    ("plan", "model"),
    ("netlink", ""),
    ("host", "netlink"),
    ("dataplane", "netlink plan"),
    ("node_config", "config host model"),
    ("inspect", "config dataplane host http model netlink node_config plan suggest units"),
    ("conntrack", "dataplane netlink"),
    ("node", "config dataplane host node_config"),
    ("tunnel", "dataplane model text"),
    ("failover", "dataplane model"),
    ("migrate", "config conntrack dataplane host http netlink"),
    (
        "run",
        "config conntrack dataplane failover host http k8s metrics migrate model node node_config plan tunnel",
    ),
    ("cli", "config dataplane http inspect k8s logging migrate model node_config run units"),
];

/// No stage uses another.
const PROGRAMS: &Layers = &[
    ("sys", ""),
    ("packet", ""),
    ("maps", "sys"),
    ("allowance", "maps sys"),
    ("clock", "maps sys"),
    ("report", "maps sys"),
    ("context", "maps packet sys"),
    ("parse", "context maps packet report sys"),
    ("conntrack", "clock context maps packet report sys"),
    ("lb", "clock context maps packet report sys"),
    ("nat", "context packet sys"),
    ("forward", "allowance clock context maps packet report sys"),
    ("tunnel", "context maps packet"),
    (
        "hooks",
        "allowance clock conntrack context forward lb maps nat packet parse report sys tunnel",
    ),
];

static AGENT_TREE: LazyLock<Tree> = LazyLock::new(|| read("agent/src/lib.rs"));

/// By the path from the workspace to a crate's root file.
fn read(root: &str) -> Tree {
    Tree::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(root))
}

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[track_caller]
fn assert_layered(tree: &Tree, layers: &Layers) {
    let compat = layers.iter().flat_map(|(layer, _)| banned_paths(tree, layer, &["compat"]));
    assert_none(&[breaches(tree, layers), circles(tree), compat.collect()].concat());
}

#[test]
fn the_agent_keeps_its_layers() {
    assert_layered(&AGENT_TREE, AGENT);
}

#[test]
fn the_programs_keep_their_stages_apart() {
    assert_layered(&read("dataplane-ebpf/src/main.rs"), PROGRAMS);
}

#[test]
fn the_abi_has_no_circle() {
    assert_none(&circles(&read("dataplane-ebpf/abi/src/lib.rs")));
}

#[test]
fn the_model_and_the_planner_are_pure() {
    let clocks = ["std::time::Instant::now", "std::time::SystemTime::now"];
    let system = ["std::env", "std::fs", "std::os", "std::process", "std::thread"];
    let crates = ["aya", "fastrand", "kube", "libc", "nix", "tokio", "tracing"];
    let banned = [&clocks[..], &system, &crates].concat();
    assert_none(&["model", "plan"].map(|layer| banned_paths(&AGENT_TREE, layer, &banned)).concat());
}

#[test]
fn each_kind_of_fault_is_found() {
    let folder = tempfile::tempdir().unwrap();
    for (file, source) in [
        ("lib.rs", "mod compat; mod high; mod low; mod stray;"),
        ("high.rs", "mod inner; pub use inner::Thing; pub use crate::compat::*;"),
        ("high/inner.rs", "use crate::low; pub struct Thing(low::Part);"),
        ("low.rs", "use std::fs; fn f() { dbg!(crate::high::Thing::new(), fs::read()); }"),
        ("stray.rs", "use crate::high::Old; #[cfg(test)] mod tests { use crate::high::Thing; }"),
    ] {
        let path = folder.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, source).unwrap();
    }
    let tree = Tree::read(&folder.path().join("lib.rs"));
    let layers = [("high", "low"), ("low", "")];
    assert_eq!(breaches(&tree, &layers), ["stray has no row", "low uses high::inner"]);
    assert_eq!(circles(&tree), ["a circle: high, low", "a circle: high::inner, low"]);
    assert_eq!(banned_paths(&tree, "low", &["std::fs::read"]), ["low uses std::fs::read"]);
    assert_eq!(banned_paths(&tree, "stray", &["compat"]), ["stray uses compat"]);
}
