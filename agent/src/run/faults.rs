//! Turns `weir_faults` into a bounded number of series, and removes the entries of deleted Services.

use std::collections::{BTreeMap, HashMap};
use std::io;

use weir_abi::Service;
use weir_abi::diagnosis::{Fault, FaultKey, FaultKind};

use crate::dataplane::Map;
use crate::metrics::ServiceFault;
use crate::model::ServiceKey;

pub(super) struct Faults {
    map: Map<FaultKey, Fault>,
    services: Map<u64, Service>,
    /// How many more Services may have series of their own. The rest share some.
    room: usize,
    /// Whether each has its own. That never changes, or a shared count would fall.
    is_named: HashMap<u64, bool>,
    /// What deleted Services had added to the shared series.
    left_behind: BTreeMap<FaultKind, u64>,
}

impl Faults {
    pub fn new(map: Map<FaultKey, Fault>, services: Map<u64, Service>, room: u16) -> Self {
        let (is_named, left_behind) = Default::default();
        Self { map, services, room: room.into(), is_named, left_behind }
    }

    pub fn read(&mut self) -> io::Result<Vec<ServiceFault>> {
        let mut by_service = BTreeMap::<_, Vec<_>>::new();
        for entry in self.map.entries() {
            let (key, fault) = entry?;
            by_service.entry(key.service).or_default().push((key, fault.count));
        }
        let (mut series, mut shared) = (Vec::new(), Vec::new());
        for (id, counts) in by_service {
            let kinds = counts.iter().filter_map(|(key, count)| Some((key.kind()?, *count)));
            match self.services.get(&id)? {
                None => self.forget(id, &counts)?,
                Some(record) if self.is_named(id) => {
                    let key = ServiceKey::of_record(&record);
                    series.extend(kinds.map(|count| one(key.namespace(), key.name(), count)));
                }
                Some(_) => shared.extend(kinds),
            }
        }
        shared.extend(self.left_behind.iter().map(|(kind, count)| (*kind, *count)));
        series.extend(shared.into_iter().map(|count| one("", "", count)));
        Ok(series)
    }

    fn is_named(&mut self, id: u64) -> bool {
        *self.is_named.entry(id).or_insert_with(|| {
            let left = self.room.checked_sub(1);
            self.room = left.unwrap_or(0);
            left.is_some()
        })
    }

    fn forget(&mut self, id: u64, counts: &[(FaultKey, u64)]) -> io::Result<()> {
        let was_named = self.is_named.remove(&id);
        self.room += usize::from(was_named == Some(true));
        for (key, count) in counts {
            self.map.delete(key)?;
            if let Some(kind) = key.kind().filter(|_| was_named == Some(false)) {
                *self.left_behind.entry(kind).or_default() += count;
            }
        }
        Ok(())
    }
}

fn one(namespace: &str, name: &str, (kind, count): (FaultKind, u64)) -> ServiceFault {
    ServiceFault { namespace: namespace.into(), name: name.into(), kind, count }
}
