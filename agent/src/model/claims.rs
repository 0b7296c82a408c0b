//! Which Service holds a frontend that several ask for.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use weir_abi::{Address, FrontendKey, family, protocol};

use super::range_claims::{Piece, RangeClaims};
use super::{
    FrontendKind, LostClaim, Mode, Policy, PortRange, Precedence, Protocol, Service, ServiceKey,
    ServicePort, key_of_range,
};

/// The families in which this node serves `service`, each with its ClusterIP.
pub(super) fn served_ips(service: &Service, policy: &Policy) -> impl Iterator<Item = IpAddr> {
    let ips = service.cluster_ips.into_iter().flatten();
    ips.filter(|ip| service.skip.is_none() && policy.families[family::index(family::of(*ip))])
}

/// The key that stands for a whole ClusterIP.
pub(super) fn marker(ip: IpAddr) -> FrontendKey {
    FrontendKey::new(ip.into(), 0, 0, family::of(ip))
}

pub(super) fn health_check_key(port: u16, family: u8) -> FrontendKey {
    FrontendKey::new(Address::ANY, port, protocol::TCP, family)
}

/// What one port asks for in the family of `cluster_ip`, each key once.
pub(super) fn requests(
    service: &Service,
    port: &ServicePort,
    cluster_ip: IpAddr,
    mode: Mode,
) -> Vec<(FrontendKey, FrontendKind)> {
    let family = family::of(cluster_ip);
    let key = |address, number| FrontendKey::new(address, number, port.protocol.number(), family);
    let at = |kind| move |ip: IpAddr| (key(ip.into(), port.port), kind);

    let mut all = vec![at(FrontendKind::ClusterIp)(cluster_ip)];
    all.extend(port.node_port.map(|number| (key(Address::ANY, number), FrontendKind::NodePort)));
    let external = service.external_ips.iter().copied().filter(|ip| family::of(*ip) == family);
    let external = external.map(at(FrontendKind::ExternalIp));
    let vips = service.vips(family).map(at(FrontendKind::LoadBalancer));
    // An address that is both is guarded by the source ranges in nftables mode only.
    match mode {
        Mode::Iptables => all.extend(external.chain(vips)),
        Mode::Nftables => all.extend(vips.chain(external)),
    }
    all.sort_by_key(|(key, _)| *key);
    all.dedup_by_key(|(key, _)| *key);
    all
}

fn all_requests(service: &Service, policy: &Policy) -> Vec<(FrontendKey, FrontendKind)> {
    let mut all = Vec::new();
    for ip in served_ips(service, policy) {
        all.push((marker(ip), FrontendKind::ClusterIp));
        let health = service.health_check_port().map(|port| health_check_key(port, family::of(ip)));
        all.extend(health.map(|key| (key, FrontendKind::NodePort)));
        for port in &service.ports {
            all.extend(requests(service, port, ip, policy.mode));
        }
    }
    all
}

struct Claimant {
    service: Arc<Service>,
    kind: FrontendKind,
}

impl Claimant {
    fn rank(&self, other: &Self) -> Ordering {
        let by_kind = other.kind.is_allocated().cmp(&self.kind.is_allocated());
        by_kind.then_with(|| self.service.seniority().cmp(&other.service.seniority()))
    }
}

#[derive(Default)]
pub(super) struct Claims {
    /// Best first, and never empty. Ordered, so that the keys of one address lie together.
    claimants: BTreeMap<FrontendKey, Vec<Claimant>>,
    /// Where a frontend would hide a NodePort.
    node_addresses: BTreeSet<IpAddr>,
    /// Those of the Node object, where no range applies.
    reported_addresses: BTreeSet<IpAddr>,
    ranges: RangeClaims,
}

impl Claims {
    /// Swaps one version of a Service for another, and adds to `dirty` the Services that may have
    /// won or lost by it.
    pub fn replace(
        &mut self,
        old: Option<&Service>,
        new: Option<&Arc<Service>>,
        policy: &Policy,
        dirty: &mut BTreeSet<ServiceKey>,
    ) {
        let released = old.map(|old| all_requests(old, policy)).unwrap_or_default();
        let requested = new.map(|new| all_requests(new, policy)).unwrap_or_default();
        let keys = released.iter().chain(&requested).map(|(key, _)| *key);
        let before: BTreeMap<_, _> = keys.map(|key| (key, self.standing(&key))).collect();

        if let Some(old) = old {
            for (key, _) in &released {
                self.release(key, &old.key);
            }
        }
        if let Some(service) = new {
            for (key, kind) in requested {
                let claimant = Claimant { service: Arc::clone(service), kind };
                let queue = self.claimants.entry(key).or_insert_with(|| Vec::with_capacity(1));
                queue.insert(queue.partition_point(|one| one.rank(&claimant).is_le()), claimant);
            }
        }
        for (key, standing) in before {
            if self.standing(&key) != standing {
                self.mark_dependents(&key, dirty);
            }
        }
    }

    /// Adds a Service's port ranges, or withdraws them.
    pub fn set_ranges(
        &mut self,
        service: &Arc<Service>,
        ranges: &Arc<[PortRange]>,
        claims: bool,
        policy: &Policy,
        dirty: &mut BTreeSet<ServiceKey>,
    ) {
        if !ranges.is_empty() {
            let port = ServicePort::of_ranges(Protocol::Tcp);
            let keys = served_ips(service, policy)
                .flat_map(|ip| requests(service, &port, ip, policy.mode));
            let addresses = keys.map(|(key, _)| key.address.to_ip(key.family));
            self.ranges.set(service, addresses, ranges, claims, dirty);
        }
    }

