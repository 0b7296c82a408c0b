//! Adds a segment to the flow table before it is needed, and gives one back when it is not.

use std::io;
use std::time::Duration;

use weir_abi::STORED_SLOT;

use crate::dataplane::{Map, Maps};

/// So many new entries between two looks are a burst.
const BURST: u64 = 2000;

#[derive(Default)]
pub struct Growth {
    /// What the last pass counted, and how many the programs had stored when it began.
    counted: u64,
    stored_then: u64,
    stored: u64,
    in_burst: bool,
    /// After a failure, such as for want of memory, the next try waits for the next pass.
    failed: bool,
}

fn stored(maps: &Maps) -> io::Result<u64> {
    Ok(2 * maps.counters.get(STORED_SLOT)?.into_iter().sum::<u64>())
}

impl Growth {
    pub fn new(maps: &Maps) -> Self {
        let stored = stored(maps).unwrap_or(0);
        Self { stored_then: stored, stored, ..Self::default() }
    }

    /// How soon to look again.
    pub fn patience(&self) -> Duration {
        Duration::from_millis(if self.in_burst { 100 } else { 1000 })
    }

    /// Keeps the table at most half full, as far as its limit allows.
    pub fn look(&mut self, maps: &Maps) -> io::Result<()> {
        let stored = stored(maps)?;
        self.in_burst = stored.saturating_sub(self.stored) >= BURST;
        self.stored = stored;
        let at_most = self.counted + stored.saturating_sub(self.stored_then);
        if !self.failed && at_most > u64::from(maps.flows.room()) / 2 {
            let grown = maps.flows.grow().inspect_err(|_| self.failed = true)?;
            if grown {
                tracing::info!(entries = maps.flows.room(), "the flow table has grown");
            }
        }
        Ok(())
    }

    /// Takes in what a pass found that began at the last look.
    pub fn count(&mut self, maps: &Maps, entries: u64) -> io::Result<()> {
        (self.counted, self.stored_then, self.failed) = (entries, self.stored, false);
        let segments = maps.flows.split();
        let rest = maps.flows.room() - segments.last().map_or(0, Map::room);
        if !self.in_burst && entries < u64::from(rest) / 8 {
            maps.flows.shrink()?;
        }
        self.look(maps)
    }
}
