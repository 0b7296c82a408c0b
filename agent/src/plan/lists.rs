//! The lists of prefixes in the map.

use std::collections::HashMap;
use std::io;
use std::time::Instant;

use weir_abi::RangeKey;

use super::holds::Holds;
use super::map_cache::{Fault, ServiceMapCache};
use super::table::Ranges;
use super::{RangeList, ServiceMaps};

pub(super) struct Lists {
    pub entries: ServiceMapCache<Ranges>,
    pub holds: Holds,
    /// Each list's keys that may be in the map.
    keys: HashMap<u64, Vec<RangeKey>>,
}

impl Lists {
    /// Every list but that of the ServiceCIDRs starts out released.
    pub fn adopt(maps: &impl ServiceMaps, now: Instant) -> io::Result<Self> {
        let entries = ServiceMapCache::<Ranges>::adopt(maps)?;
        let mut keys = HashMap::<_, Vec<_>>::new();
        let mut holds = Holds::default();
        for (key, _) in entries.iter() {
            let list = keys.entry(key.list).or_default();
            if list.is_empty() && key.list != RangeKey::SERVICE_RANGES {
                holds.release(key.list, now);
            }
            list.push(*key);
        }
        Ok(Self { entries, holds, keys })
    }

    pub fn size(&self, id: u64) -> usize {
        self.keys.get(&id).map_or(0, Vec::len)
    }

    /// Adds the prefixes that the list lacks, then removes those that it should not have.
    pub fn write(&mut self, maps: &mut impl ServiceMaps, list: &RangeList) -> Result<(), Fault> {
        let known = self.keys.entry(list.id).or_default();
        known.extend(&list.keys);
        known.sort_unstable();
        known.dedup();
        self.entries.put(maps, list.keys.iter().map(|key| (*key, 1)))?;
        let unwanted = |key: &RangeKey| list.keys.binary_search(key).is_err();
        self.entries.delete(maps, known.iter().copied().filter(unwanted))?;
        known.clone_from(&list.keys);
        Ok(())
    }

    /// Deletes the oldest list, if it was released before `deadline`.
    pub fn collect(&mut self, maps: &mut impl ServiceMaps, deadline: Instant) -> Result<(), Fault> {
        if let Some((since, id)) = self.holds.oldest()
            && since <= deadline
        {
            self.entries.delete(maps, self.keys.get(&id).into_iter().flatten().copied())?;
            self.keys.remove(&id);
            self.holds.forget(id);
        }
        Ok(())
    }
}
