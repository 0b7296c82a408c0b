//! Counts each backend's open flows again, during a pass of the garbage collector. The programs do not
//! see a flow expire, and know nothing of those that were open before its Service was counted.

use std::collections::{HashMap, HashSet};
use std::io;

use weir_abi::{BackendId, Flow, FlowKey, Load, tick};

use crate::dataplane::{Dataplane, Map};

/// An entry that has counted nothing for so long is removed.
const UNUSED: u32 = 600 * tick::SECOND;

pub(super) struct Census {
    loads: Map<BackendId, Load>,
    services: HashSet<u64>,
    /// Each backend's count when the pass began, and the flows that the pass has met.
    backends: HashMap<BackendId, (u32, u32)>,
}

/// Whether any backend has open flows that count.
pub(super) fn is_needed(dataplane: &Dataplane) -> io::Result<bool> {
    let is_counting = |(key, load): &(BackendId, Load)| !key.is_host() && load.count != 0;
    let loads = dataplane.loads()?;
    let found = loads.entries().find(|entry| entry.as_ref().map_or(true, is_counting));
    found.transpose().map(|found| found.is_some())
}

impl Census {
    pub fn begin(dataplane: &Dataplane, now: u32) -> io::Result<Self> {
        let (loads, mut backends) = (dataplane.loads()?, HashMap::new());
        for entry in loads.entries() {
            let (key, load) = entry?;
            // A key with no protocol counts turns.
            if (key.is_host() || load.count == 0) && tick::since(load.used, now) > UNUSED {
                loads.delete(&key)?;
            } else if !key.is_host() {
                backends.insert(key, (load.count, 0));
            }
        }
        Ok(Self { loads, services: backends.keys().map(|key| key.service).collect(), backends })
    }

    pub fn count(&mut self, key: &FlowKey, flow: &Flow) {
        if flow.is_load(key) && self.services.contains(&flow.service) {
            self.backends.entry(BackendId::of_flow(key, flow)).or_default().1 += 1;
        }
    }

    /// A count that changes between the read and the write is off by one until the next pass.
    pub fn finish(self) -> io::Result<()> {
        for (key, (before, met)) in self.backends {
            let load = self.loads.get(&key)?.unwrap_or_default();
            // The pass may have met any part of what changed while it ran.
            let with_change =
                met.saturating_add_signed(load.count.wrapping_sub(before).cast_signed());
            let count = load.open_flows().clamp(met.min(with_change), met.max(with_change));
            if count != load.count {
                // With no room, the backend looks idle.
                let _ = self.loads.put(&key, &Load { count, ..load });
            }
        }
        Ok(())
    }
}
