//! What the Service maps hold, under Kubernetes' names.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::Serialize;
use weir_abi::balancing::{Annotated, Balancing, Choice};
use weir_abi::rendezvous::Seeds;
use weir_abi::{self as abi, BackendKey, FrontendKey, RangeKey, frontend_kind, tick};

use super::names::protocol_name;
use super::{Names, Selector};
use crate::dataplane::{Map, Maps};

#[derive(Debug, Serialize)]
pub struct ServiceList {
    pub items: Vec<Service>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    pub namespace: String,
    pub name: String,
    pub health_check: Option<HealthCheck>,
    /// `None` if it is past `--service-metrics`.
    pub traffic: Option<Traffic>,
    pub frontends: Vec<Frontend>,
}

/// What `weir services` prints. [`Service`] is public, so it cannot gain a field.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Item {
    #[serde(flatten)]
    pub service: Service,
    pub algorithm: Setting,
    pub external_traffic: Setting,
    pub failover: Setting,
    pub port_ranges: Vec<PortRange>,
    /// Of the sets whose weights differ.
    pub shares: Vec<Share>,
}

/// Completes a frontend whose `port` is a range's first, and whose backends have the port 0.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PortRange {
    /// Its index in `frontends`.
    pub frontend: usize,
    pub last_port: u16,
}

#[derive(Debug, PartialEq, Serialize)]
pub(crate) struct Share {
    pub backend: SocketAddr,
    /// Which of its port's sets this is for.
    pub policy: Policy,
    pub percent: f64,
}

#[derive(Debug, Serialize)]
pub(crate) struct Setting {
    pub value: &'static str,
    /// `annotation` or `flag`.
    pub from: &'static str,
    #[serde(skip)]
    pub is_usual: bool,
}

impl Item {
    pub fn new(service: Service, balancing: Balancing, annotated: Annotated) -> Self {
        fn setting(value: &'static str, is_usual: bool, is_annotated: bool) -> Setting {
            Setting { value, from: if is_annotated { "annotation" } else { "flag" }, is_usual }
        }
        fn choice<T: Choice + Eq>(choice: T, is_annotated: bool) -> Setting {
            setting(choice.name(), choice == T::default(), is_annotated)
        }
        let failover = if balancing.failover { "true" } else { "false" };
        Self {
            service,
            algorithm: choice(balancing.algorithm, annotated.algorithm),
            external_traffic: choice(balancing.external_traffic, annotated.external_traffic),
            failover: setting(failover, balancing.failover, annotated.failover),
            port_ranges: Vec::new(),
            shares: Vec::new(),
        }
    }

