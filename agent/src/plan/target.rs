//! The entries that one Service should have in the maps.

use ipnet::IpNet;
use sha2::{Digest, Sha256};
use weir_abi::balancing::{Balancing, ExternalTraffic};
use weir_abi::rendezvous::Seeds;
use weir_abi::{
    Backend, Frontend, FrontendKey, Member, MemberKey, RangeKey, Service, frontend_kind, tick,
};

use super::checksum::checksum;
use super::distinct::distinct;
use super::seeds::{self, USUAL_WEIGHT};
use super::shares;
use crate::model::{FrontendKind, ServiceView, WantedPort, ports_of};

/// Its ID is a hash of its content, so equal sets are shared and no ID ever names another.
#[derive(Clone, Debug)]
pub struct BackendSet {
    pub id: u64,
    /// Past the frontends' count come the spare ones, which get no new flow.
    pub backends: Vec<Backend>,
    /// Its shares, if it has weights; then its seeds, if it is hashed.
    pub(super) runs: Vec<Seeds>,
    pub(super) checksum: u64,
}

#[derive(Clone, Debug, Default)]
pub struct RangeList {
    pub id: u64,
    /// Sorted.
    pub keys: Vec<RangeKey>,
}

impl RangeList {
    pub fn with_id(id: u64, ranges: &[IpNet]) -> Self {
        let key = |range: &IpNet| RangeKey::prefix(id, range.network(), range.prefix_len());
        Self { id, keys: distinct(ranges.iter().map(key)) }
    }
}

/// Every list is sorted by key or ID. The frontends have no traffic slot yet.
#[derive(Clone, Debug, Default)]
pub struct Target {
    pub id: u64,
    /// `None` if the Service is to go.
    pub record: Option<Service>,
    pub frontends: Vec<Frontend>,
    pub sets: Vec<BackendSet>,
    pub lists: Vec<RangeList>,
    pub members: Vec<(MemberKey, Member)>,
}

impl Target {
    /// All at once; the planner drafts a big Service a few ports at a time instead.
    pub fn of(view: &ServiceView<'_>) -> Self {
        let mut draft = Draft::new(view.id());
        view.ports().for_each(|port| draft.add_port(view, port));
        draft.finish(view)
    }

    pub(super) fn nothing(id: u64) -> Self {
        Self { id, ..Self::default() }
    }

    pub(super) fn serves(&self, key: &FrontendKey) -> bool {
        self.frontends.binary_search_by(|frontend| frontend.key.cmp(key)).is_ok()
    }
}

/// What a frontend knows of a set.
#[derive(Clone, Copy, Default)]
struct SetInUse {
    id: u64,
    /// How many of it get new flows.
    count: u32,
    is_weighted: bool,
}

/// A target that is still being put together.
pub(super) struct Draft {
    target: Target,
    /// By port.
    members: Vec<Vec<(MemberKey, Member)>>,
    next_port: usize,
    /// The Service that the ports so far came from, kept only between slices.
    source: Option<Box<crate::model::Service>>,
}

impl Draft {
    pub fn new(id: u64) -> Self {
        Self { target: Target::nothing(id), members: Vec::new(), next_port: 0, source: None }
    }

    /// Evaluates ports with about `budget` endpoints in all, and returns the target after the last.
    ///
    /// If the endpoints change in between, each port is still whole, and the Service has another
    /// turn coming. If the Service itself changes, the ports may have moved, so this starts over.
    pub fn advance(&mut self, view: &ServiceView<'_>, budget: usize) -> Option<Target> {
        if self.source.as_deref().is_some_and(|source| source != view.service) {
            *self = Self::new(self.target.id);
        }
        let ports = view.port_count();
        let port_cost = 2 + view.size() / view.service.ports.len().max(1);
        let end = ports.min(self.next_port + (budget / port_cost).max(1));
        (self.next_port..end)
            .filter_map(|i| view.port(i))
            .for_each(|port| self.add_port(view, port));
        self.next_port = end;
        if end < ports {
            self.source.get_or_insert_with(|| Box::new(view.service.clone()));
            return None;
        }
        Some(self.finish(view))
    }

