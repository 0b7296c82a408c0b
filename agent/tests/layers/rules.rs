//! What a tree of modules may not do. Each check returns its faults as sentences.

use std::collections::{BTreeMap, BTreeSet};

use crate::tree::{Name, Tree};

/// Each top-level module, with the others that it may use, between spaces.
pub type Layers = [(&'static str, &'static str)];

fn shown(name: &Name) -> String {
    if name.is_empty() { "the root".into() } else { name.join("::") }
}

/// Every top-level module must have a row, and use only what its row allows.
pub fn breaches(tree: &Tree, layers: &Layers) -> Vec<String> {
    let rows: BTreeMap<_, _> = layers.iter().copied().collect();
    let found: BTreeSet<_> = tree.files().into_iter().filter_map(|file| file.first()).collect();
    let unlisted = found.iter().filter(|layer| !rows.contains_key(layer.as_str()));
    let mut faults: Vec<_> = unlisted.map(|layer| format!("{layer} has no row")).collect();
    for (user, used) in tree.uses().union(&tree.exports()) {
        let (Some(upper), Some(lower)) = (user.first(), used.first()) else { continue };
        let allows = |row: &&str| row.split_whitespace().any(|allowed| allowed == lower);
        if upper != lower && !rows.get(upper.as_str()).is_some_and(allows) {
            faults.push(format!("{} uses {}", shown(user), shown(used)));
        }
    }
    faults
}

/// Looks among the files, and among the directories at each depth.
pub fn circles(tree: &Tree) -> Vec<String> {
    let uses = tree.uses();
    let deepest = tree.files().into_iter().map(Vec::len).max().unwrap_or(0);
    let mut found = BTreeSet::new();
    for depth in 1..=deepest {
        let cut = |name: &Name| shown(&name.iter().take(depth).cloned().collect());
        let mut graph = BTreeMap::<_, BTreeSet<_>>::new();
        for (user, used) in uses.iter().map(|(user, used)| (cut(user), cut(used))) {
            if user != used {
                graph.entry(user).or_default().insert(used);
            }
        }
        let reach: BTreeMap<_, _> = graph.keys().map(|it| (it, reachable(&graph, it))).collect();
        for (start, reached) in &reach {
            let leads_back = |it: &&String| reach.get(it).is_some_and(|back| back.contains(start));
            let circle: Vec<_> = reached.iter().copied().filter(leads_back).cloned().collect();
            if !circle.is_empty() {
                found.insert(format!("a circle: {}", circle.join(", ")));
            }
        }
    }
    found.into_iter().collect()
}

fn reachable<'a>(
    graph: &'a BTreeMap<String, BTreeSet<String>>,
    from: &str,
) -> BTreeSet<&'a String> {
    let (mut reached, mut next) = (BTreeSet::new(), Vec::from_iter(&graph[from]));
    while let Some(module) = next.pop() {
        if reached.insert(module) {
            next.extend(graph.get(module).into_iter().flatten());
        }
    }
    reached
}

/// The uses, within a layer, of paths that start with any of `banned`.
pub fn banned_paths(tree: &Tree, layer: &str, banned: &[&str]) -> Vec<String> {
    let is_banned =
        |path: &str| banned.iter().any(|it| format!("{path}::").starts_with(&format!("{it}::")));
    let paths = tree.foreign_paths(layer).into_iter();
    paths
        .filter(|(_, path)| is_banned(path))
        .map(|(file, path)| format!("{} uses {path}", shown(&file)))
        .collect()
}
