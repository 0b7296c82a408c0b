//! Decides which Service is worked on next.
//!
//! A Service that changes again while it waits is planned once, from its latest state. A small
//! one is done within its turn. Big ones share a slice at the end of each step, so they delay none.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use weir_abi::{RangeKey, Service};

use super::installed::Installed;
use super::map_cache::Fault;
use super::retries::Retries;
use super::table::{Backends, Frontends, Members, Ranges, Services};
use super::task::{Progress, Task};
use super::turns::{Turn, Turns, Work};
use super::upkeep::Upkeep;
use super::{Dropping, MapUse, Obstacle, RangeList, Report, SLICE, ServiceMaps, ServiceTable};
use crate::model::{Model, ServiceKey, ServiceView};

/// Each holds all of its backends in memory.
const MOST_BIG_TASKS: usize = 4;
/// What a turn costs beside its entries.
const TURN_COST: usize = 16;

struct Running {
    turn: Turn,
    task: Task,
    /// The ID of an earlier Service of this name. It is retired afterwards, so that a frontend
    /// that both have is never absent.
    predecessor: Option<u64>,
}

pub struct Planner<M> {
    installed: Installed<M>,
    ids: HashMap<ServiceKey, u64>,
    keys: HashMap<u64, ServiceKey>,
    service_ranges: RangeList,

    turns: Turns,
    big: VecDeque<Running>,
    retries: Retries<Work>,
    upkeep: Upkeep,
}

impl<M: ServiceMaps> Planner<M> {
    /// Takes over what the maps hold. Nothing in use is removed before [`Self::prune`].
    pub fn adopt(
        maps: M,
        traffic_slots: u16,
        audit_period: Duration,
        now: Instant,
    ) -> io::Result<Self> {
        let mut installed = Installed::adopt(maps, traffic_slots, now)?;
        // The last agent may have died between removing a member and saying so.
        installed.report.udp_backends_left = true;
        Ok(Self {
            installed,
            ids: HashMap::new(),
            keys: HashMap::new(),
            service_ranges: RangeList::default(),
            turns: Turns::default(),
            big: VecDeque::new(),
            retries: Retries::new(),
            upkeep: Upkeep::new(audit_period, now),
        })
    }

    /// Notes that a Service has come, changed or gone.
    pub fn changed(&mut self, key: ServiceKey, now: Instant) {
        self.turns.push(Work::Service(key), now);
    }

    /// Says that every Service has been named to [`Self::changed`], so any other is to go.
    pub fn prune(&mut self, now: Instant) {
        self.turns.push(Work::Prune, now);
    }

    pub fn set_service_ranges(&mut self, ranges: &[IpNet], now: Instant) {
        self.service_ranges = RangeList::with_id(RangeKey::SERVICE_RANGES, ranges);
        self.turns.push(Work::ServiceRanges, now);
    }

    /// When [`Self::step`] next has something to do.
    pub fn due(&self, now: Instant) -> Instant {
        if !(self.turns.is_empty() && self.big.is_empty()) {
            return now;
        }
        let upkeep = self.upkeep.due(&self.installed, !self.retries.is_empty());
        self.retries.due(now).map_or(upkeep, |retry| retry.min(upkeep))
    }

    /// When the oldest change arrived that has not had its turn. One that failed has had it.
    pub fn oldest_waiting(&self) -> Option<Instant> {
        let big = self.big.iter().map(|running| &running.turn);
        let turns = self.turns.front().into_iter().chain(self.turns.deferred()).chain(big);
        turns.filter_map(|turn| turn.since).min()
    }

