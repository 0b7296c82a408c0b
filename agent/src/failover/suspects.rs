//! Follows `weir_health`: probes the backends in it, and tells of ejections and returns.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use weir_abi::health::Health;
use weir_abi::{BackendId, tick};

use super::probe::{Probe, Verdict};
use crate::dataplane::{Map, now};
use crate::model::ServiceView;

const MOST_PROBES: usize = 64;
/// Between the starts of two probes of one backend.
const REST: Duration = Duration::from_millis(450);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Turn {
    Ejected,
    Returned,
}

pub struct Change {
    pub turn: Turn,
    pub subject: BackendId,
    pub record: Health,
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
struct Known {
    /// As it was last read.
    record: Health,
    is_ejected: bool,
    probed: Option<Instant>,
    is_being_probed: bool,
    /// It has answered a client, and has yet to answer a probe.
    is_doubted: bool,
    /// It answers clients and not probes, so these prove nothing.
    blocks_probes: bool,
}

pub(super) struct Suspects {
    map: Map<BackendId, Health>,
    known: HashMap<BackendId, Known>,
    /// With the tick at which each began.
    probes: JoinSet<(BackendId, u32, Verdict)>,
}

impl Suspects {
    /// What the last agent has told is not told again.
    pub fn adopt(map: Map<BackendId, Health>) -> io::Result<Self> {
        let known = |record: Health| Known {
            record,
            is_ejected: record.is_ejected(now()),
            ..Known::default()
        };
        let known =
            map.entries().map(|entry| entry.map(|(subject, record)| (subject, known(record))));
        Ok(Self { known: known.collect::<io::Result<_>>()?, map, probes: JoinSet::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub fn ejected(&self) -> usize {
        self.known.values().filter(|known| known.is_ejected).count()
    }

    pub fn look<'a>(
        &mut self,
        service: &impl Fn(u64) -> Option<ServiceView<'a>>,
    ) -> io::Result<Vec<Change>> {
        let (records, now) = (self.map.entries().collect::<io::Result<HashMap<_, _>>>()?, now());
        self.known.retain(|subject, _| records.contains_key(subject));
        let (mut changes, mut due) = (Vec::new(), Vec::new());
        for (subject, record) in records {
            let known = self.known.entry(subject).or_default();
            changes.extend(known.follow(record, now).map(|turn| Change { turn, subject, record }));
            let has_rested =
                !known.is_being_probed && known.probed.is_none_or(|at| at.elapsed() >= REST);
            if record.is_void(now) {
                self.forget(&subject)?;
            } else if has_rested && (record.is_suspect(now) || known.is_doubted) {
                due.push((known.probed, subject));
            }
        }
        due.sort_unstable();
        for (_, subject) in due.into_iter().take(MOST_PROBES - self.probes.len()) {
            let known = self.known.entry(subject).or_default();
            known.probed = Some(Instant::now());
            match service(subject.service).filter(|view| view.has_serving(subject.address.into())) {
                Some(view) if view.balancing().failover => self.probe(&view, subject, now),
                // With failover off, the record is only for the operator to read.
                Some(_) if !known.is_ejected => {}
                _ => self.forget(&subject)?,
            }
        }
        Ok(changes)
    }

    fn forget(&mut self, subject: &BackendId) -> io::Result<()> {
        self.known.remove(subject);
        self.map.delete(subject).map(drop)
    }

    fn probe(&mut self, view: &ServiceView<'_>, subject: BackendId, now: u32) {
        let known = self.known.entry(subject).or_default();
        if let Some(probe) = Probe::of(view, &subject, &known.record) {
            known.is_being_probed = true;
            self.probes.spawn(async move { (subject, now, probe.run().await) });
        }
    }

    /// Waits for a probe to end, and acts on it. Safe to cancel.
    pub async fn take_verdict(&mut self) {
        let Some(ended) = self.probes.join_next().await else {
            return std::future::pending().await;
        };
        if let Ok((subject, began, verdict)) = ended
            && let Err(error) = self.judge(&subject, began, verdict)
        {
            tracing::warn!("cannot update weir_health: {error}");
        }
    }

    /// What the programs write between the read and the write is lost, until they see it again.
    fn judge(&mut self, subject: &BackendId, began: u32, verdict: Verdict) -> io::Result<()> {
        let Some(known) = self.known.get_mut(subject) else { return Ok(()) };
        known.is_being_probed = false;
        let was_doubted = std::mem::take(&mut known.is_doubted);
        let Some(read) = self.map.get(subject)? else { return Ok(()) };
        let (mut record, now) = (read, now());
        match verdict {
            Verdict::Answers => {
                known.blocks_probes = false;
                record.answer(now);
            }
            Verdict::Fails => {
                let has_answered = record.answered != 0 && tick::since(record.answered, began) == 0;
                known.blocks_probes |= was_doubted || has_answered;
                if !known.blocks_probes {
                    record.eject(now);
                }
            }
            Verdict::Unclear => {}
        }
        if record == read { Ok(()) } else { self.map.put(subject, &record) }
    }
}

impl Known {
    /// The turns since the last reading. Of several ejections, one is told.
    fn follow(&mut self, record: Health, now: u32) -> impl Iterator<Item = Turn> + use<> {
        let (was, is) = (self.is_ejected, record.is_ejected(now));
        let is_new = record.ejections != self.record.ejections;
        (self.record, self.is_ejected) = (record, is);
        self.is_doubted |= (was || is_new) && !is;
        let turns = [
            (was && (is_new || !is), Turn::Returned),
            (is_new, Turn::Ejected),
            (is_new && !is, Turn::Returned),
        ];
        turns.into_iter().filter_map(|(happened, turn)| happened.then_some(turn))
    }
}
