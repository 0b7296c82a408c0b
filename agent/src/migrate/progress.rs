//! Tells the operator what a long command does and what it waits for.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// Looking may take a pass over a large table, so a pause is this many times as long as a look.
const REST: u32 = 10;
/// A count that keeps changing must not flood a Job's log.
const QUIET: Duration = Duration::from_secs(2);

/// The work goes on, whether or not anybody reads of it.
pub(super) fn say(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

pub(super) fn count_of(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Waits while `awaited` names something. Returns what it last named, if the deadline came first.
pub(super) fn wait(
    deadline: Instant,
    mut awaited: impl FnMut() -> Result<Option<String>>,
) -> Result<Option<String>> {
    let mut said: Option<(String, Instant)> = None;
    loop {
        let started = Instant::now();
        let Some(what) = awaited()? else { return Ok(None) };
        let Some(left) = deadline.checked_duration_since(started) else { return Ok(Some(what)) };
        if said.as_ref().is_none_or(|(last, when)| *last != what && when.elapsed() >= QUIET) {
            say(&format!("Waiting for {what}."));
            said = Some((what, started));
        }
        thread::sleep((started.elapsed() * REST).max(SHORTEST_PAUSE).min(left));
    }
}
