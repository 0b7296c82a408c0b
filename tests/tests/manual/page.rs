//! Finds the Markdown files, and tells their prose from their commands.

use std::fs;
use std::path::{Path, PathBuf};

/// A block in any other language, such as `console`, might hold commands that nothing runs.
const NOT_COMMANDS: [&str; 4] = ["json", "promql", "text", "yaml"];

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub struct Page {
    /// From the repository's root.
    pub path: PathBuf,
    /// All that is outside fenced blocks.
    pub prose: String,
    /// The statements of each `sh` block.
    pub blocks: Vec<Vec<String>>,
}

impl Page {
    /// Those at the root, and those anywhere below `docs`.
    pub fn all() -> Vec<Self> {
        let mut pages = Vec::new();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(repository().join(&folder)).unwrap().map(Result::unwrap) {
                let path = folder.join(entry.file_name());
                if path.extension().is_some_and(|it| it == "md") {
                    pages.push(Self::parse(path, &fs::read_to_string(entry.path()).unwrap()));
                } else if path.starts_with("docs") && entry.path().is_dir() {
                    folders.push(path);
                }
            }
        }
        assert!(pages.len() > 10, "only {} pages were found", pages.len());
        pages.sort_by(|a, b| a.path.cmp(&b.path));
        pages
    }

    pub fn parse(path: impl Into<PathBuf>, text: &str) -> Self {
        let mut page = Self { path: path.into(), prose: String::new(), blocks: Vec::new() };
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            let Some(language) = line.trim_start().strip_prefix("```") else {
                page.prose.extend([line, "\n"]);
                continue;
            };
            let block: Vec<_> = lines.by_ref().take_while(|it| it.trim() != "```").collect();
            if language == "sh" {
                page.blocks.push(statements(&block));
            } else {
                assert!(
                    NOT_COMMANDS.contains(&language) || page.has_its_own_test(),
                    "{}: mark the `{language}` block as `sh`, or one of {NOT_COMMANDS:?}",
                    page.path.display()
                );
            }
        }
        page
    }

    /// The plugin's commands need an agent on each node.
    pub fn has_its_own_test(&self) -> bool {
        self.path == Path::new("docs/plugin.md")
    }
}

/// The pieces of code within some prose.
pub fn spans(prose: &str) -> impl Iterator<Item = &str> {
    prose.split('`').skip(1).step_by(2)
}

/// Drops comments, and joins the lines of a continued command, a pipeline or a function.
fn statements(lines: &[&str]) -> Vec<String> {
    let mut statements = Vec::new();
    let mut open = String::new();
    for line in lines.iter().map(|line| line.trim()).filter(|line| !line.starts_with('#')) {
        let line = line.split_once(" #").map_or(line, |(code, _)| code.trim_end());
        if let Some(start) = line.strip_suffix('\\') {
            open.push_str(start);
            continue;
        }
        open.push_str(line);
        if line.ends_with('|') || (open.contains("() {") && line != "}") {
            open.push('\n');
        } else if !open.is_empty() {
            statements.push(std::mem::take(&mut open));
        }
    }
    assert!(open.is_empty(), "this statement does not end: {open}");
    statements
}

#[test]
fn a_statement_may_span_lines() {
    let text = "Do:\n```sh\n# first\na \\\n  b  # why\n\nc |\n  d\nf() {\n  g\n}\n```\nDone.\n";
    let page = Page::parse("page.md", text);
    assert_eq!(page.blocks, [["a b", "c |\nd", "f() {\ng\n}"]]);
    assert_eq!(page.prose, "Do:\nDone.\n");
}

#[test]
#[should_panic(expected = "mark the `console` block as `sh`")]
fn commands_cannot_hide_in_another_kind_of_block() {
    Page::parse("page.md", "```console\n$ weir status\n```\n");
}
