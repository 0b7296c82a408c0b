//! The nodes' findings, with those that several share stated once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::output::Page;

/// The gravest first. A level that is not here comes last.
const LEVELS: [&str; 4] = ["error", "warning", "unknown", "note"];

/// One of `weir status`, which has a `check`, or of `weir explain`, which has a `reason`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Finding {
    pub level: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    check: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
}

impl Finding {
    pub fn is_error(&self) -> bool {
        self.level == "error"
    }

    fn name(&self) -> &str {
        self.check.as_deref().or(self.reason.as_deref()).unwrap_or_default()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shared<'a> {
    /// As the first of the nodes words it.
    #[serde(flatten)]
    pub finding: &'a Finding,
    pub nodes: Vec<&'a str>,
    /// Whether the other nodes give other counts or ages.
    figures_differ: bool,
}

/// Takes each node's name and findings. Returns the gravest and most widespread first.
pub fn merge<'a>(nodes: impl Iterator<Item = (&'a str, &'a [Finding])>) -> Vec<Shared<'a>> {
    let mut groups = BTreeMap::new();
    for (node, findings) in nodes {
        // One node's findings stay apart, however alike they read.
        let mut seen = BTreeMap::<_, usize>::new();
        for finding in findings {
            let texts = [Some(&finding.message), finding.remedy.as_ref()];
            let texts = texts.map(|text| text.map(|text| without_figures(text)));
            let key = (&finding.level, finding.name(), &finding.service, texts);
            let occurrence = *seen.entry(key.clone()).and_modify(|count| *count += 1).or_default();
            let shared = groups.entry((key, occurrence)).or_insert_with(|| Shared {
                finding,
                nodes: Vec::new(),
                figures_differ: false,
            });
            shared.nodes.push(node);
            shared.figures_differ |= shared.finding.message != finding.message;
        }
    }
    let mut merged: Vec<_> = groups.into_values().collect();
    merged.sort_by_key(|shared| {
        let gravity = LEVELS.iter().position(|level| *level == shared.finding.level);
        (gravity.unwrap_or(LEVELS.len()), std::cmp::Reverse(shared.nodes.len()))
    });
    merged
}

/// Blanks counts and ages, which differ between nodes that have the same trouble. Addresses, ports
/// and names stay: they tell one trouble from another.
fn without_figures(text: &str) -> String {
    let (mut words, mut previous, mut was_figure) = (Vec::new(), "", false);
    for word in text.split(' ') {
        let bare = word.trim_start_matches('(').trim_end_matches(['.', ',', ':', ';', ')']);
        let is_figure = bare.starts_with(|c: char| c.is_ascii_digit())
            && bare.chars().all(|c| c.is_ascii_digit() || ".%dhms".contains(c))
            && bare.matches('.').count() <= 1
            && !matches!(previous, "port" | "Port" | "ports");
        words.push(match (is_figure, was_figure) {
            (true, _) => "#",
            // The noun may be a plural.
            (false, true) => bare.trim_end_matches('s'),
            (false, false) => word,
        });
        (previous, was_figure) = (word, is_figure);
    }
    words.join(" ")
}

pub fn render(findings: &[Shared], answered: usize, page: &mut Page) {
    for Shared { finding, nodes, figures_differ } in findings {
        let about = finding.service.as_ref().map(|service| format!(", {service}"));
        let figures = figures_differ.then(|| format!(", with the figures of {}", nodes[0]));
        page.blank();
        page.line(format!(
            "{} ({}{}) on {}{}:",
            finding.level,
            finding.name(),
            about.unwrap_or_default(),
            page.nodes(nodes, answered),
            figures.unwrap_or_default(),
        ));
        page.line(format!("  {}", finding.message));
        if let Some(remedy) = &finding.remedy {
            page.line(format!("  -> {remedy}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::without_figures;

    #[test]
    fn figures_do_not_set_findings_apart_but_addresses_and_names_do() {
        for (one, other, alike) in [
            ("1 packet just now: no_route.", "27 packets just now: no_route.", true),
            ("It has been down for 5s.", "It has been down for 2m10s.", true),
            ("weir_flows is 91% full", "weir_flows is 97% full", true),
            ("2 packets just now: no_route.", "2 packets just now: no_endpoints.", false),
            ("10.0.0.1:80 refuses", "10.0.0.1:81 refuses", false),
            ("no route to 10.0.0.1.", "no route to 10.0.0.2.", false),
            ("no route to 2001::1.", "no route to 2001::2.", false),
            ("Nothing listens on port 80.", "Nothing listens on port 81.", false),
            ("eth0 lacks a hook", "eth1 lacks a hook", false),
        ] {
            assert_eq!(without_figures(one) == without_figures(other), alike, "{one} / {other}");
        }
    }
}