    /// Does a few slices of work. An error means that the maps cannot be read.
    pub fn step(&mut self, model: &Model, now: Instant) -> io::Result<Report> {
        let mut spent = 0;
        while spent < SLICE
            && let Some(turn) = self.next_turn(now)
        {
            spent += TURN_COST + self.take_turn(turn, model, now)?;
        }
        if let Some(running) = self.big.pop_front() {
            self.advance(running, model, SLICE, now)?;
            if self.big.len() < MOST_BIG_TASKS {
                self.turns.resume();
            }
        }
        let upkeep = self.upkeep.advance(&mut self.installed, !self.retries.is_empty(), now);
        if let Err(fault) = upkeep {
            let obstacle = obstacle_of(fault)?;
            self.installed.report.failed_writes.push(obstacle.map());
            self.installed.report.obstacles.push((None, obstacle));
        }
        for id in std::mem::take(&mut self.installed.revisit) {
            if let Some(key) = self.keys.get(&id) {
                self.changed(key.clone(), now);
            }
        }
        if self.installed.report.udp_backends_left {
            self.installed.maps.bump_generation();
        }
        Ok(std::mem::take(&mut self.installed.report))
    }

    /// What the maps hold of the Service with this ID.
    pub fn record(&self, id: u64) -> Option<&Service> {
        self.installed.records.get(&id)
    }

    /// How many Services have a change that could not be written.
    pub fn obstructed(&self) -> usize {
        self.retries.obstructed().filter(|work| work.key().is_some()).count()
    }

    /// Each traffic slot with the ID of its Service, if they have changed since the last call.
    pub fn take_traffic_slots(&mut self) -> Option<Vec<(u16, u64)>> {
        let slots = &mut self.installed.slots;
        let owners = slots.owners.iter().map(|(slot, id)| (*slot, *id));
        std::mem::take(&mut slots.changed).then(|| owners.collect())
    }

    pub fn served(&self) -> usize {
        self.ids.len()
    }

    pub fn dropping(&self) -> Dropping {
        self.installed.dropping
    }

    pub fn map_use(&self) -> [MapUse; 5] {
        let it = &self.installed;
        [
            self.use_of::<Frontends>(it.frontends.len()),
            self.use_of::<Backends>(it.sets.used()),
            self.use_of::<Members>(it.members.len()),
            self.use_of::<Ranges>(it.lists.entries.len()),
            self.use_of::<Services>(it.records.len()),
        ]
    }

    fn use_of<T: ServiceTable>(&self, entries: usize) -> MapUse {
        MapUse { map: T::NAME, entries, capacity: self.installed.maps.capacity::<T>() }
    }

    fn next_turn(&mut self, now: Instant) -> Option<Turn> {
        if let Some(turn) = self.turns.pop() {
            return Some(turn);
        }
        let mut retries = std::iter::from_fn(|| self.retries.next(now));
        let work = retries.find(|work| !self.turns.contains(work))?;
        Some(Turn { work, since: None })
    }

    /// Returns about how many entries it handled.
    fn take_turn(&mut self, turn: Turn, model: &Model, now: Instant) -> io::Result<usize> {
        let outcome = match &turn.work {
            work if self.big.iter().any(|big| big.turn.work == *work) => {
                return Ok(self.defer(turn));
            }
            Work::Service(key) => {
                if let Some(view) = model.service(key).filter(ServiceView::is_served) {
                    return self.start(turn, view.id(), view.size(), model, now);
                }
                if let Some(id) = self.rename(key, None) {
                    self.turns.push(Work::Retire(id), now);
                }
                Ok(())
            }
            Work::Retire(id) if self.keys.contains_key(id) => Ok(()),
            &Work::Retire(id) => return self.start(turn, id, 0, model, now),
            Work::Prune if self.is_ahead(&turn) => return Ok(self.defer(turn)),
            Work::Prune => self.retire_unclaimed(turn.since.unwrap_or(now)),
            Work::ServiceRanges => {
                self.installed.lists.write(&mut self.installed.maps, &self.service_ranges)
            }
        };
        self.conclude(turn.work, outcome, now).map(|()| 0)
    }

