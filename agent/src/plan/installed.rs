//! What the maps hold, by Service.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::time::Instant;

use weir_abi::{Address, Frontend, FrontendKey, MemberKey};

use super::distinct::distinct;
use super::lists::Lists;
use super::map_cache::ServiceMapCache;
use super::sets::Sets;
use super::slots::Slots;
use super::table::{Frontends, Members, Ports, Services};
use super::{Dropping, Report, ServiceMaps};

/// The entries that one Service accounts for.
#[derive(Default)]
pub(super) struct Share {
    /// Another Service may have taken some of them over since.
    pub frontends: Vec<FrontendKey>,
    /// The Service ports that may have members.
    pub ports: Vec<u64>,
    /// What it holds.
    pub sets: Vec<u64>,
    pub lists: Vec<u64>,
    pub traffic_slot: u16,
    /// The number of its latest task that has written; zero for none yet.
    pub task: u64,
    dropping: Dropping,
}

pub(super) struct Installed<M> {
    pub maps: M,
    pub frontends: ServiceMapCache<Frontends>,
    pub members: ServiceMapCache<Members>,
    pub records: ServiceMapCache<Services>,
    pub ports: ServiceMapCache<Ports>,
    pub sets: Sets,
    pub lists: Lists,
    pub slots: Slots,
    pub shares: BTreeMap<u64, Share>,
    pub tasks_begun: u64,
    /// Services that must be planned again, though the cluster has not changed.
    pub revisit: Vec<u64>,
    pub dropping: Dropping,
    pub report: Report,
}

impl<M: ServiceMaps> Installed<M> {
    /// Reads the maps, and writes nothing.
    pub fn adopt(maps: M, traffic_slots: u16, now: Instant) -> io::Result<Self> {
        let frontends = ServiceMapCache::<Frontends>::adopt(&maps)?;
        let records = ServiceMapCache::<Services>::adopt(&maps)?;
        let mut shares: BTreeMap<_, _> =
            records.iter().map(|(id, _)| (*id, Share::default())).collect();
        let mut owners = BTreeMap::new();
        for (key, frontend) in frontends.iter() {
            let share = shares.entry(frontend.service).or_default();
            share.frontends.push(*key);
            let slot = frontend.traffic_slot;
            if share.traffic_slot == 0
                && (1..=traffic_slots).contains(&slot)
                && !owners.contains_key(&slot)
            {
                owners.insert(slot, frontend.service);
                share.traffic_slot = slot;
            }
        }
        let ids: Vec<_> = shares.keys().copied().collect();
        let mut installed = Self {
            members: ServiceMapCache::adopt(&maps)?,
            ports: ServiceMapCache::empty(),
            sets: Sets::adopt(&maps, now)?,
            lists: Lists::adopt(&maps, now)?,
            slots: Slots::new(traffic_slots, owners),
            tasks_begun: 0,
            revisit: Vec::new(),
            dropping: Dropping::default(),
            report: Report::default(),
            frontends,
            records,
            shares,
            maps,
        };
        for id in ids {
            installed.settle(id, now);
        }
        Ok(installed)
    }

    /// The frontend at `key`, if it is this Service's.
    pub fn owned(&self, service: u64, key: &FrontendKey) -> Option<&Frontend> {
        self.frontends.get(key).filter(|frontend| frontend.service == service)
    }

    pub fn members_of(&self, port: u64) -> impl Iterator<Item = &MemberKey> {
        let last = Address { octets: [u8::MAX; 16] };
        let last = MemberKey { reserved: [u8::MAX; 6], ..MemberKey::new(port, last, u16::MAX) };
        self.members.keys_in(MemberKey::new(port, Address::ANY, 0)..=last)
    }

    /// Members of no Service's port, as a crash can leave them.
    pub fn orphaned_members(&self) -> Vec<MemberKey> {
        let ports: HashSet<_> = self.shares.values().flat_map(|share| &share.ports).collect();
        let keys = self.members.iter().map(|(key, _)| *key);
        keys.filter(|key| !ports.contains(&key.service_port)).collect()
    }

    /// Makes a Service hold just what its frontends in the map point at.
    pub fn settle(&mut self, id: u64, now: Instant) {
        let Some(mut share) = self.shares.remove(&id) else { return };
        share.frontends.retain(|key| self.owned(id, key).is_some());
        share.frontends = distinct(share.frontends);
        let frontends = || share.frontends.iter().filter_map(|key| self.frontends.get(key));
        let sets = frontends().flat_map(|frontend| [frontend.cluster_set, frontend.local_set]);
        let sets = distinct(sets.filter(|id| *id != 0));
        let lists = distinct(frontends().map(|it| it.source_ranges).filter(|id| *id != 0));
        let dropping = Dropping::among(frontends());
        let ports = frontends().map(|frontend| frontend.service_port).chain(share.ports);
        share.ports = distinct(ports.filter(|port| self.members_of(*port).next().is_some()));
        self.dropping.replace(std::mem::replace(&mut share.dropping, dropping), dropping);

        for id in &sets {
            self.sets.hold(*id);
        }
        for id in std::mem::replace(&mut share.sets, sets) {
            self.sets.release(id, now);
        }
        for id in &lists {
            self.lists.holds.hold(*id);
        }
        for id in std::mem::replace(&mut share.lists, lists) {
            self.lists.holds.release(id, now);
        }

        if share.frontends.is_empty() && share.ports.is_empty() && self.records.get(&id).is_none() {
            self.revisit.extend(self.slots.give_back(id, share.traffic_slot));
        } else {
            self.shares.insert(id, share);
        }
    }
}
