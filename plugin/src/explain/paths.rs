//! Groups the nodes by what they do with each frontend's connections.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::output::{Page, plural};

/// One frontend on one node. Its `steps` name the node's own addresses, so they are not compared.
#[derive(Deserialize)]
pub struct Path {
    #[serde(flatten)]
    frontend: Frontend,
    #[serde(default)]
    routes: Vec<Route>,
}

#[derive(Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Frontend {
    service: String,
    kind: String,
    #[serde(rename = "frontend")]
    address: String,
    port_name: String,
}

#[derive(Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(default)]
struct Route {
    client: String,
    outcome: String,
    backends: BTreeSet<String>,
    masqueraded: bool,
}

#[derive(Serialize)]
pub struct Comparison<'a> {
    #[serde(flatten)]
    frontend: &'a Frontend,
    /// The most common first.
    variants: Vec<Variant<'a>>,
}

#[derive(Serialize)]
struct Variant<'a> {
    nodes: Vec<&'a str>,
    /// `None` on nodes that lack the frontend.
    routes: Option<&'a [Route]>,
}

impl Comparison<'_> {
    pub fn differs(&self) -> bool {
        self.variants.len() > 1
    }
}

/// Takes each node's name and paths. Returns the frontends that differ first.
pub fn compare<'a>(nodes: impl Iterator<Item = (&'a str, &'a [Path])>) -> Vec<Comparison<'a>> {
    let by_frontend = |paths: &'a [Path]| -> BTreeMap<_, _> {
        paths.iter().map(|path| (&path.frontend, &*path.routes)).collect()
    };
    let nodes: Vec<_> = nodes.map(|(node, paths)| (node, by_frontend(paths))).collect();
    let frontends: BTreeSet<_> =
        nodes.iter().flat_map(|(_, paths)| paths.keys().copied()).collect();
    let mut comparisons = Vec::new();
    for frontend in frontends {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (node, paths) in &nodes {
            groups.entry(paths.get(frontend).copied()).or_default().push(*node);
        }
        let mut variants: Vec<_> =
            groups.into_iter().map(|(routes, nodes)| Variant { nodes, routes }).collect();
        variants.sort_by_key(|variant| (Reverse(variant.nodes.len()), variant.nodes[0]));
        comparisons.push(Comparison { frontend, variants });
    }
    comparisons.sort_by_key(|comparison| !comparison.differs());
    comparisons
}

pub fn render(comparisons: &[Comparison], subject: &str, answered: usize, page: &mut Page) {
    for comparison in comparisons.iter().take(page.most()) {
        let Frontend { service, kind, address, port_name } = comparison.frontend;
        let owner = (service != subject).then(|| format!(" of {service}"));
        let port = (!port_name.is_empty()).then(|| format!(", port {port_name}"));
        let verdict = comparison.differs().then(|| ": nodes differ".into());
        let details: String = [owner, port, verdict].into_iter().flatten().collect();
        page.blank();
        page.line(format!("{kind} {address}{details}"));
        render_variants(&comparison.variants, answered, page);
    }
    if let Some(rest) = comparisons.get(page.most()..).filter(|rest| !rest.is_empty()) {
        let differing = rest.iter().filter(|comparison| comparison.differs()).count();
        let more = plural(rest.len(), "more frontend");
        page.blank();
        page.line(format!("-o wide shows {more}; nodes differ on {differing} of them."));
    }
}

fn render_variants(variants: &[Variant], answered: usize, page: &mut Page) {
    let usual = variants[0].routes.unwrap_or_default();
    for (index, variant) in variants.iter().enumerate().take(page.most()) {
        page.line(format!("  On {}:", page.nodes(&variant.nodes, answered)));
        let Some(routes) = variant.routes else {
            page.line("    there is no such frontend");
            continue;
        };
        // Clients that fare alike share a line.
        let mut fates: Vec<(String, Vec<&str>)> = Vec::new();
        for route in routes {
            let usual = usual.iter().find(|it| index > 0 && it.client == route.client);
            let fate = fate(route, usual, page);
            match fates.iter_mut().find(|(known, _)| *known == fate) {
                Some((_, clients)) => clients.push(&route.client),
                None => fates.push((fate, vec![&route.client])),
            }
        }
        for (fate, clients) in fates {
            page.line(format!("    from {}: {fate}", clients.join(", ")));
        }
    }
    if let Some(rest) = variants.get(page.most()..).filter(|rest| !rest.is_empty()) {
        let nodes = page.list(rest.iter().flat_map(|variant| &variant.nodes));
        page.line(format!("  -o wide shows {nodes}."));
    }
}

/// `usual` is the same client's route on most nodes.
fn fate(route: &Route, usual: Option<&Route>, page: &Page) -> String {
    let mut fate = route.outcome.clone();
    if !route.backends.is_empty() {
        fate = format!("{fate} to {}", page.list(&route.backends));
    }
    // A list that is cut short may hide the very difference.
    if let Some(usual) = usual.filter(|_| route.backends.len() > page.most()) {
        for (word, one, other) in [("with", route, usual), ("without", usual, route)] {
            let only = page.list(one.backends.difference(&other.backends));
            if !only.is_empty() {
                fate = format!("{fate} ({word} {only})");
            }
        }
    }
    if route.masqueraded { fate + ", masqueraded" } else { fate }
}
