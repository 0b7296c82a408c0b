use std::collections::HashMap;
use std::io;

use weir_abi::{
    Address, Backend, BackendKey, Frontend, FrontendKey, Member, MemberKey, PortUse, RangeKey,
    Service,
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
    /// Only the ports of frontends.
    pub(super) ports: HashMap<u16, PortUse>,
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
        for port in contents.frontends.keys().map(|key| key.port) {
            if let std::collections::hash_map::Entry::Vacant(place) = contents.ports.entry(port) {
                place.insert(maps.ports.get(&port.into())?.unwrap_or_default());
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

    /// Whether the programs look for a frontend at `key` at all.
    pub(super) fn flags_port(&self, key: &FrontendKey) -> bool {
        let flags = self.ports.get(&key.port).copied().unwrap_or_default();
        let flag = if key.address == Address::ANY { flags.node_port } else { flags.frontend };
        key.port == 0 || flag == 1
    }
}
