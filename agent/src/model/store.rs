//! The cluster as last seen, and which Services changed since the last look.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use weir_abi::balancing::Balancing;

use super::claims::Claims;
use super::select::Place;
use super::{
    Annotations, Event, Mode, Node, NodeIps, ObjectName, Policy, Resource, Service, ServiceKey,
    ServiceView, Slice, SliceDetails, Update, WantedService,
};

/// An object, with the number of the list during or after which it was last seen.
struct Seen<T> {
    object: T,
    list: u32,
}

#[derive(Clone, Copy, Default)]
struct Listing {
    current: u32,
    finished_once: bool,
}

pub struct Model {
    policy: Policy,
    defaults: Balancing,
    services: HashMap<ServiceKey, Seen<(Arc<Service>, Annotations)>>,
    /// By the Service that they name, which need not exist; sorted by name.
    slices: HashMap<ServiceKey, Vec<Slice>>,
    slice_owners: HashMap<ObjectName, Seen<ServiceKey>>,
    /// Of the slices that have any.
    slice_details: HashMap<ObjectName, SliceDetails>,
    node: Option<Seen<Box<Node>>>,
    service_cidrs: BTreeMap<ObjectName, Seen<Vec<IpNet>>>,
    node_port_addresses: Vec<IpAddr>,
    listings: [Listing; Resource::ALL.len()],
    claims: Claims,
    dirty: BTreeSet<ServiceKey>,
}

