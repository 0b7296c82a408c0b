//! Prints the nodes' events as they come.

use std::fmt::Write;
use std::num::NonZeroU64;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::Receiver;

use crate::cluster::Agent;
use crate::output::{Format, Page, escape, print};
use crate::unanswered::{self, Unanswered};

/// With the room that each starts with, so that a stream's columns seldom move. The last is wide.
const COLUMNS: [(&str, usize); 11] = [
    ("TIME", 12),
    ("NODE", 4),
    ("HOOK", 16),
    ("SERVICE", 18),
    ("PROTO", 5),
    ("SOURCE", 21),
    ("DESTINATION", 21),
    ("FLAGS", 7),
    ("OUTCOME", 18),
    ("REWRITE", 7),
    ("BYTES", 5),
];
const NODE_COLUMN: usize = 1;
const GAP: usize = 3;

type Row = [String; COLUMNS.len()];

pub enum Message {
    Event { node: String, event: Map<String, Value> },
    Unanswered(Unanswered),
}

pub struct Printer {
    format: Format,
    widths: [usize; COLUMNS.len()],
    has_head: bool,
    /// How many more packets to show.
    left: u64,
}

impl Printer {
    pub fn new(format: Format, agents: &[Agent], count: Option<NonZeroU64>) -> Self {
        let mut widths = COLUMNS.map(|(_, width)| width);
        let names = agents.iter().map(|agent| agent.node.len());
        widths[NODE_COLUMN] = names.fold(widths[NODE_COLUMN], usize::max);
        Self { format, widths, has_head: false, left: count.map_or(u64::MAX, NonZeroU64::get) }
    }

    /// Runs until every node has ended. Calls `stop` when no more events are wanted.
    pub fn print_all(mut self, mut inbox: Receiver<Message>, stop: impl Fn()) -> Result<()> {
        while let Some(message) = inbox.blocking_recv() {
            match message {
                Message::Unanswered(node) => self.unanswered(&[node], &[])?,
                Message::Event { .. } if self.left == 0 => {}
                Message::Event { node, event } => {
                    if !print(&self.show(&node, event)?)? {
                        self.left = 0;
                    }
                    if self.left == 0 {
                        stop();
                    }
                }
            }
        }
        Ok(())
    }

    pub fn unanswered(&self, nodes: &[Unanswered], warnings: &[String]) -> Result<()> {
        if self.format.is_text() {
            let mut page = Page::new(self.format == Format::Wide);
            unanswered::render(nodes, warnings, &mut page);
            page.finish().lines().for_each(|line| self.format.remark(line));
            return Ok(());
        }
        let nodes = nodes.iter().map(|node| ("unanswered", json!(node)));
        let warnings = warnings.iter().map(|message| ("warning", json!({"message": message})));
        for (kind, mut record) in nodes.chain(warnings) {
            record["type"] = kind.into();
            print(&self.format.record(&record)?)?;
        }
        Ok(())
    }

    fn show(&mut self, node: &str, mut event: Map<String, Value>) -> Result<String> {
        event.insert("node".into(), node.into());
        let event = Value::Object(event);
        self.left -= u64::from(event["type"] == "packet");
        let notice = match event["type"].as_str() {
            _ if !self.format.is_text() => return self.format.record(&event),
            Some("packet") => return Ok(self.table_row(row(&event))),
            Some("lost") => format!("events lost: {}; narrow the filter", event["count"]),
            Some("gap") => "events were missed while the output was not read".into(),
            _ => event.to_string(),
        };
        Ok(escape(&format!("... {node}: {notice}")) + "\n")
    }

    fn table_row(&mut self, row: Row) -> String {
        let row = row.map(|cell| escape(&cell));
        for (width, cell) in self.widths.iter_mut().zip(&row) {
            *width = cell.chars().count().max(*width);
        }
        let head = (!self.has_head).then(|| COLUMNS.map(|(title, _)| title.into()));
        self.has_head = true;
        let shown = COLUMNS.len() - usize::from(self.format != Format::Wide);
        let mut text = String::new();
        for row in head.into_iter().chain([row]) {
            for (cell, width) in row.iter().zip(self.widths).take(shown) {
                // Writing to a string cannot fail.
                _ = write!(text, "{cell:0$}", (width + GAP).min(u16::MAX.into()));
            }
            text.truncate(text.trim_end().len());
            text.push('\n');
        }
        text
    }
}

fn row(event: &Value) -> Row {
    let text = |pointer| event.pointer(pointer).and_then(Value::as_str);
    let cell = |pointer| text(pointer).unwrap_or("-").to_owned();
    let time = text("/time").and_then(|time| time.parse::<Timestamp>().ok());
    let hook: Vec<_> = [text("/device"), text("/hook")].into_iter().flatten().collect();
    let kinds = [("dropped", "drop: "), ("newFlow", "new: "), ("reply", "reply: ")];
    let kind = kinds.iter().find(|(field, _)| event[field] == true).map_or("", |(_, word)| word);
    [
        time.map_or_else(|| "-".into(), |time| time.strftime("%H:%M:%S%.3f").to_string()),
        cell("/node"),
        hook.join("/"),
        text("/service").unwrap_or("<none>").into(),
        cell("/protocol"),
        cell("/packet/source"),
        cell("/packet/destination"),
        cell("/tcpFlags"),
        format!("{kind}{}", cell("/outcome")),
        rewrite(event),
        event["length"].as_u64().map_or_else(|| "-".into(), |length| length.to_string()),
    ]
}

fn rewrite(event: &Value) -> String {
    let change = |word: &str, end: &str| {
        let new = event["translated"][end].as_str()?;
        (event["packet"][end] != new).then(|| format!("{word} {new}"))
    };
    let changes = if event["outcome"] == "encapsulated" && event["reply"] != true {
        [change("tunnel to", "destination"), None]
    } else {
        [change("to", "destination"), change("from", "source")]
    };
    let changes: Vec<_> = changes.into_iter().flatten().collect();
    if changes.is_empty() { "-".into() } else { changes.join(" ") }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Format, Printer};

    #[test]
    fn events_of_any_version() {
        let packet = json!({"source": "198.51.100.7:40000", "destination": "192.0.2.10:80"});
        let events = [
            json!({
                "type": "packet", "time": "2026-01-02T03:04:05.678901Z", "hook": "ingress",
                "device": "eth0", "service": "shop/web", "protocol": "TCP", "tcpFlags": "SYN",
                "packet": packet, "outcome": "redirected", "newFlow": true, "length": 60,
                "translated": {"source": "192.0.2.1:1024", "destination": "10.244.2.9:8080"},
            }),
            json!({"type": "lost", "count": 3}),
            json!({"type": "gap"}),
            json!({"type": "novel"}),
            json!({
                "type": "packet", "hook": "socket", "service": "\u{1b}[2J", "packet": packet,
                "translated": null, "outcome": "source_range", "dropped": true,
            }),
        ];
        let mut text = String::new();
        for format in [Format::Text, Format::Wide, Format::Json] {
            let mut printer = Printer::new(format, &[], None);
            for event in &events {
                text += &printer.show("n1", event.as_object().unwrap().clone()).unwrap();
            }
        }
        insta::assert_snapshot!(text);
    }
}
