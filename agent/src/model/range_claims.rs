//! Which Service holds the ports that the ranges of several ask for.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{PortRange, Service, ServiceKey};

struct Claimant {
    service: Arc<Service>,
    ranges: Arc<[PortRange]>,
}

/// By address, the oldest first.
#[derive(Default)]
pub(super) struct RangeClaims(HashMap<IpAddr, Vec<Claimant>>);

/// Some ports of a range, and the older Service that holds them, if one does.
pub(super) type Piece<'a> = (RangeInclusive<u16>, Option<&'a Service>);

fn overlap(one: &PortRange, other: &PortRange) -> Option<RangeInclusive<u16>> {
    let first = *one.ports.start().max(other.ports.start());
    let shared = first..=*one.ports.end().min(other.ports.end());
    (one.protocol == other.protocol && !shared.is_empty()).then_some(shared)
}

impl RangeClaims {
    /// Adds or withdraws a Service's ranges, and adds to `dirty` those that share ports with them.
    pub fn set(
        &mut self,
        service: &Arc<Service>,
        addresses: impl IntoIterator<Item = IpAddr>,
        ranges: &Arc<[PortRange]>,
        claims: bool,
        dirty: &mut BTreeSet<ServiceKey>,
    ) {
        let meets = |other: &&Claimant| {
            other.ranges.iter().any(|theirs| ranges.iter().any(|it| overlap(it, theirs).is_some()))
        };
        for address in addresses {
            let queue = self.0.entry(address).or_default();
            queue.retain(|one| one.service.key != service.key);
            dirty.extend(queue.iter().filter(meets).map(|one| one.service.key.clone()));
            if claims {
                let place =
                    queue.partition_point(|one| one.service.seniority() < service.seniority());
                queue.insert(place, Claimant { service: service.clone(), ranges: ranges.clone() });
            } else if queue.is_empty() {
                self.0.remove(&address);
            }
        }
    }

    pub fn mark(&self, address: IpAddr, dirty: &mut BTreeSet<ServiceKey>) {
        dirty.extend(self.0.get(&address).into_iter().flatten().map(|one| one.service.key.clone()));
    }

    /// Cuts one of the Service's ranges where its holder changes. The pieces are in order.
    pub fn divide(&self, service: &Service, address: IpAddr, range: &PortRange) -> Vec<Piece<'_>> {
        let queue = self.0.get(&address).into_iter().flatten();
        let older = queue.take_while(|one| one.service.key != service.key);
        let mut taken: Vec<_> = older
            .flat_map(|one| {
                one.ranges.iter().filter_map(|it| Some((overlap(range, it)?, &*one.service)))
            })
            .collect();
        taken.sort_by_key(|(ports, _)| *ports.start());
        // `None` past the highest port.
        let (mut pieces, mut next) = (Vec::new(), Some(*range.ports.start()));
        for (ports, holder) in taken {
            let Some(first) = next.filter(|first| first <= ports.end()) else { continue };
            if first < *ports.start() {
                pieces.push((first..=ports.start() - 1, None));
            }
            pieces.push((first.max(*ports.start())..=*ports.end(), Some(holder)));
            next = ports.end().checked_add(1);
        }
        let rest = next.map(|first| first..=*range.ports.end()).filter(|rest| !rest.is_empty());
        pieces.extend(rest.map(|rest| (rest, None)));
        pieces
    }
}
