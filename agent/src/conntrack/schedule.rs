//! When the garbage collector makes its next pass.

use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(10);
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
/// A pass visits every bucket, used or not, so a nearly empty table skips so many turns.
const MOST_SKIPPED: u32 = 5;
/// The collector rests at least this many times as long as a pass took.
const REST: u32 = 20;
const CROWDED_REST: u32 = 3;

/// What the collector knows at the end of a turn.
#[derive(Clone, Copy)]
pub struct Observed {
    /// Turns since the last pass.
    pub skipped: u32,
    /// Of `weir_flows`.
    pub capacity: u64,
    pub entries: u64,
    /// Entries that this turn's pass found added, or removed itself.
    pub churn: u64,
    pub last_pass: Duration,
    pub udp_timeout: Duration,
}

#[derive(Clone, Copy)]
pub struct Turn {
    pub after: Duration,
    pub skipped: u32,
    /// The turn is skipped unless so many flows have been opened since the last pass.
    least_opened: u64,
}

impl Turn {
    pub const FIRST: Self = Self { after: SHORTEST_PERIOD, skipped: 0, least_opened: 0 };

    pub fn runs(self, opened: u64) -> bool {
        opened >= self.least_opened
    }
}

pub fn is_crowded(entries: u64, capacity: u64) -> bool {
    entries > capacity / 2
}

pub fn is_nearly_full(entries: u64, capacity: u64) -> bool {
    entries > capacity - capacity / 8
}

pub fn next_turn(seen: &Observed) -> Turn {
    let hundredth = seen.capacity / 100;
    // Hurrying gains nothing over a table that is full of lasting flows.
    let after = if is_crowded(seen.entries, seen.capacity) && seen.churn > hundredth {
        SHORTEST_PERIOD.max(seen.last_pass * CROWDED_REST)
    } else {
        seen.udp_timeout.clamp(SHORTEST_PERIOD, PERIOD).max(seen.last_pass * REST)
    };
    // A flow has two entries.
    let to_fill_a_hundredth = hundredth.saturating_sub(seen.entries).div_ceil(2);
    let least_opened = if seen.skipped < MOST_SKIPPED { to_fill_a_hundredth } else { 0 };
    Turn { after, skipped: seen.skipped, least_opened }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMPTY: Observed = Observed {
        skipped: 0,
        capacity: 10_000,
        entries: 0,
        churn: 0,
        last_pass: Duration::from_millis(1),
        udp_timeout: Duration::from_secs(30),
    };

    #[test]
    fn the_wait_follows_the_table_and_the_cost_of_a_pass() {
        let seconds = Duration::from_secs;
        let hurried = Observed { entries: 5001, churn: 101, ..EMPTY };
        for (case, seen, wait) in [
            ("an empty table", EMPTY, 10),
            ("a short UDP timeout", Observed { udp_timeout: seconds(3), ..EMPTY }, 3),
            ("no timeouts yet", Observed { udp_timeout: seconds(0), ..EMPTY }, 1),
            ("a slow pass", Observed { last_pass: seconds(2), ..EMPTY }, 40),
            ("crowded and churning", hurried, 1),
            ("the same, with a slow pass", Observed { last_pass: seconds(2), ..hurried }, 6),
            ("crowded with lasting flows", Observed { churn: 100, ..hurried }, 10),
            ("churning with room", Observed { entries: 5000, ..hurried }, 10),
        ] {
            assert_eq!(next_turn(&seen).after, seconds(wait), "{case}");
        }
    }

    #[test]
    fn only_a_nearly_empty_table_skips_turns_and_not_for_ever() {
        assert!(Turn::FIRST.runs(0));
        for (entries, skipped, opened, runs) in [
            (0, 0, 0, false),
            (0, 4, 49, false),
            (0, 0, 50, true),
            (99, 0, 0, false),
            (99, 0, 1, true),
            (100, 0, 0, true),
            (0, 5, 0, true),
        ] {
            let turn = next_turn(&Observed { skipped, entries, ..EMPTY });
            assert_eq!(turn.runs(opened), runs, "{entries} entries, {skipped} skipped, {opened}");
        }
    }
}
