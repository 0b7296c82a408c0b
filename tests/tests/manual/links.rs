//! Every relative link leads to a file, and every anchor to a heading.

use std::fs;

use crate::page::{Page, repository};

/// As GitHub derives them from the headings.
fn anchors(page: &Page) -> Vec<String> {
    let headings = page.prose.lines().filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.chars().filter(|&it| it.is_alphanumeric() || "-_".contains(it)).collect()
    };
    headings.map(anchor).collect()
}

fn targets(page: &Page) -> Vec<String> {
    let without_code: String = page.prose.split('`').step_by(2).collect();
    let links = without_code.split("](").skip(1).filter_map(|rest| rest.split_once(')'));
    links.map(|(target, _)| target.to_owned()).filter(|target| !target.contains("://")).collect()
}

fn resolves(page: &Page, target: &str) -> bool {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let has_anchor = |page: &Page| anchors(page).iter().any(|it| it == anchor);
    let path = repository().join(&page.path).with_file_name(file);
    match (file, anchor) {
        ("", _) => has_anchor(page),
        (_, "") => path.exists(),
        _ => fs::read_to_string(&path).is_ok_and(|text| has_anchor(&Page::parse(path, &text))),
    }
}

fn broken(page: &Page) -> Vec<String> {
    targets(page).into_iter().filter(|target| !resolves(page, target)).collect()
}

#[test]
fn every_link_resolves() {
    let pages = Page::all();
    let faults = pages.iter().map(|page| (&page.path, broken(page)));
    let faults: Vec<_> = faults.filter(|(_, targets)| !targets.is_empty()).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_readme_leads_to_every_page() {
    let pages = Page::all();
    let (readme, others): (Vec<_>, Vec<_>) =
        pages.iter().partition(|page| page.path.as_os_str() == "README.md");
    let linked = targets(readme[0]);
    for path in others.iter().map(|page| page.path.to_str().unwrap()) {
        assert!(linked.iter().any(|target| target == path), "README.md has no link to {path}");
    }
}

#[test]
fn a_missing_file_or_heading_is_found() {
    let text = "## The `weir/x` key's use\n\
        [a](#the-weirx-keys-use) [b](#none) [c](../README.md#licence) [d](../README.md#none)\n\
        [e](none.md) [f](plots) [g](https://example.com/none) `[h](code)`";
    assert_eq!(
        broken(&Page::parse("docs/page.md", text)),
        ["#none", "../README.md#none", "none.md"]
    );
}