    fn start(
        &mut self,
        turn: Turn,
        id: u64,
        size: usize,
        model: &Model,
        now: Instant,
    ) -> io::Result<usize> {
        let size = size.max(self.installed.shares.get(&id).map_or(0, |it| it.frontends.len()));
        let busy = self.big.iter().any(|big| big.task.id == id);
        if busy || (size > SLICE && self.big.len() >= MOST_BIG_TASKS) {
            return Ok(self.defer(turn));
        }
        let (task, predecessor) = match &turn.work {
            Work::Service(key) => {
                (Task::update(&mut self.installed, id), self.rename(key, Some(id)))
            }
            _ => (Task::removal(&mut self.installed, id), None),
        };
        let running = Running { turn, task, predecessor };
        if size > SLICE {
            self.big.push_back(running);
            return Ok(0);
        }
        // Each entry is looked at in several phases.
        self.advance(running, model, 8 * SLICE, now).map(|()| size)
    }

    fn defer(&mut self, turn: Turn) -> usize {
        self.turns.defer(turn);
        0
    }

    /// Gives a name its new ID, and returns the one that it no longer has.
    fn rename(&mut self, key: &ServiceKey, new: Option<u64>) -> Option<u64> {
        let old = self.ids.get(key).copied();
        if old == new {
            return None;
        }
        if let Some(id) = old {
            self.keys.remove(&id);
            self.ids.remove(key);
        }
        if let Some(id) = new {
            self.keys.insert(id, key.clone());
            self.ids.insert(key.clone(), id);
        }
        old
    }

    /// Whether a turn that is no younger than `turn` has been taken, but has not ended.
    fn is_ahead(&self, turn: &Turn) -> bool {
        let mut unfinished =
            self.big.iter().map(|running| &running.turn).chain(self.turns.deferred());
        unfinished.any(|other| other.since.is_some() && other.since <= turn.since)
    }

    fn retire_unclaimed(&mut self, since: Instant) -> Result<(), Fault> {
        let ids = self.installed.shares.keys().copied().filter(|id| !self.keys.contains_key(id));
        for id in ids.collect::<Vec<_>>() {
            self.turns.push(Work::Retire(id), since);
        }
        let orphans = self.installed.orphaned_members();
        self.installed.members.delete(&mut self.installed.maps, orphans)
    }

    /// Gives a task one slice, and keeps it among the big ones unless that ends it.
    fn advance(
        &mut self,
        mut running: Running,
        model: &Model,
        budget: usize,
        now: Instant,
    ) -> io::Result<()> {
        let (work, id) = (&running.turn.work, running.task.id);
        let view = || model.service(work.key()?).filter(|view| view.is_served() && view.id() == id);
        match running.task.advance(&mut self.installed, view, budget, now) {
            Ok(Progress::Unfinished) => {
                self.big.push_back(running);
                return Ok(());
            }
            Ok(Progress::Obsolete) => {}
            Ok(Progress::Postponed) => self.obstruct(work, None, now),
            Ok(Progress::Done) => self.conclude(running.turn.work, Ok(()), now)?,
            Err(fault) => self.conclude(running.turn.work, Err(fault), now)?,
        }
        if let Some(id) = running.predecessor {
            self.turns.push(Work::Retire(id), now);
        }
        Ok(())
    }

    fn conclude(&mut self, work: Work, outcome: Result<(), Fault>, now: Instant) -> io::Result<()> {
        if let Err(fault) = outcome {
            self.obstruct(&work, Some(obstacle_of(fault)?), now);
            return Ok(());
        }
        let recovered = self.retries.succeeded(&work, now);
        if let Work::Service(key) = work {
            self.installed.report.recovered.extend(recovered.then(|| key.clone()));
            self.installed.report.applied.push(key);
        }
        Ok(())
    }

    fn obstruct(&mut self, work: &Work, obstacle: Option<Obstacle>, now: Instant) {
        let news = self.retries.failed(work, obstacle.as_ref(), now);
        let report = &mut self.installed.report;
        report.failed_writes.extend(obstacle.as_ref().map(Obstacle::map));
        if let Some(obstacle) = obstacle.filter(|_| news) {
            report.obstacles.push((work.key().cloned(), obstacle));
        }
    }
}

fn obstacle_of(fault: Fault) -> io::Result<Obstacle> {
    match fault {
        Fault::Write(error) => Ok(error.into()),
        Fault::Read(error) => Err(error),
    }
}
