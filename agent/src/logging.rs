//! Logs to standard error, one line a record, as text or JSON.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::LogSettings;

static JSON: AtomicBool = AtomicBool::new(false);

/// Starts logging, and takes in the records of the `log` crate, which aya-log uses.
pub fn init(settings: LogSettings) {
    let (own, libraries) = match settings.verbosity {
        6.. => (Level::TRACE, Level::DEBUG),
        _ if settings.debug() => (Level::DEBUG, Level::WARN),
        _ => (Level::INFO, Level::WARN),
    };
    let filter = Targets::new().with_default(libraries).with_target("weir", own);
    // kube logs each failed request, which its caller reports too.
    let filter = filter.with_target("kube_client::client::builder", None::<Level>);
    let format = tracing_subscriber::fmt::layer().with_ansi(false).log_internal_errors(false);
    let format = if settings.json {
        format.json().flatten_event(true).with_writer(io::stderr).boxed()
    } else {
        format.with_target(settings.debug()).with_writer(|| OneLine).boxed()
    };
    if tracing_subscriber::registry().with(filter).with(format).try_init().is_ok() {
        JSON.store(settings.json, Ordering::Relaxed);
    }
}

/// Reports the error that ends the process, in one line.
pub fn fatal(error: &anyhow::Error) {
    if JSON.load(Ordering::Relaxed) {
        tracing::error!("{error:#}");
    } else {
        // There is nowhere left to report a failure to.
        drop(OneLine.write_all(format!("weir: {error:#}").as_bytes()));
    }
}

/// Writes each record as one line, whatever text from the cluster it quotes.
struct OneLine;

impl Write for OneLine {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(one_line(&String::from_utf8_lossy(record)).as_bytes())?;
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn one_line(record: &str) -> String {
    let mut line = String::with_capacity(record.len() + 1);
    for character in record.trim_end_matches('\n').chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line + "\n"
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_record_cannot_forge_another_or_drive_the_terminal() {
        let line = super::one_line("caf\u{e9}\nERROR forged\r\u{1b}[2J\u{9b}\n");
        assert_eq!(line, "caf\u{e9}\\nERROR forged\\r\\u{1b}[2J\\u{9b}\n");
    }
}
