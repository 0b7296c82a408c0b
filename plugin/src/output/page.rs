//! Lines and tables for people.

use std::fmt::Display;

use comfy_table::{Table, presets};

use super::escape;

/// How much of a list is shown without `-o wide`.
const SHORT_LIST: usize = 6;

pub struct Page {
    pub wide: bool,
    text: String,
}

impl Page {
    pub fn new(wide: bool) -> Self {
        Self { wide, text: String::new() }
    }

    pub fn line(&mut self, text: impl AsRef<str>) {
        self.text.push_str(escape(text.as_ref()).trim_end());
        self.text.push('\n');
    }

    /// Parts two paragraphs, if there are two.
    pub fn blank(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// Columns past the end of `head` are left out.
    pub fn table<const N: usize>(
        &mut self,
        head: &[&str],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(head);
        for row in rows {
            table.add_row(row.iter().take(head.len()).map(|cell| escape(cell)));
        }
        for column in table.column_iter_mut() {
            column.set_padding((0, 3));
        }
        table.lines().for_each(|line| self.line(line));
    }

    /// How many items of a list to show.
    pub fn most(&self) -> usize {
        if self.wide { usize::MAX } else { SHORT_LIST }
    }

    pub fn list(&self, items: impl IntoIterator<Item = impl Display>) -> String {
        abridge(items, self.most())
    }

    /// Names some of the `answered` nodes.
    pub fn nodes(&self, nodes: &[&str], answered: usize) -> String {
        if nodes.len() == answered && answered > 1 {
            format!("all {answered} nodes")
        } else {
            self.list(nodes)
        }
    }

    pub fn finish(mut self) -> String {
        if self.text.ends_with("\n\n") {
            self.text.pop();
        }
        self.text
    }
}

pub fn abridge(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