impl Model {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            defaults: Balancing::default(),
            services: HashMap::new(),
            slices: HashMap::new(),
            slice_owners: HashMap::new(),
            slice_details: HashMap::new(),
            node: None,
            service_cidrs: BTreeMap::new(),
            node_port_addresses: Vec::new(),
            listings: Default::default(),
            claims: Claims::default(),
            dirty: BTreeSet::new(),
        }
    }

    /// Returns whether any object changed: a list that repeats what is known changes none.
    pub fn apply(&mut self, event: Event) -> bool {
        self.update(event.into())
    }

    /// For the Services that have no annotation.
    pub(crate) fn set_defaults(&mut self, defaults: Balancing) {
        self.defaults = defaults;
        self.dirty.extend(self.services.keys().cloned());
    }

    pub(crate) fn update(&mut self, Update { event, annotations, details }: Update) -> bool {
        let listing = &mut self.listings[event.resource() as usize];
        let list = listing.current;
        match event {
            Event::Service(service) => self.put_service(*service, annotations, list),
            Event::Slice(slice) => self.put_slice(slice, details, list),
            Event::Node(object) => {
                object.name == self.policy.node_name && self.set_node(Some(Seen { object, list }))
            }
            Event::ServiceCidr(name, object) => {
                let changed = self.service_cidrs.get(&name).is_none_or(|old| old.object != object);
                self.service_cidrs.insert(name, Seen { object, list });
                changed
            }
            Event::Deleted(resource, name) => self.delete(resource, &name),
            Event::ListStarted(_) => {
                listing.current = list.wrapping_add(1);
                false
            }
            Event::ListFinished(resource) => {
                listing.finished_once = true;
                let missed = self.missed_by(resource, list);
                for name in &missed {
                    self.delete(resource, name);
                }
                !missed.is_empty()
            }
        }
    }

    /// Tells the model the host's addresses on which NodePorts answer, so that no externalIP or
    /// balancer address can hide a NodePort there. The Node's own addresses always count.
    pub fn set_node_port_addresses(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.node_port_addresses = addresses.into_iter().collect();
        self.refresh_node_addresses();
    }

    /// The Services whose [`Self::wanted`] may have changed since the last call, gone ones too.
    pub fn take_dirty(&mut self) -> BTreeSet<ServiceKey> {
        mem::take(&mut self.dirty)
    }

    pub fn has_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    pub fn is_listed(&self, resource: Resource) -> bool {
        self.listings[resource as usize].finished_once
    }

    /// Every resource has been listed in full once. Until then, absence means nothing.
    pub fn is_complete(&self) -> bool {
        let needed = |one| one != Resource::ServiceCidrs || self.policy.mode == Mode::Nftables;
        Resource::ALL.into_iter().all(|resource| !needed(resource) || self.is_listed(resource))
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref().map(|seen| &*seen.object)
    }

    pub fn node_ips(&self) -> NodeIps {
        NodeIps::new(self.node(), self.policy.bind_address)
    }

    /// The cluster's ServiceCIDRs, sorted.
    pub fn service_cidrs(&self) -> Vec<IpNet> {
        let all = self.service_cidrs.values().flat_map(|seen| &seen.object);
        all.copied().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The names of all Services, skipped ones too, in no order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &ServiceKey> {
        self.services.keys()
    }

    /// A Service, even a skipped one, to be evaluated piece by piece.
    pub fn service(&self, key: &ServiceKey) -> Option<ServiceView<'_>> {
        let (service, annotations) = &self.services.get(key)?.object;
        Some(ServiceView {
            service,
            annotations,
            slice_details: &self.slice_details,
            defaults: self.defaults,
            slices: self.slices.get(key).map_or(&[], Vec::as_slice),
            policy: &self.policy,
            claims: &self.claims,
            place: Place {
                node: &self.policy.node_name,
                zone: self.zone(),
                node_hints: self.policy.node_hints,
            },
            node_ips: self.node_ips(),
        })
    }

    /// All that a Service should have in the maps; `None` if it is gone or not served.
    pub fn wanted(&self, key: &ServiceKey) -> Option<WantedService> {
        self.service(key)?.wanted()
    }

    fn zone(&self) -> Option<&str> {
        self.node()?.zone.as_deref()
    }

    fn put_service(&mut self, service: Service, annotations: Annotations, list: u32) -> bool {
        if let Some(known) = self.services.get_mut(&service.key)
            && (&*known.object.0, &known.object.1) == (&service, &annotations)
        {
            known.list = list;
            return false;
        }
        let new = Arc::new(service);
        let old = self.services.remove(&new.key).map(|old| old.object);
        self.claim(old.as_ref(), Some((&new, &annotations)));
        self.dirty.insert(new.key.clone());
        self.services.insert(new.key.clone(), Seen { object: (new, annotations), list });
        true
    }

    fn claim(
        &mut self,
        old: Option<&(Arc<Service>, Annotations)>,
        new: Option<(&Arc<Service>, &Annotations)>,
    ) {
        let Self { claims, policy, dirty, .. } = self;
        claims.replace(old.map(|old| &*old.0), new.map(|new| new.0), policy, dirty);
        if let Some((service, annotations)) = old {
            claims.set_ranges(service, &annotations.port_ranges, false, policy, dirty);
        }
        if let Some((service, annotations)) = new {
            claims.set_ranges(service, &annotations.port_ranges, true, policy, dirty);
        }
    }

    fn put_slice(&mut self, mut slice: Slice, details: SliceDetails, list: u32) -> bool {
        let known_details = self.slice_details.remove(&slice.key).unwrap_or_default();
        let has_same_details = known_details == details;
        if details != SliceDetails::default() {
            self.slice_details.insert(slice.key.clone(), details);
        }
        slice.sort_ports();
        let owner = Seen { object: slice.service.clone(), list };
        if let Some(previous) = self.slice_owners.insert(slice.key.clone(), owner)
            && previous.object != slice.service
        {
            self.detach_slice(&slice.key, previous.object);
        }
        let service = slice.service.clone();
        let slices = self.slices.entry(service.clone()).or_insert_with(|| Vec::with_capacity(1));
        match slices.binary_search_by(|known| known.key.cmp(&slice.key)) {
            Ok(index) if slices[index] == slice && has_same_details => return false,
            Ok(index) => slices[index] = slice,
            Err(index) => slices.insert(index, slice),
        }
        self.mark_if_known(service);
        true
    }

    fn detach_slice(&mut self, name: &ObjectName, service: ServiceKey) {
        if let Some(slices) = self.slices.get_mut(&service) {
            slices.retain(|slice| slice.key != *name);
            if slices.is_empty() {
                self.slices.remove(&service);
            }
        }
        self.mark_if_known(service);
    }

    fn mark_if_known(&mut self, service: ServiceKey) {
        if self.services.contains_key(&service) {
            self.dirty.insert(service);
        }
    }

    fn delete(&mut self, resource: Resource, name: &ObjectName) -> bool {
        match resource {
            Resource::Services => {
                let Some(old) = self.services.remove(name) else { return false };
                self.claim(Some(&old.object), None);
                self.dirty.insert(name.clone());
                true
            }
            Resource::Slices => {
                let Some(owner) = self.slice_owners.remove(name) else { return false };
                self.slice_details.remove(name);
                self.detach_slice(name, owner.object);
                true
            }
            Resource::Node => name.name() == self.policy.node_name && self.set_node(None),
            Resource::ServiceCidrs => self.service_cidrs.remove(name).is_some(),
        }
    }

    fn missed_by(&self, resource: Resource, list: u32) -> Vec<ObjectName> {
        fn missed<'a, T: 'a>(
            objects: impl IntoIterator<Item = (&'a ObjectName, &'a Seen<T>)>,
            list: u32,
        ) -> Vec<ObjectName> {
            let older = objects.into_iter().filter(|(_, seen)| seen.list != list);
            older.map(|(name, _)| name.clone()).collect()
        }
        match resource {
            Resource::Services => missed(&self.services, list),
            Resource::Slices => missed(&self.slice_owners, list),
            Resource::ServiceCidrs => missed(&self.service_cidrs, list),
            Resource::Node => {
                let name = ObjectName::new("", &self.policy.node_name);
                missed(self.node.iter().map(|seen| (&name, seen)), list)
            }
        }
    }

    fn set_node(&mut self, node: Option<Seen<Box<Node>>>) -> bool {
        let old_ips = self.node_ips();
        let old = mem::replace(&mut self.node, node).map(|seen| seen.object);
        if old.as_deref() == self.node() {
            return false;
        }
        if old.and_then(|old| old.zone).as_deref() != self.zone() {
            let hinted = |slice: &Slice| slice.endpoints.iter().any(|one| one.hints.is_some());
            let affected = self.slices.iter().filter(|(service, slices)| {
                slices.iter().any(hinted) && self.services.contains_key(service)
            });
            self.dirty.extend(affected.map(|(service, _)| service.clone()));
        }
        if old_ips != self.node_ips() {
            let all = self.services.values().map(|seen| &seen.object.0);
            let guarded = all.filter(|service| !service.source_ranges().is_empty());
            self.dirty.extend(guarded.map(|service| service.key.clone()));
        }
        self.refresh_node_addresses();
        true
    }

    fn refresh_node_addresses(&mut self) {
        let reported = self.node().into_iter().flat_map(|node| &node.addresses);
        let reported = reported.copied().collect();
        self.claims.set_node_addresses(reported, &self.node_port_addresses, &mut self.dirty);
    }
}
