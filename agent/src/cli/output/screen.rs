//! Standard output. All text that passes through here is escaped, wherever it came from.

use std::borrow::Cow;
use std::env;
use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

use super::format::{Document, Format};

const BUFFER_SIZE: usize = 32 << 10;

/// A command's whole answer: its fields are the JSON and the YAML, in camelCase.
pub trait Render: Serialize {
    /// The document's `kind`.
    const KIND: &'static str;

    /// Prints it for people.
    fn render(&self, screen: &mut Screen);
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Tone {
    #[default]
    Plain,
    Strong,
    Faint,
    Good,
    Warning,
    Bad,
}

impl Tone {
    pub fn of(self, text: impl Display) -> Cell {
        let text = text.to_string();
        let escaped = escape(&text, |c, to| to.extend(c.escape_default()));
        let text = if let Cow::Owned(escaped) = escaped { escaped } else { text };
        Cell { text, tone: self }
    }

    const fn code(self) -> Option<u8> {
        match self {
            Self::Plain => None,
            Self::Strong => Some(1),
            Self::Faint => Some(2),
            Self::Bad => Some(31),
            Self::Good => Some(32),
            Self::Warning => Some(33),
        }
    }
}

/// A piece of one line, in one tone.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    text: String,
    tone: Tone,
}

impl Cell {
    pub(super) fn width(&self) -> usize {
        self.text.chars().count()
    }
}

impl<T: Display> From<T> for Cell {
    fn from(text: T) -> Self {
        Tone::Plain.of(text)
    }
}

/// Printing cannot fail; [`Screen::flush`] reports the first error. A reader that has gone is none.
pub struct Screen {
    format: Format,
    terminal: bool,
    colour: bool,
    /// Whether the buffer is emptied to standard output, or kept.
    live: bool,
    buffer: String,
    failure: Option<io::Error>,
}

impl Screen {
    pub fn stdout(format: Format) -> Self {
        let terminal =
            io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|t| t != "dumb");
        let colour = terminal && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self { format, terminal, colour, live: true, buffer: String::new(), failure: None }
    }

    /// What `print` prints, without colour.
    pub fn capture(format: Format, print: impl FnOnce(&mut Self) -> Result<()>) -> Result<String> {
        let buffer = String::new();
        let mut screen =
            Self { format, terminal: false, colour: false, live: false, buffer, failure: None };
        print(&mut screen)?;
        Ok(screen.buffer)
    }

    pub fn is_wide(&self) -> bool {
        self.format == Format::Wide
    }

    pub fn is_text(&self) -> bool {
        matches!(self.format, Format::Text | Format::Wide)
    }

    /// Whether there is no use in printing more, as when the pipe's reader has gone.
    pub fn is_closed(&self) -> bool {
        let stdout = io::stdout();
        let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
        self.failure.is_some() || self.live && poll(&mut watched, PollTimeout::ZERO) == Ok(1)
    }

    pub fn show<T: Render>(&mut self, answer: &T) -> Result<()> {
        match self.format {
            Format::Text | Format::Wide => answer.render(self),
            Format::Json => {
                self.data(&serde_json::to_string_pretty(&Document::of(T::KIND, answer))?);
            }
            Format::Yaml => self.data(&yaml(&Document::of(T::KIND, answer))?),
        }
        Ok(())
    }

    /// One of a stream: a line of JSON, or a YAML document.
    pub fn record(&mut self, record: &impl Serialize) -> Result<()> {
        if self.format == Format::Yaml {
            self.line("---");
            self.data(&yaml(record)?);
        } else {
            self.data(&serde_json::to_string(record)?);
        }
        Ok(())
    }

    pub fn line(&mut self, text: impl Into<Cell>) {
        self.spans([text.into()]);
    }

    /// One line in several tones.
    pub fn spans(&mut self, cells: impl IntoIterator<Item = Cell>) {
        for cell in cells {
            self.put(&cell, 0);
        }
        self.end_line();
    }

    pub fn blank(&mut self) {
        self.end_line();
    }

    pub fn flush(&mut self) -> Result<()> {
        self.drain();
        match &self.failure {
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(anyhow::anyhow!("{error}")).context("cannot write the output")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn preview<T: Render>(&self, answer: &T) -> Result<String> {
        Self::capture(self.format, |screen| screen.show(answer))
    }

    /// Parts one answer of a watch from the last.
    pub(super) fn turn_page(&mut self, first: bool) {
        match self.format {
            Format::Yaml => self.line("---"),
            Format::Json => {}
            _ if self.terminal => self.buffer.push_str("\x1b[H\x1b[2J"),
            _ if first => {}
            _ => self.blank(),
        }
    }

    pub(super) fn put(&mut self, cell: &Cell, padding: usize) {
        // Writing to a string cannot fail.
        let _ = match cell.tone.code().filter(|_| self.colour) {
            Some(code) => write!(self.buffer, "\x1b[{code}m{}\x1b[0m", cell.text),
            None => self.buffer.write_str(&cell.text),
        };
        self.buffer.extend(std::iter::repeat_n(' ', padding));
    }

    pub(super) fn end_line(&mut self) {
        self.buffer.truncate(self.buffer.trim_end_matches(' ').len());
        self.buffer.push('\n');
        if self.buffer.len() >= BUFFER_SIZE {
            self.drain();
        }
    }

    /// JSON lets some controls stand in a string, where a terminal would obey them.
    fn data(&mut self, document: &str) {
        for line in document.lines() {
            let as_code = |c, to: &mut String| {
                let _ = write!(to, "\\u{:04x}", u32::from(c));
            };
            self.buffer.push_str(&escape(line, as_code));
            self.end_line();
        }
    }

    fn drain(&mut self) {
        if !self.live {
            return;
        }
        if self.failure.is_none() {
            let mut stdout = io::stdout().lock();
            let written = stdout.write_all(self.buffer.as_bytes());
            self.failure = written.and_then(|()| stdout.flush()).err();
        }
        self.buffer.clear();
    }
}

/// For weir's own text, which needs no escaping.
pub fn print_verbatim(text: &[u8]) -> Result<()> {
    let mut screen = Screen::stdout(Format::Text);
    screen.buffer = String::from_utf8_lossy(text).into_owned();
    screen.flush()
}

static MAKES_REMARKS: AtomicBool = AtomicBool::new(true);

/// For output that a program reads, which may take both streams for one.
pub fn keep_remarks_back() {
    MAKES_REMARKS.store(false, Relaxed);
}

/// Tells people something on standard error, where it cannot get into a script's input.
pub fn remark(text: &str) {
    if !MAKES_REMARKS.load(Relaxed) {
        return;
    }
    // There is nowhere to report a failure to.
    let _ = writeln!(io::stderr(), "{}", Tone::Plain.of(text).text);
}

fn yaml(value: &impl Serialize) -> Result<String> {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    let text = serde_saphyr::to_string_with_options(value, options)?;
    // Only a quoted string can hold an escape, and JSON is YAML in which all are quoted.
    let plain = !text.lines().any(|line| line.contains(is_active));
    Ok(if plain { text } else { serde_json::to_string_pretty(value)? })
}

/// Whether it could drive a terminal, start a line or reorder text.
fn is_active(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, replace: impl Fn(char, &mut String)) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return text.into();
    }
    let mut escaped = String::new();
    for character in text.chars() {
        if is_active(character) {
            replace(character, &mut escaped);
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}
