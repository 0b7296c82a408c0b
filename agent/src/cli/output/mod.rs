//! What the commands print, with kubectl's habits.

mod findings;
mod format;
mod screen;
mod table;
#[cfg(test)]
mod tests;

use std::thread;
use std::time::Duration;

use anyhow::Result;

pub use crate::units::{age, bytes, list, plural};
pub use findings::{exit_code, print_findings};
pub use format::Format;
pub(super) use screen::keep_remarks_back;
pub use screen::{Cell, Render, Screen, Tone, print_verbatim, remark};
pub use table::TextTable;

pub use crate::compat::output::*;

use crate::config::duration;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct OutputFlags {
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t)]
    pub output: Format,
}

impl OutputFlags {
    pub fn screen(self) -> Screen {
        Screen::stdout(self.output)
    }

    pub fn print(self, answer: &impl Render) -> Result<()> {
        let mut screen = self.screen();
        screen.show(answer)?;
        screen.flush()
    }
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub(super) struct ListFlags {
    /// Show long lists in full
    #[arg(long)]
    all: bool,
}

impl ListFlags {
    pub fn apply(self) {
        if self.all {
            crate::units::never_cut_lists();
        }
    }
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct WatchFlags {
    /// Keep looking, and print again what has changed
    #[arg(short, long)]
    pub watch: bool,
    /// How often --watch looks
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = interval)]
    pub interval: Duration,
}

impl WatchFlags {
    /// Prints what `look` finds: once, or with `--watch` each time that it reads differently.
    /// Returns the last answer.
    pub fn print<T: Render>(
        self,
        output: OutputFlags,
        mut look: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut screen = output.screen();
        if !self.watch {
            let answer = look()?;
            screen.show(&answer)?;
            return screen.flush().map(|()| answer);
        }
        let mut shown = None;
        loop {
            let answer = look()?;
            let text = screen.preview(&answer)?;
            if shown.as_ref() != Some(&text) {
                screen.turn_page(shown.is_none());
                screen.show(&answer)?;
                screen.flush()?;
                shown = Some(text);
            }
            if !self.wait(&screen) {
                return Ok(answer);
            }
        }
    }

    /// Waits for the next look, and says whether there is to be one.
    pub fn wait(self, screen: &Screen) -> bool {
        if self.watch && !screen.is_closed() {
            thread::sleep(self.interval);
        }
        self.watch && !screen.is_closed()
    }
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let interval = duration::parse(text)?;
    if interval < Duration::from_millis(100) { Err("the least is 100ms") } else { Ok(interval) }
}