    /// Of the frontend at this index.
    pub fn ports(&self, index: usize) -> RangeInclusive<u16> {
        let first = self.service.frontends[index].port;
        first
            ..=self
                .port_ranges
                .iter()
                .find(|it| it.frontend == index)
                .map_or(first, |it| it.last_port)
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HealthCheck {
    pub port: u16,
    pub local_endpoints: ByFamily,
}

#[derive(Debug, Serialize)]
pub struct ByFamily {
    pub ipv4: u32,
    pub ipv6: u32,
}

#[derive(Debug, Serialize)]
pub struct Traffic {
    pub flows: u64,
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Frontend {
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// A NodePort has its family's unspecified address.
    pub address: IpAddr,
    pub port: u16,
    pub protocol: &'static str,
    pub traffic_policy: Policy,
    pub affinity_seconds: Option<u64>,
    /// `None` admits every client.
    pub source_ranges: Option<Vec<IpNet>>,
    pub backends: Arc<[Backend]>,
    /// What the policy `Local` chooses from.
    pub local_backends: Option<Arc<[Backend]>>,
    pub has_endpoints: bool,
    /// Backends that it counts on and the map lacks.
    pub missing_backends: usize,
}

impl Frontend {
    /// The set that its own policy chooses from.
    pub(crate) fn in_force(&self) -> &[Backend] {
        self.local_backends.as_ref().unwrap_or(&self.backends)
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
pub enum Policy {
    Cluster,
    Local,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Backend {
    pub address: IpAddr,
    pub port: u16,
    pub local: bool,
}

impl Backend {
    pub fn at(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}

/// Sorted by namespace and name.
pub fn read(maps: &Maps, selector: &Selector) -> Result<ServiceList> {
    let items = items(maps, None, selector)?.into_iter().map(|item| item.service).collect();
    Ok(ServiceList { items })
}

/// With no `seeds`, they have no shares.
pub(crate) fn items(
    maps: &Maps,
    seeds: Option<&Map<BackendKey, Seeds>>,
    selector: &Selector,
) -> Result<Vec<Item>> {
    let names = Names::read(maps)?;
    let ids = names.select(selector)?;
    Reader { maps, seeds, sets: HashMap::new(), ranges: None }
        .services(&names, &ids)
        .context("cannot read the Service maps")
}

struct Reader<'a> {
    maps: &'a Maps,
    seeds: Option<&'a Map<BackendKey, Seeds>>,
    /// A Service's frontends share their sets.
    sets: HashMap<u64, Arc<[Backend]>>,
    /// Read when the first frontend needs them.
    ranges: Option<HashMap<u64, Vec<IpNet>>>,
}

impl Reader<'_> {
    fn services(mut self, names: &Names, ids: &[u64]) -> io::Result<Vec<Item>> {
        let mut keys: HashMap<_, _> = ids.iter().map(|id| (*id, Vec::new())).collect();
        for entry in self.maps.frontends.entries() {
            let (key, frontend) = entry?;
            // A key without a protocol only marks a ClusterIP as live.
            if let Some(keys) = keys.get_mut(&frontend.service).filter(|_| key.protocol != 0) {
                keys.push(((frontend.kind, key.family, key.address, key.port, key.protocol), key));
            }
        }
        let mut items = Vec::new();
        for (id, mut keys) in keys {
            keys.sort_unstable();
            let name = names.get(id).unwrap_or_default();
            items.extend(self.service(id, name, keys.iter().map(|(_, key)| key))?);
        }
        items.sort_by(|Item { service: a, .. }, Item { service: b, .. }| {
            (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name))
        });
        Ok(items)
    }

    fn service<'k>(
        &mut self,
        id: u64,
        full_name: &str,
        keys: impl Iterator<Item = &'k FrontendKey>,
    ) -> io::Result<Option<Item>> {
        let Some(record) = self.maps.services.get(&id)? else { return Ok(None) };
        let (mut frontends, mut slot, mut last) = (Vec::new(), 0, abi::Frontend::default());
        let (mut port_ranges, mut weighted) = (Vec::new(), Vec::new());
        for key in keys {
            // Read again, since a set outlives its last frontend only briefly.
            if let Some(frontend) = self.maps.frontends.get(key)?.filter(|it| it.service == id) {
                slot = slot.max(frontend.traffic_slot);
                if key.is_range() {
                    port_ranges.push(PortRange {
                        frontend: frontends.len(),
                        last_port: *frontend.ports().end(),
                    });
                }
                for (policy, local) in [(Policy::Cluster, false), (Policy::Local, true)] {
                    let set = (policy, frontend.backend_set(local));
                    if frontend.is_weighted(local) && !weighted.contains(&set) {
                        weighted.push(set);
                    }
                }
                frontends.push(self.frontend(key, &frontend)?);
                // ClusterIPs come first, and have no way for outside traffic.
                last = frontend;
            }
        }
        let traffic = (slot != 0).then(|| self.maps.traffic_of(slot)).transpose()?;
        let (namespace, name) = full_name.split_once('/').unwrap_or_default();
        let (port, [ipv4, ipv6]) = (record.health_check_node_port, record.local_endpoints);
        let service = Service {
            namespace: namespace.into(),
            name: name.into(),
            health_check: (port != 0)
                .then_some(HealthCheck { port, local_endpoints: ByFamily { ipv4, ipv6 } }),
            traffic: traffic.map(|abi::Traffic { packets, bytes, flows }| Traffic {
                flows,
                packets,
                bytes,
            }),
            frontends,
        };
        let mut shares = Vec::new();
        for (policy, (set, count)) in weighted {
            let weights = self.weights(set, count)?;
            let total: f64 = weights.iter().copied().map(f64::from).sum();
            shares.extend(self.set(set, count)?.iter().zip(weights).map(|(backend, weight)| {
                Share {
                    backend: backend.at(),
                    policy,
                    percent: (1e4 * f64::from(weight) / total).round() / 100.0,
                }
            }));
        }
        Ok(Some(Item {
            port_ranges,
            shares,
            ..Item::new(service, last.balancing(), last.annotated())
        }))
    }

    /// By slot, from the set's shares or else from its seeds.
    fn weights(&self, set: u64, count: u32) -> io::Result<Vec<u32>> {
        let (mut weights, mut key) = (Vec::new(), BackendKey { set, slot: 0, reserved: 0 });
        while weights.len() < count as usize
            && let Some(seeds) = self.seeds
            && let Some(run) = seeds.get(&key)?
        {
            match run.length {
                0 => weights.extend(run.shares().map(|share| share.weight)),
                length => weights.extend((0..length).map(|_| run.weight)),
            }
            key.slot += 1;
        }
        weights.truncate(count as usize);
        Ok(weights)
    }

    fn frontend(&mut self, key: &FrontendKey, value: &abi::Frontend) -> io::Result<Frontend> {
        let is_local = value.local_policy != 0;
        let backends = self.set(value.cluster_set, value.cluster_count)?;
        let local = is_local.then(|| self.set(value.local_set, value.local_count)).transpose()?;
        let lacks = |set: &[Backend], count: u32| (count as usize).saturating_sub(set.len());
        Ok(Frontend {
            kind: match value.kind {
                frontend_kind::CLUSTER_IP => "ClusterIP",
                frontend_kind::NODE_PORT => "NodePort",
                frontend_kind::LOAD_BALANCER => "LoadBalancer",
                frontend_kind::EXTERNAL_IP => "ExternalIP",
                _ => "Unknown",
            },
            address: key.address.to_ip(key.family),
            port: *value.ports().start(),
            protocol: protocol_name(key.protocol),
            traffic_policy: if is_local { Policy::Local } else { Policy::Cluster },
            affinity_seconds: (value.affinity_timeout != 0)
                .then(|| tick::to_duration(value.affinity_timeout).as_secs()),
            source_ranges: self.ranges(value.source_ranges)?,
            has_endpoints: value.has_endpoints != 0,
            missing_backends: lacks(&backends, value.cluster_count)
                + local.as_ref().map_or(0, |set| lacks(set, value.local_count)),
            backends,
            local_backends: local,
        })
    }

    fn set(&mut self, set: u64, count: u32) -> io::Result<Arc<[Backend]>> {
        if let Some(known) = self.sets.get(&set) {
            return Ok(known.clone());
        }
        let mut backends = Vec::new();
        for slot in 0..count.min(self.maps.backends.capacity()) {
            let found = self.maps.backends.get(&BackendKey { set, slot, reserved: 0 })?;
            backends.extend(found.map(|backend| Backend {
                address: backend.address.into(),
                port: backend.port,
                local: backend.local != 0,
            }));
        }
        Ok(self.sets.entry(set).or_insert(backends.into()).clone())
    }

    fn ranges(&mut self, list: u64) -> io::Result<Option<Vec<IpNet>>> {
        if list == RangeKey::SERVICE_RANGES {
            return Ok(None);
        }
        let lists = match &mut self.ranges {
            Some(lists) if lists.contains_key(&list) => lists,
            unread => unread.insert(read_ranges(self.maps)?),
        };
        Ok(Some(lists.entry(list).or_default().clone()))
    }
}

fn read_ranges(maps: &Maps) -> io::Result<HashMap<u64, Vec<IpNet>>> {
    let mut lists = HashMap::<_, Vec<_>>::new();
    for entry in maps.ranges.entries() {
        let (key, _) = entry?;
        let (network, length) = key.cidr();
        lists.entry(key.list).or_default().extend(IpNet::new(network, length));
    }
    for list in lists.values_mut() {
        list.sort_unstable();
        list.dedup();
    }
    Ok(lists)
}
