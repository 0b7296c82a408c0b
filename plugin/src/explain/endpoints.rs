//! Each endpoint's figures, summed over the nodes that send to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::Value;

use crate::output::{Page, plural};

const HEAD: [&str; 7] = ["ENDPOINT", "NODE", "STATE", "FLOWS", "FAILURES", "SLOWEST", "PROBLEM"];

#[derive(Default)]
struct Total<'a> {
    node: &'a str,
    states: BTreeSet<&'a str>,
    flows: Option<u64>,
    failures: Option<u64>,
    /// The longest time to answer that any node has measured, in microseconds.
    slowest: Option<u64>,
    /// Each problem, with the nodes that have it.
    problems: BTreeMap<&'a str, BTreeSet<&'a str>>,
}

impl<'a> Total<'a> {
    fn add(&mut self, seen_from: &'a str, endpoint: &'a Value) {
        self.node = endpoint["node"].as_str().unwrap_or("<none>");
        self.states.extend(endpoint["state"].as_str());
        for (sum, name) in [(&mut self.flows, "flows"), (&mut self.failures, "failures")] {
            *sum = sum.iter().copied().chain(endpoint[name].as_u64()).reduce(u64::saturating_add);
        }
        self.slowest = self.slowest.max(endpoint["answerMicros"].as_u64());
        if let Some(problem) = endpoint["problem"].as_str() {
            self.problems.entry(problem).or_default().insert(seen_from);
        }
    }

    fn row(&self, name: &str, page: &Page) -> [String; HEAD.len()] {
        let figure = |value: Option<u64>| value.map(|it| it.to_string());
        let problems = self.problems.iter();
        let problems = problems.map(|(what, nodes)| format!("{what} (from {})", page.list(nodes)));
        [
            Some(name.into()),
            Some(self.node.into()),
            Some(page.list(&self.states)),
            figure(self.flows),
            figure(self.failures),
            self.slowest.map(|micros| format!("{:.1?}", Duration::from_micros(micros))),
            problems.reduce(|all, next| format!("{all}; {next}")),
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".into()))
    }
}

/// Takes each node's name and endpoints. Older agents give none.
pub fn render<'a>(nodes: impl Iterator<Item = (&'a str, &'a [Value])>, page: &mut Page) {
    let mut totals = BTreeMap::<_, Total>::new();
    for (node, endpoints) in nodes {
        for endpoint in endpoints {
            let name = ["endpoint", "protocol"].iter().filter_map(|field| endpoint[field].as_str());
            totals.entry(name.collect::<Vec<_>>().join("/")).or_default().add(node, endpoint);
        }
    }
    if totals.is_empty() {
        return;
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|(_, total)| total.problems.is_empty());
    let shown = totals.iter().take(page.most());
    let rows: Vec<_> = shown.map(|(name, total)| total.row(name, page)).collect();
    let hidden = totals.len() - rows.len();
    page.blank();
    page.table(&HEAD, rows);
    if hidden > 0 {
        page.line(format!("-o wide shows {}.", plural(hidden, "more endpoint")));
    }
}
