//! Brings one Service from what is installed to its target, a slice of writes at a time.
//!
//! An entry is written before whatever points at it, and removed after the last pointer. So the
//! agent may stop after any write, and each frontend leads to a whole old or a whole new set.

use std::ops::Range;
use std::time::Instant;

use weir_abi::{Frontend, FrontendKey, Member, PortUse, Service, port_range, protocol};

use super::distinct::distinct;
use super::installed::Installed;
use super::map_cache::Fault;
use super::{ServiceMaps, Target};

#[derive(Clone, Copy, Eq, PartialEq)]
enum Phase {
    Introduce,
    FlagPorts,
    WriteSets,
    AdmitMembers,
    /// Before any is switched, because only adding can find the map full.
    AddFrontends,
    SwitchFrontends,
    RemoveFrontends,
    NarrowMembers,
    RemoveMembers,
    Conclude,
}

const PHASES: [Phase; 10] = [
    Phase::Introduce,
    Phase::FlagPorts,
    Phase::WriteSets,
    Phase::AdmitMembers,
    Phase::AddFrontends,
    Phase::SwitchFrontends,
    Phase::RemoveFrontends,
    Phase::NarrowMembers,
    Phase::RemoveMembers,
    Phase::Conclude,
];

pub(super) struct Job {
    target: Target,
    /// That of its task.
    number: u64,
    /// An index into [`PHASES`], and one into that phase's items.
    phase: usize,
    item: usize,
    /// How much of the current set is written.
    slot: usize,
    old_frontends: Vec<FrontendKey>,
    /// Old and new: a crash may have left members of a port that has no frontend yet.
    ports: Vec<u64>,
    udp_ports: Vec<u64>,
    /// The frontends that were not there before.
    added: Vec<FrontendKey>,
}

impl Job {
    /// The caller must have no other job for this Service, and must end this one with
    /// [`Self::finish`].
    pub fn begin<M: ServiceMaps>(
        installed: &mut Installed<M>,
        target: Target,
        number: u64,
    ) -> Self {
        let share = installed.shares.entry(target.id).or_default();
        share.task = number;
        let old_frontends = share.frontends.clone();
        share.frontends.extend(target.frontends.iter().map(|frontend| frontend.key));
        share.ports.extend(target.frontends.iter().map(|frontend| frontend.service_port));
        for set in &target.sets {
            installed.sets.hold(set.id);
            share.sets.push(set.id);
        }
        for list in &target.lists {
            installed.lists.holds.hold(list.id);
            share.lists.push(list.id);
        }
        let old = old_frontends.iter().filter_map(|key| installed.frontends.get(key));
        let udp = old.chain(&target.frontends).filter(|it| it.key.protocol == protocol::UDP);
        Self {
            udp_ports: distinct(udp.map(|frontend| frontend.service_port)),
            number,
            phase: 0,
            item: 0,
            slot: 0,
            added: Vec::new(),
            old_frontends,
            ports: distinct(share.ports.iter().copied()),
            target,
        }
    }

    /// Works on about `budget` entries, and returns whether the job is done.
    pub fn advance<M: ServiceMaps>(
        &mut self,
        installed: &mut Installed<M>,
        mut budget: usize,
    ) -> Result<bool, Fault> {
        while let Some(&phase) = PHASES.get(self.phase) {
            let items = self.items(phase);
            if self.item == items {
                (self.phase, self.item) = (self.phase + 1, 0);
            } else if budget == 0 {
                return Ok(false);
            } else {
                let part = self.item..items.min(self.item.saturating_add(budget));
                budget = budget.saturating_sub(self.run(installed, phase, part, budget)?);
            }
        }
        Ok(true)
    }

    /// Ends the job, done or not. One that stopped before its switch takes its frontends back.
    pub fn finish<M: ServiceMaps>(
        &self,
        installed: &mut Installed<M>,
        now: Instant,
    ) -> Result<(), Fault> {
        let mut outcome = Ok(());
        if PHASES.get(self.phase) == Some(&Phase::AddFrontends) {
            outcome = remove_frontends(installed, self.target.id, self.added.iter());
        }
        installed.settle(self.target.id, now);
        outcome
    }