    /// The keys of the parts of a range at the address of `key`, each with whether `service` holds it.
    pub fn judge_range(
        &self,
        service: &Service,
        (key, kind): (FrontendKey, FrontendKind),
        range: &PortRange,
    ) -> Vec<Result<FrontendKey, LostClaim>> {
        let address = key.address.to_ip(key.family);
        let lost = |ports: &_, winner: &Service, precedence| {
            Err(LostClaim {
                key: key_of_range(key, ports),
                kind,
                winner: winner.key.clone(),
                precedence,
            })
        };
        match self.best(&marker(address)).map(|owner| &*owner.service) {
            Some(owner) if owner.key != service.key => {
                return vec![lost(&range.ports, owner, Precedence::ClusterIp)];
            }
            Some(_) => return vec![Ok(key_of_range(key, &range.ports))],
            None => {}
        }
        let judge = |(ports, holder): Piece<'_>| match holder {
            Some(holder) => lost(&ports, holder, precedence(holder, service)),
            None => Ok(key_of_range(key, &ports)),
        };
        self.ranges.divide(service, address, range).into_iter().map(judge).collect()
    }

    pub fn is_reported(&self, address: IpAddr) -> bool {
        self.reported_addresses.contains(&address)
    }

    pub fn set_node_addresses(
        &mut self,
        reported: BTreeSet<IpAddr>,
        others: &[IpAddr],
        dirty: &mut BTreeSet<ServiceKey>,
    ) {
        let new = reported.iter().chain(others).copied().collect();
        for &address in self.reported_addresses.symmetric_difference(&reported) {
            self.ranges.mark(address, dirty);
        }
        self.reported_addresses = reported;
        for &address in self.node_addresses.symmetric_difference(&new) {
            self.mark_address(marker(address), dirty);
        }
        self.node_addresses = new;
    }

    /// Whether `service` holds a key that it asks for.
    pub fn judge(
        &self,
        service: &Service,
        key: FrontendKey,
        kind: FrontendKind,
    ) -> Result<(), LostClaim> {
        let guard = if kind.is_allocated() { None } else { self.guard(&key) };
        let holder = guard.or_else(|| {
            let best = &*self.best(&key)?.service;
            Some((best, precedence(best, service)))
        });
        match holder {
            Some((winner, precedence)) if winner.key != service.key => {
                Err(LostClaim { key, kind, winner: winner.key.clone(), precedence })
            }
            _ => Ok(()),
        }
    }

    /// The Service whose ClusterIP or NodePort a frontend at `key` would take traffic from.
    fn guard(&self, key: &FrontendKey) -> Option<(&Service, Precedence)> {
        let address = key.address.to_ip(key.family);
        let allocated = self.best(key).filter(|best| best.kind.is_allocated());
        if let Some(owner) = allocated.or_else(|| self.best(&marker(address))) {
            return Some((&owner.service, Precedence::ClusterIp));
        }
        let node_port = FrontendKey { address: Address::ANY, ..*key };
        let owner = self.node_addresses.contains(&address).then(|| self.best(&node_port))??;
        Some((&owner.service, Precedence::NodePort))
    }

    fn best(&self, key: &FrontendKey) -> Option<&Claimant> {
        self.claimants.get(key)?.first()
    }

    /// All of a key's best claim that the verdict on another claim depends on.
    fn standing(&self, key: &FrontendKey) -> Option<(ServiceKey, Option<i64>, FrontendKind)> {
        self.best(key).map(|best| (best.service.key.clone(), best.service.created, best.kind))
    }

    fn release(&mut self, key: &FrontendKey, service: &ServiceKey) {
        if let Some(queue) = self.claimants.get_mut(key) {
            queue.retain(|one| one.service.key != *service);
            if queue.is_empty() {
                self.claimants.remove(key);
            }
        }
    }

    fn mark_dependents(&self, key: &FrontendKey, dirty: &mut BTreeSet<ServiceKey>) {
        if key.port == 0 {
            return self.mark_address(*key, dirty);
        }
        mark(self.claimants.get(key), dirty);
        if key.address == Address::ANY {
            for &ip in self.node_addresses.iter().filter(|ip| family::of(**ip) == key.family) {
                mark(self.claimants.get(&FrontendKey { address: ip.into(), ..*key }), dirty);
            }
        }
    }

    fn mark_address(&self, marker: FrontendKey, dirty: &mut BTreeSet<ServiceKey>) {
        self.ranges.mark(marker.address.to_ip(marker.family), dirty);
        let keys = self.claimants.range(marker..);
        for (_, queue) in keys.take_while(|(key, _)| key.address == marker.address) {
            mark(Some(queue), dirty);
        }
    }
}

fn precedence(winner: &Service, loser: &Service) -> Precedence {
    if winner.created == loser.created { Precedence::TieBreak } else { Precedence::Older }
}

fn mark(queue: Option<&Vec<Claimant>>, dirty: &mut BTreeSet<ServiceKey>) {
    dirty.extend(queue.into_iter().flatten().map(|one| one.service.key.clone()));
}
