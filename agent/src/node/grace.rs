//! The time that a CNI gets to finish a new pod link. Nothing tells when its last plugin has run.

use std::time::{Duration, Instant};

use crate::host::{Link, Snapshot};

/// Without tcx. A pod whose link waits is served in its sockets.
pub const BEFORE_CLSACT: Duration = Duration::from_secs(3);
/// With tcx only the queue waits, and a stateful policy drops Services' replies until it is there.
pub const BEFORE_QUEUE: Duration = Duration::from_secs(1);
/// For a link that never stops changing.
const LONGEST: Duration = Duration::from_secs(10);

/// It ends when the link has been left alone for a while.
#[derive(Clone, Debug)]
pub struct Grace {
    /// The last one from before the link appeared.
    pub heartbeat: u32,
    quiet: Duration,
    began: Instant,
    changed: Instant,
    /// The link, and how many addresses and routes it has.
    seen: Option<(Link, usize)>,
}

impl Grace {
    pub fn begin(quiet: Duration, now: Instant, heartbeat: u32) -> Self {
        Self { heartbeat, quiet, began: now, changed: now, seen: None }
    }

    pub fn watch(&mut self, host: &Snapshot, link: &Link, tc_changed: bool, now: Instant) {
        let count = host.addresses(link.index).len() + host.routes(link.index).count();
        let seen = Some((link.clone(), count));
        if tc_changed || self.seen != seen {
            (self.seen, self.changed) = (seen, now);
        }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now >= (self.changed + self.quiet).min(self.began + LONGEST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_change_lengthens_it_up_to_a_limit() {
        let (start, host, link) = (Instant::now(), Snapshot::default(), Link::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        let up = Link { up: true, ..link.clone() };
        let mut grace = Grace::begin(Duration::from_secs(3), start, 1);
        for (now, link, tc_changed, end) in [
            (0, &link, false, 3),
            (1, &link, false, 3),
            (2, &up, false, 5),
            (4, &up, true, 7),
            (6, &link, false, 9),
            (8, &link, true, 10),
        ] {
            grace.watch(&host, link, tc_changed, at(now));
            assert!(!grace.is_over(at(end - 1)) && grace.is_over(at(end)), "at {now}");
        }
    }
}
