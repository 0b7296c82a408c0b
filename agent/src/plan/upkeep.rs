//! The work that no change asks for: freeing what was released, and auditing the maps.

use std::time::{Duration, Instant};

use super::ServiceMaps;
use super::audit::Audit;
use super::installed::Installed;
use super::map_cache::Fault;

/// How long a program may go on reading a set that its frontend has left. It needs microseconds.
const GRACE: Duration = Duration::from_secs(2);
/// The same, while a Service is waiting for room.
const SHORT_GRACE: Duration = Duration::from_millis(100);
/// Freeing starts this much late, so that one wake-up frees many sets.
const GATHERING: Duration = Duration::from_millis(100);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Big maps are audited less often, which bounds the idle CPU at about a thousandth of a core.
const PAUSE_PER_AUDITED_ENTRY: Duration = Duration::from_micros(300);

pub(super) struct Upkeep {
    audit_period: Duration,
    audit: Audit,
    audit_due: Instant,
    not_before: Instant,
}

impl Upkeep {
    pub fn new(audit_period: Duration, now: Instant) -> Self {
        Self { audit_period, audit: Audit::START, audit_due: now + audit_period, not_before: now }
    }

    pub fn due<M>(&self, installed: &Installed<M>, short_of_room: bool) -> Instant {
        let freeing = oldest_release(installed).map(|at| at + grace(short_of_room) + GATHERING);
        freeing.map_or(self.audit_due, |at| at.min(self.audit_due)).max(self.not_before)
    }

    /// Does one slice of whatever is due.
    pub fn advance<M: ServiceMaps>(
        &mut self,
        installed: &mut Installed<M>,
        short_of_room: bool,
        now: Instant,
    ) -> Result<(), Fault> {
        if now < self.due(installed, short_of_room) {
            return Ok(());
        }
        let freed = match now.checked_sub(grace(short_of_room)) {
            Some(deadline) => (installed.sets.collect(&mut installed.maps, deadline))
                .map_err(Fault::from)
                .and_then(|()| installed.lists.collect(&mut installed.maps, deadline)),
            None => Ok(()),
        };
        let audited = if now < self.audit_due { Ok(()) } else { self.audit(installed, now) };
        audited.and(freed).inspect_err(|_| self.not_before = now + PAUSE_AFTER_FAILURE)
    }

    fn audit<M: ServiceMaps>(&mut self, it: &mut Installed<M>, now: Instant) -> Result<(), Fault> {
        let outcome = self.audit.advance(it);
        if let Ok(Some(rest)) = outcome {
            self.audit = rest;
            return Ok(());
        }
        // After a failure too: reading a page twice would spoil the sums.
        let entries = it.sets.used() + it.frontends.len() + it.members.len();
        let pause = PAUSE_PER_AUDITED_ENTRY * u32::try_from(entries).unwrap_or(u32::MAX);
        self.audit = Audit::START;
        self.audit_due = now + pause.max(self.audit_period);
        outcome.map(drop)
    }
}

fn grace(short_of_room: bool) -> Duration {
    if short_of_room { SHORT_GRACE } else { GRACE }
}

fn oldest_release<M>(installed: &Installed<M>) -> Option<Instant> {
    let list = installed.lists.holds.oldest().map(|(since, _)| since);
    installed.sets.oldest_release().into_iter().chain(list).min()
}