    fn items(&self, phase: Phase) -> usize {
        match phase {
            Phase::Introduce | Phase::Conclude => 1,
            Phase::FlagPorts | Phase::AddFrontends | Phase::SwitchFrontends => {
                self.target.frontends.len()
            }
            Phase::WriteSets => self.target.sets.len(),
            Phase::AdmitMembers | Phase::NarrowMembers => self.target.members.len(),
            Phase::RemoveFrontends => self.old_frontends.len(),
            Phase::RemoveMembers => self.ports.len(),
        }
    }

    /// Works on some or all of `part`, moves on past what is done, and returns the cost.
    fn run<M: ServiceMaps>(
        &mut self,
        installed: &mut Installed<M>,
        phase: Phase,
        part: Range<usize>,
        budget: usize,
    ) -> Result<usize, Fault> {
        let (end, cost) = (part.end, part.len());
        match phase {
            Phase::Introduce => self.introduce(installed)?,
            Phase::FlagPorts => flag_ports(installed, &self.target.frontends[part])?,
            Phase::WriteSets => return self.write_set(installed, budget),
            Phase::AdmitMembers => self.admit_members(installed, part)?,
            Phase::AddFrontends => self.add_frontends(installed, part)?,
            Phase::SwitchFrontends => self.switch_frontends(installed, part)?,
            Phase::RemoveFrontends => {
                let gone = self.old_frontends[part].iter().filter(|key| !self.target.serves(key));
                remove_frontends(installed, self.target.id, gone)?;
            }
            Phase::NarrowMembers => {
                let members = self.target.members[part].iter().copied();
                installed.members.put(&mut installed.maps, members)?;
            }
            Phase::RemoveMembers => return self.remove_members(installed, budget),
            Phase::Conclude => self.conclude(installed)?,
        }
        self.item = end;
        Ok(cost)
    }

    /// Gives the Service a name in the maps, a traffic slot and its source ranges.
    fn introduce<M: ServiceMaps>(&mut self, installed: &mut Installed<M>) -> Result<(), Fault> {
        let (id, Some(record)) = (self.target.id, self.target.record) else { return Ok(()) };
        if installed.records.get(&id).is_none() {
            // A health check must not pass before the Service is served.
            let early = match record.health_check_node_port {
                0 => record,
                _ => Service { health_check_node_port: 0, ..record },
            };
            installed.records.put(&mut installed.maps, [(id, early)])?;
        }
        let share = installed.shares.entry(id).or_default();
        if share.traffic_slot == 0
            && let Some(slot) = installed.slots.take(id)
        {
            if let Err(error) = installed.maps.reset_traffic(slot) {
                installed.revisit.extend(installed.slots.give_back(id, slot));
                return Err(error.into());
            }
            share.traffic_slot = slot;
        }
        for frontend in &mut self.target.frontends {
            frontend.traffic_slot = share.traffic_slot;
        }
        self.target.lists.iter().try_for_each(|it| installed.lists.write(&mut installed.maps, it))
    }

    fn write_set<M: ServiceMaps>(
        &mut self,
        installed: &mut Installed<M>,
        budget: usize,
    ) -> Result<usize, Fault> {
        let set = &self.target.sets[self.item];
        let (mut end, mut cost) = (set.backends.len(), 1);
        if !installed.sets.is_whole(set) {
            end = end.min(self.slot.saturating_add(budget));
            cost = end - self.slot;
            installed.sets.write(&mut installed.maps, set, self.slot..end)?;
        }
        self.slot = end;
        if end == set.backends.len() {
            (self.item, self.slot) = (self.item + 1, 0);
        }
        Ok(cost)
    }

    /// Until the switch is over, a member is in each set that it was in or will be in.
    fn admit_members<M: ServiceMaps>(
        &self,
        installed: &mut Installed<M>,
        part: Range<usize>,
    ) -> Result<(), Fault> {
        let widen = |(key, new): &(_, Member)| {
            let old = installed.members.get(key).copied().unwrap_or_default();
            let in_cluster_set = old.in_cluster_set | new.in_cluster_set;
            let in_local_set = old.in_local_set | new.in_local_set;
            (*key, Member { in_cluster_set, in_local_set, ..*new })
        };
        let members: Vec<_> = self.target.members[part].iter().map(widen).collect();
        installed.members.put(&mut installed.maps, members)
    }

