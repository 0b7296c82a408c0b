//! What the plugin prints. All text that passes through here is escaped, wherever it came from.

mod escape;
mod page;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub use self::escape::escape;
pub use self::page::{Page, abridge, plural};

/// Fields may be added under this version; none is removed, renamed or given another meaning.
const API_VERSION: &str = "weir/v1";

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    /// Text with more detail, and no list cut short
    Wide,
    Json,
    Yaml,
}

/// A command's whole answer: its fields are the JSON and the YAML.
pub trait Render: Serialize {
    /// The document's `kind`.
    const KIND: &'static str;

    fn render(&self, page: &mut Page);
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<'a, T> {
    api_version: &'static str,
    kind: &'static str,
    #[serde(flatten)]
    body: &'a T,
}

impl Format {
    pub fn is_text(self) -> bool {
        matches!(self, Self::Text | Self::Wide)
    }

    pub fn print(self, answer: &impl Render) -> Result<()> {
        print(&self.show(answer)?).map(drop)
    }

    pub fn show<T: Render>(self, answer: &T) -> Result<String> {
        let document = Envelope { api_version: API_VERSION, kind: T::KIND, body: answer };
        match self {
            Self::Text | Self::Wide => {
                let mut page = Page::new(self == Self::Wide);
                answer.render(&mut page);
                Ok(page.finish())
            }
            Self::Json => Ok(escape::json(&serde_json::to_string_pretty(&document)?)),
            Self::Yaml => escape::yaml(&document),
        }
    }

    /// One of a stream: a line of JSON, or a YAML document.
    pub fn record(self, record: &impl Serialize) -> Result<String> {
        match self {
            Self::Yaml => Ok(format!("---\n{}", escape::yaml(record)?)),
            _ => Ok(escape::json(&serde_json::to_string(record)?)),
        }
    }

    /// Tells people something on standard error, which stays empty for JSON and YAML.
    pub fn remark(self, text: &str) {
        if self.is_text() {
            // There is nowhere to report a failure to.
            _ = writeln!(io::stderr(), "{}", escape(text));
        }
    }

    pub fn print_error(self, error: &anyhow::Error) {
        #[derive(Serialize)]
        struct Error<'a> {
            message: &'a str,
        }

        let message = format!("{error:#}");
        let body = &Error { message: &message };
        let document = Envelope { api_version: API_VERSION, kind: "Error", body };
        if self.is_text() || self.record(&document).and_then(|text| print(&text)).is_err() {
            Self::Text.remark(&format!("error: {message}"));
        }
    }

    /// Shows progress until it is dropped, if standard error is a terminal.
    pub fn progress(self, task: &'static str, nodes: Option<usize>) -> ProgressBar {
        if !self.is_text() {
            return ProgressBar::hidden();
        }
        let (bar, template) = match nodes {
            Some(nodes) => (ProgressBar::new(nodes as u64), "{msg} {bar:30} {pos}/{len} {elapsed}"),
            None => (ProgressBar::no_length(), "{msg} {spinner} {elapsed}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = bar.with_style(style).with_message(task).with_finish(ProgressFinish::AndClear);
        bar.tick();
        bar.enable_steady_tick(Duration::from_millis(100));
        bar
    }
}

/// Prints text that is escaped already, and says whether anyone still reads.
pub fn print(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write the output"),
    }
}
