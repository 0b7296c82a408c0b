//! The backend sets in the map. Of each, only its size and a checksum are kept in memory.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Bound, Range};
use std::time::Instant;

use weir_abi::BackendKey;

use super::checksum::entry_checksum;
use super::holds::Holds;
use super::map_cache::Fault;
use super::table::{Backends, Runs};
use super::{BackendSet, Cursor, SLICE, ServiceMaps, ServiceTable, WriteError};

#[derive(Default)]
pub(super) struct Stored {
    /// No slot from here on is in the map.
    extent: u32,
    /// The same for its runs of seeds.
    runs: u32,
    /// Of what is in the map; `None` while that is unknown.
    checksum: Option<u64>,
    /// What the running audit has found; `None` if the set was written since the audit began.
    audited: Option<u64>,
}

/// A table that holds a part of each set.
pub(super) trait SetTable: ServiceTable<Key = BackendKey> {
    fn extent(stored: &mut Stored) -> &mut u32;
}

impl SetTable for Backends {
    fn extent(stored: &mut Stored) -> &mut u32 {
        &mut stored.extent
    }
}

impl SetTable for Runs {
    fn extent(stored: &mut Stored) -> &mut u32 {
        &mut stored.runs
    }
}

#[derive(Default)]
pub(super) struct Sets {
    stored: BTreeMap<u64, Stored>,
    holds: Holds,
    /// Entries of all sets.
    used: usize,
    /// Entries of the sets that are held.
    held: usize,
}

fn keys(set: u64, slots: Range<u32>) -> Vec<BackendKey> {
    slots.map(|slot| BackendKey { set, slot, reserved: 0 }).collect()
}

fn slot(index: usize) -> u32 {
    u32::try_from(index).unwrap_or(u32::MAX)
}

impl Sets {
    /// Every set starts out released. None is trusted until its checksum is seen to be right.
    pub fn adopt(maps: &impl ServiceMaps, now: Instant) -> io::Result<Self> {
        let mut sets = Self::default();
        sets.adopt_table::<Backends>(maps)?;
        if maps.keep_seeds() {
            sets.adopt_table::<Runs>(maps)?;
        }
        for (id, stored) in &sets.stored {
            sets.used += stored.extent as usize;
            sets.holds.release(*id, now);
        }
        Ok(sets)
    }

