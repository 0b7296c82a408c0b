use std::collections::HashMap;
use std::io;

use weir_abi::{
    Backend, BackendKey, Frontend, FrontendKey, Member, MemberKey, PortUse, RangeKey, Service,
    port_range,
};

use crate::dataplane::Maps;
use crate::inspect::full_name;

/// A copy of the Service maps.
#[derive(Clone, Default)]
pub struct Contents {
    pub(super) frontends: HashMap<FrontendKey, Frontend>,
    pub(super) services: HashMap<u64, Service>,
    pub(super) backends: HashMap<BackendKey, Backend>,
    pub(super) members: HashMap<MemberKey, Member>,
    /// By list, sorted.
    pub(super) ranges: HashMap<u64, Vec<RangeKey>>,
    /// Only the elements that frontends need.
    pub(super) ports: HashMap<u32, PortUse>,
}

impl Contents {
    /// Frontends come first, since whatever they point at was written before them.
    pub fn read(maps: &Maps) -> io::Result<Self> {
        let mut contents = Self {
            frontends: maps.frontends.entries().collect::<io::Result<_>>()?,
            services: maps.services.entries().collect::<io::Result<_>>()?,
            backends: maps.backends.entries().collect::<io::Result<_>>()?,
            members: maps.members.entries().collect::<io::Result<_>>()?,
            ..Self::default()
        };
        for entry in maps.ranges.entries() {
            let (key, _) = entry?;
            contents.ranges.entry(key.list).or_default().push(key);
        }
        contents.ranges.values_mut().for_each(|list| list.sort_unstable());
        let indexes = contents.frontends.keys().map(index_of).chain([port_range::ANY_RANGE]);
        for index in indexes {
            if let std::collections::hash_map::Entry::Vacant(place) = contents.ports.entry(index) {
                place.insert(maps.ports.get(&index)?.unwrap_or_default());
            }
        }
        Ok(contents)
    }

    pub(super) fn name_of(&self, service: u64) -> Option<String> {
        self.services.get(&service).map(full_name)
    }

    /// Fails with the first slot that is empty.
    pub(super) fn set(&self, set: u64, count: u32) -> Result<Vec<Backend>, u32> {
        let backend = |slot| self.backends.get(&BackendKey { set, slot, reserved: 0 }).ok_or(slot);
        (0..count).map(|slot| backend(slot).copied()).collect()
    }

    pub(super) fn list(&self, id: u64) -> &[RangeKey] {
        self.ranges.get(&id).map_or(&[], Vec::as_slice)
    }

    /// Whether the programs look for this frontend at all.
    pub(super) fn flags_port(&self, frontend: &Frontend) -> bool {
        let flags = |index| self.ports.get(&index).copied().unwrap_or_default();
        let found = flags(index_of(&frontend.key));
        let mut needed = found;
        if frontend.key.is_range() {
            needed.add_range(frontend);
            return needed == found && flags(port_range::ANY_RANGE).announces_ranges();
        }
        needed.add_port(frontend);
        frontend.key.port == 0 || needed == found
    }
}

fn index_of(key: &FrontendKey) -> u32 {
    if key.is_range() { port_range::index(&key.address) } else { key.port.into() }
}