    fn add_frontends<M: ServiceMaps>(
        &mut self,
        installed: &mut Installed<M>,
        part: Range<usize>,
    ) -> Result<(), Fault> {
        let absent = |frontend: &&Frontend| installed.frontends.get(&frontend.key).is_none();
        let new: Vec<_> =
            self.target.frontends[part].iter().filter(absent).map(|it| (it.key, *it)).collect();
        self.added.extend(new.iter().map(|(key, _)| key));
        installed.frontends.put(&mut installed.maps, new)
    }

    fn switch_frontends<M: ServiceMaps>(
        &self,
        installed: &mut Installed<M>,
        part: Range<usize>,
    ) -> Result<(), Fault> {
        let mut switched = Vec::new();
        for new in &self.target.frontends[part] {
            if let Some(old) = installed.frontends.get(&new.key) {
                let owner = installed.shares.get(&old.service);
                if owner.is_some_and(|owner| owner.task > self.number) {
                    // Its owner was planned from a later state of the cluster than this job.
                    installed.revisit.push(self.target.id);
                    continue;
                }
                installed.report.udp_backends_left |=
                    new.key.protocol == protocol::UDP && old.service_port != new.service_port;
            }
            switched.push((new.key, *new));
        }
        installed.frontends.put(&mut installed.maps, switched)
    }

    fn remove_members<M: ServiceMaps>(
        &mut self,
        installed: &mut Installed<M>,
        budget: usize,
    ) -> Result<usize, Fault> {
        let port = self.ports[self.item];
        let members = &self.target.members;
        let first = members.partition_point(|(key, _)| key.service_port < port);
        // Both are sorted, and every wanted member is installed by now.
        let mut wanted = members[first..].iter().map(|(key, _)| key).peekable();
        let unwanted = installed.members_of(port).filter(|key| wanted.next_if_eq(key).is_none());
        let gone: Vec<_> = unwanted.take(budget).copied().collect();
        let cost = gone.len();
        installed.report.udp_backends_left |=
            cost > 0 && self.udp_ports.binary_search(&port).is_ok();
        installed.members.delete(&mut installed.maps, gone)?;
        self.item += usize::from(cost < budget);
        Ok(cost.max(1))
    }

    fn conclude<M: ServiceMaps>(&self, installed: &mut Installed<M>) -> Result<(), Fault> {
        let id = self.target.id;
        let checked = |record: &Service| record.health_check_node_port != 0;
        let old = installed.records.get(&id).copied();
        match self.target.record {
            Some(record) => installed.records.put(&mut installed.maps, [(id, record)])?,
            None => installed.records.delete(&mut installed.maps, [id])?,
        }
        // Not only when they differ: an earlier attempt may have written it and still failed.
        if old.iter().chain(&self.target.record).any(checked) {
            installed.report.health_checks.push((id, self.target.record.filter(checked)));
        }
        Ok(())
    }
}

fn flag_ports<M: ServiceMaps>(
    installed: &mut Installed<M>,
    frontends: &[Frontend],
) -> Result<(), Fault> {
    for frontend in frontends.iter().filter(|frontend| frontend.key.port != 0) {
        let mut flag = |index: u32, change: &dyn Fn(&mut PortUse)| {
            let mut flags = installed.ports.fetch(&installed.maps, index)?.unwrap_or_default();
            change(&mut flags);
            installed.ports.put(&mut installed.maps, [(index, flags)])
        };
        if frontend.key.is_range() {
            flag(port_range::index(&frontend.key.address), &|flags| flags.add_range(frontend))?;
            flag(port_range::ANY_RANGE, &PortUse::announce_ranges)?;
        } else {
            flag(frontend.key.port.into(), &|flags| flags.add_port(frontend))?;
        }
    }
    Ok(())
}

/// Leaves alone those that another Service has taken over.
fn remove_frontends<'a, M: ServiceMaps>(
    installed: &mut Installed<M>,
    service: u64,
    keys: impl Iterator<Item = &'a FrontendKey>,
) -> Result<(), Fault> {
    let gone: Vec<_> =
        keys.filter(|key| installed.owned(service, key).is_some()).copied().collect();
    installed.report.udp_backends_left |= gone.iter().any(|key| key.protocol == protocol::UDP);
    installed.frontends.delete(&mut installed.maps, gone)
}