    fn adopt_table<T: SetTable>(&mut self, maps: &impl ServiceMaps) -> io::Result<()> {
        let slots = slot(maps.capacity::<T>());
        maps.read_all::<T>(|key, entry| {
            // Anything else is a stray, and the audit's to delete.
            if key.slot < slots && key.reserved == 0 {
                let stored = self.stored.entry(key.set).or_default();
                let extent = T::extent(stored);
                *extent = (*extent).max(key.slot + 1);
                let sum = stored.checksum.get_or_insert(0);
                *sum = sum.wrapping_add(entry_checksum(key.slot, entry));
            }
        })
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn size(&self, id: u64) -> usize {
        self.stored.get(&id).map_or(0, |stored| stored.extent as usize)
    }

    pub fn is_held(&self, id: u64) -> bool {
        self.holds.is_held(id)
    }

    pub fn is_whole(&self, set: &BackendSet) -> bool {
        self.stored.get(&set.id).is_some_and(|stored| stored.checksum == Some(set.checksum))
    }

    pub fn hold(&mut self, id: u64) {
        if self.holds.hold(id) {
            self.held += self.size(id);
        }
    }

    pub fn release(&mut self, id: u64, now: Instant) {
        if self.holds.release(id, now) {
            self.held -= self.size(id);
        }
    }

    pub fn oldest_release(&self) -> Option<Instant> {
        self.holds.oldest().map(|(since, _)| since)
    }

    /// Writes a part of a set that is held. The caller goes through the parts in order.
    pub fn write(
        &mut self,
        maps: &mut impl ServiceMaps,
        set: &BackendSet,
        part: Range<usize>,
    ) -> Result<(), WriteError> {
        let (slots, last) = (slot(part.start)..slot(part.end), part.end == set.backends.len());
        self.resize(set.id, slot(self.size(set.id)).max(slots.end), None);
        maps.put::<Backends>(&keys(set.id, slots.clone()), &set.backends[part])?;
        if last {
            let runs = slot(set.runs.len());
            self.stored.entry(set.id).or_default().runs = runs;
            if runs != 0 {
                maps.put::<Runs>(&keys(set.id, 0..runs), &set.runs)?;
            }
            self.resize(set.id, slots.end, Some(set.checksum));
        }
        Ok(())
    }

    /// Deletes a slice of the sets that were released before `deadline`.
    pub fn collect(
        &mut self,
        maps: &mut impl ServiceMaps,
        deadline: Instant,
    ) -> Result<(), WriteError> {
        let mut budget = SLICE;
        while let Some((since, id)) = self.holds.oldest()
            && since <= deadline
            && budget > 0
        {
            let extent = self.size(id);
            let left = extent.saturating_sub(budget);
            budget -= (extent - left).max(1);
            self.resize(id, slot(extent), None);
            let runs = &mut self.stored.entry(id).or_default().runs;
            if *runs != 0 {
                maps.delete::<Runs>(&keys(id, 0..*runs))?;
                *runs = 0;
            }
            let mut keys = keys(id, slot(left)..slot(extent));
            keys.reverse();
            if !keys.is_empty() {
                maps.delete::<Backends>(&keys)?;
            }
            self.resize(id, slot(left), None);
            if left == 0 {
                self.stored.remove(&id);
                self.holds.forget(id);
            }
        }
        Ok(())
    }

    fn resize(&mut self, id: u64, extent: u32, checksum: Option<u64>) {
        let stored = self.stored.entry(id).or_default();
        let old = stored.extent as usize;
        *stored = Stored { extent, runs: stored.runs, checksum, audited: None };
        self.used = self.used + extent as usize - old;
        if self.holds.is_held(id) {
            self.held = self.held + extent as usize - old;
        }
    }

    /// The first third of an audit: clears a slice of the sums. Returns the ID to go on after.
    pub fn audit_reset(&mut self, after: Option<u64>) -> Option<u64> {
        self.visit_slice(after, |_, stored| stored.audited = Some(0))
    }

    /// The second: deletes a page's strays, and adds up the rest.
    pub fn audit_page<T: SetTable>(
        &mut self,
        maps: &mut impl ServiceMaps,
        from: Cursor,
        repairs: &mut usize,
    ) -> Result<Option<Cursor>, Fault> {
        let mut strays = Vec::new();
        let next = maps.read_page::<T>(from, |key, entry| {
            let stored = self.stored.get_mut(&key.set).filter(|_| key.reserved == 0);
            match stored.map(|stored| (key.slot < *T::extent(stored), &mut stored.audited)) {
                Some((true, Some(sum))) => *sum = sum.wrapping_add(entry_checksum(key.slot, entry)),
                Some((true, None)) => {}
                _ => strays.push(*key),
            }
        })?;
        if !strays.is_empty() {
            maps.delete::<T>(&strays)?;
            *repairs += strays.len();
        }
        Ok(next)
    }

    /// The last: stops trusting the sets whose sums are wrong, and adds them to `damaged`.
    pub fn audit_sums(&mut self, after: Option<u64>, damaged: &mut Vec<u64>) -> Option<u64> {
        self.visit_slice(after, |id, stored| {
            if let (Some(found), Some(expected)) = (stored.audited.take(), stored.checksum)
                && found != expected
            {
                stored.checksum = None;
                damaged.push(id);
            }
        })
    }

    fn visit_slice(
        &mut self,
        after: Option<u64>,
        mut visit: impl FnMut(u64, &mut Stored),
    ) -> Option<u64> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let mut last = None;
        for (id, stored) in self.stored.range_mut((start, Bound::Unbounded)).take(SLICE) {
            visit(*id, stored);
            last = Some(*id);
        }
        last
    }
}