    fn add_port(&mut self, view: &ServiceView<'_>, port: WantedPort) {
        if port.frontends.is_empty() {
            return;
        }
        let (balancing, spare) = (view.balancing(), view.spare_backends(&port));
        let mut add_set =
            |set, spare| self.add_set(set, view.weights(&port, set), spare, balancing);
        let cluster = add_set(&port.cluster, &spare);
        let any_local = port.frontends.iter().any(|frontend| frontend.local_policy);
        let local = if any_local { add_set(&port.local, &[]) } else { SetInUse::default() };
        for frontend in port.frontends {
            let local = if frontend.local_policy { local } else { SetInUse::default() };
            let source_ranges = self.add_list(&frontend.source_ranges);
            let mut entry = Frontend {
                key: frontend.key,
                service: self.target.id,
                service_port: port.id,
                cluster_set: cluster.id,
                local_set: local.id,
                source_ranges,
                cluster_count: cluster.count,
                local_count: local.count,
                affinity_timeout: port.affinity.map_or(0, tick::from_duration),
                kind: frontend.kind.number(),
                local_policy: frontend.local_policy.into(),
                has_endpoints: port.has_endpoints.into(),
                ..Frontend::default()
            };
            let external_traffic = match frontend.kind {
                FrontendKind::ClusterIp => ExternalTraffic::Snat,
                _ => balancing.external_traffic,
            };
            entry.set_balancing(
                Balancing { external_traffic, ..balancing },
                view.annotations.present(),
            );
            entry.set_weighted(cluster.is_weighted, local.is_weighted);
            if frontend.key.is_range() {
                entry.set_ports(&ports_of(&frontend.key));
            }
            self.target.frontends.push(entry);
        }
        if !port.members.is_empty() {
            self.members.push(port.members);
        }
    }

    fn add_set(
        &mut self,
        active: &[Backend],
        weights: Option<Vec<u32>>,
        spare: &[Backend],
        balancing: Balancing,
    ) -> SetInUse {
        if active.is_empty() && spare.is_empty() {
            return SetInUse::default();
        }
        let (count, is_weighted) =
            (u32::try_from(active.len()).unwrap_or(u32::MAX), weights.is_some());
        let (mut backends, mut runs) = (active.to_vec(), Vec::new());
        let mut groups = vec![(active, USUAL_WEIGHT)];
        if let Some(mut weights) = weights {
            let mut weighed: Vec<_> = weights.into_iter().zip(backends).collect();
            weighed.sort_by_key(|(weight, _)| *weight);
            (weights, backends) = weighed.into_iter().unzip();
            // A ClusterIP draws at random where the Service's other frontends hash for the tunnel.
            if !(Balancing { external_traffic: ExternalTraffic::Snat, ..balancing }).hashes() {
                runs = shares::runs(&weights);
            }
            let mut rest = &backends[..];
            let group =
                |alike: &[u32]| (rest.split_off(..alike.len()).unwrap_or_default(), alike[0]);
            groups = weights.chunk_by(u32::eq).map(group).collect();
        }
        if balancing.hashes() || balancing.tunnels() {
            groups.push((spare, 0));
            runs.extend(seeds::runs(&groups));
        }
        backends.extend(spare);
        let id = content_id(&[bytemuck::cast_slice(&backends), bytemuck::cast_slice(&runs)]);
        let checksum = checksum(&backends).wrapping_add(checksum(&runs));
        self.target.sets.push(BackendSet { id, backends, runs, checksum });
        SetInUse { id, count, is_weighted }
    }

    fn add_list(&mut self, ranges: &[IpNet]) -> u64 {
        if ranges.is_empty() {
            return 0;
        }
        let mut list = RangeList::with_id(0, ranges);
        let id = content_id(&[bytemuck::cast_slice(&list.keys)]);
        if self.target.lists.iter().all(|known| known.id != id) {
            list.id = id;
            list.keys.iter_mut().for_each(|key| key.list = id);
            self.target.lists.push(list);
        }
        id
    }

    fn finish(&mut self, view: &ServiceView<'_>) -> Target {
        let mut target = std::mem::take(&mut self.target);
        target.record = Some(view.record());
        let (service, kind) = (target.id, frontend_kind::CLUSTER_IP);
        let marker = |key| Frontend { key, service, kind, ..Frontend::default() };
        target.frontends.extend(view.markers().into_iter().map(marker));
        target.frontends.sort_by_key(|frontend| frontend.key);
        target.frontends.dedup_by_key(|frontend| frontend.key);
        target.sets.sort_unstable_by_key(|set| set.id);
        target.sets.dedup_by_key(|set| set.id);
        target.lists.sort_unstable_by_key(|list| list.id);
        self.members.sort_by_key(|members| members[0].0.service_port);
        self.members.dedup_by_key(|members| members[0].0.service_port);
        target.members = std::mem::take(&mut self.members).concat();
        target
    }
}

/// Never zero. A tenant chooses the content, so the hash must be one that it cannot aim.
fn content_id(parts: &[&[u8]]) -> u64 {
    let digest: [u8; 32] = parts.iter().fold(Sha256::new(), Digest::chain_update).finalize().into();
    u64::from_be_bytes(digest.as_chunks().0[0]).max(1)
}
