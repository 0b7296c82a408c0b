//! Whether a Service's change fits in the maps, decided before any of it is written.

use super::installed::{Installed, Share};
use super::table::{Backends, Frontends, Members, Ranges, Services};
use super::{SLICE, ServiceMaps, ServiceTable, Target};

/// A change writes its new entries before it frees the old ones. So Services may not grow into the
/// last eighth of a map: endpoints must still be able to roll when it is full.
const HEADROOM_DIVISOR: usize = 8;

/// A big Service that keeps changing leaves a trail of released sets. It waits, and its changes
/// merge, while they have more entries than this or leave less than half of the headroom.
const MOST_RELEASED: usize = 1 << 16;

pub(super) enum Room {
    Enough,
    /// Once released sets and lists have been freed.
    Soon,
    Lacking {
        map: &'static str,
    },
}

/// Counts of one table's entries.
struct Demand {
    used: usize,
    /// Of `used`, those that are not waiting to be freed.
    live: usize,
    /// To be written.
    added: usize,
    /// By how many `live` will have risen in the end.
    growth: usize,
}

impl Demand {
    fn of_plain_table(used: usize, added: usize, wanted: usize, installed: usize) -> Self {
        Self { used, live: used, added, growth: added.min(wanted.saturating_sub(installed)) }
    }

    fn judge<T: ServiceTable>(&self, maps: &impl ServiceMaps) -> Room {
        let capacity = maps.capacity::<T>();
        let (released, needed) = (self.used - self.live, self.used + self.added);
        let crowded =
            released > MOST_RELEASED || needed > capacity - capacity / HEADROOM_DIVISOR / 2;
        let gives_way = self.added > SLICE && released > 0 && crowded;
        let outgrown =
            self.growth > 0 && self.live + self.growth > capacity - capacity / HEADROOM_DIVISOR;
        if outgrown || (self.added > 0 && self.live + self.added > capacity) {
            Room::Lacking { map: T::NAME }
        } else if gives_way || (self.added > 0 && needed > capacity) {
            Room::Soon
        } else {
            Room::Enough
        }
    }
}

impl<M: ServiceMaps> Installed<M> {
    pub fn room_for(&self, target: &Target) -> Room {
        let nothing = Share::default();
        let share = self.shares.get(&target.id).unwrap_or(&nothing);
        let new_record =
            usize::from(target.record.is_some() && self.records.get(&target.id).is_none());
        let records = Demand::of_plain_table(self.records.len(), new_record, 1, 0);
        let verdicts = [
            self.frontend_demand(target, share).judge::<Frontends>(&self.maps),
            self.backend_demand(target, share).judge::<Backends>(&self.maps),
            self.member_demand(target, share).judge::<Members>(&self.maps),
            self.range_demand(target, share).judge::<Ranges>(&self.maps),
            records.judge::<Services>(&self.maps),
        ];
        verdicts.into_iter().fold(Room::Enough, |worst, verdict| match (worst, verdict) {
            (worst @ Room::Lacking { .. }, _) | (worst, Room::Enough) => worst,
            (_, verdict) => verdict,
        })
    }

    fn frontend_demand(&self, target: &Target, share: &Share) -> Demand {
        let added = target.frontends.iter().filter(|it| self.frontends.get(&it.key).is_none());
        let (wanted, installed) = (target.frontends.len(), share.frontends.len());
        Demand::of_plain_table(self.frontends.len(), added.count(), wanted, installed)
    }

    fn member_demand(&self, target: &Target, share: &Share) -> Demand {
        let (used, wanted) = (self.members.len(), target.members.len());
        // Far from the limit, a big Service's members are not worth counting.
        if used + wanted < self.maps.capacity::<Members>() / 2 {
            return Demand::of_plain_table(used, wanted, wanted, 0);
        }
        let added = target.members.iter().filter(|(key, _)| self.members.get(key).is_none());
        let installed = share.ports.iter().map(|port| self.members_of(*port).count()).sum();
        Demand::of_plain_table(used, added.count(), wanted, installed)
    }

    fn backend_demand(&self, target: &Target, share: &Share) -> Demand {
        let (mut wanted, mut added, mut newly_held) = (0_usize, 0, 0);
        for set in &target.sets {
            wanted += set.backends.len();
            added += set.backends.len().saturating_sub(self.sets.size(set.id));
            newly_held += if self.sets.is_held(set.id) { 0 } else { set.backends.len() };
        }
        let installed = share.sets.iter().map(|id| self.sets.size(*id)).sum();
        let growth = newly_held.min(wanted.saturating_sub(installed));
        Demand { used: self.sets.used(), live: self.sets.held(), added, growth }
    }

    fn range_demand(&self, target: &Target, share: &Share) -> Demand {
        let keys = || target.lists.iter().flat_map(|list| &list.keys);
        let added = keys().filter(|key| self.lists.entries.get(key).is_none()).count();
        let installed = share.lists.iter().map(|id| self.lists.size(*id)).sum();
        Demand::of_plain_table(self.lists.entries.len(), added, keys().count(), installed)
    }
}
