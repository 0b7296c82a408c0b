//! Compares the maps with what the planner would write for the cluster.

mod contents;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeSet, HashSet};
use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};

use serde::Serialize;
use weir_abi::balancing::Choice;
use weir_abi::{Address, Backend, Frontend, FrontendKey, MemberKey, RangeKey, Service, tick};

pub use contents::Contents;

use crate::model::{Mode, Model, ServiceView, describe_frontend, key_of_range};
use crate::plan::{RangeList, Target};

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Difference {
    /// `None` for an entry that belongs to no known Service.
    pub service: Option<String>,
    pub entry: String,
    pub state: State,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The cluster calls for it, and the maps lack it.
    Missing,
    Unexpected,
    Different,
}

impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Every difference, sorted. Backend sets and range lists that no frontend uses are none: they
/// stay for a moment on purpose.
pub fn differences(model: &Model, maps: &Contents) -> Vec<Difference> {
    let mut check = Check::new(maps);
    for view in model.keys().filter_map(|key| model.service(key)) {
        check.service(&view);
    }
    check.leftovers();
    let guarded = model.policy().mode == Mode::Nftables;
    let ranges = if guarded { model.service_cidrs() } else { Vec::new() };
    let wanted = RangeList::with_id(RangeKey::SERVICE_RANGES, &ranges).keys;
    if let Some(detail) = compare_ranges("ranges", maps.list(RangeKey::SERVICE_RANGES), &wanted) {
        check.add(None, "ServiceCIDRs", State::Different, detail);
    }
    check.found.sort();
    check.found
}

/// What the maps lack, or hold otherwise, of one Service.
pub fn differences_of(view: &ServiceView<'_>, maps: &Contents) -> Vec<Difference> {
    let mut check = Check::new(maps);
    check.service(view);
    check.found
}

struct Check<'a> {
    maps: &'a Contents,
    found: Vec<Difference>,
    /// What some Service calls for.
    records: HashSet<u64>,
    frontends: HashSet<FrontendKey>,
    members: HashSet<MemberKey>,
}

impl<'a> Check<'a> {
    fn new(maps: &'a Contents) -> Self {
        let (records, frontends, members) = Default::default();
        Self { maps, found: Vec::new(), records, frontends, members }
    }

    fn add(&mut self, service: Option<&str>, entry: impl Display, state: State, detail: String) {
        let (service, entry) = (service.map(Into::into), entry.to_string());
        self.found.push(Difference { service, entry, state, detail });
    }

    fn service(&mut self, view: &ServiceView<'_>) {
        if !view.is_served() {
            return;
        }
        let (target, name) = (Target::of(view), Some(view.service.key.as_str()));
        self.records.insert(target.id);
        self.frontends.extend(target.frontends.iter().map(|frontend| frontend.key));
        self.members.extend(target.members.iter().map(|(key, _)| *key));

        match self.maps.services.get(&target.id) {
            None => self.add(name, "Service", State::Missing, String::new()),
            Some(found) => {
                for detail in compare_records(found, &view.record()) {
                    self.add(name, "Service", State::Different, detail);
                }
            }
        }
        for wanted in &target.frontends {
            let entry = entry_of(wanted);
            let Some(found) = self.maps.frontends.get(&wanted.key) else {
                self.add(name, entry, State::Missing, String::new());
                continue;
            };
            for detail in self.compare_frontends(found, wanted, &target) {
                self.add(name, &entry, State::Different, detail);
            }
        }
        for (key, wanted) in &target.members {
            let (state, detail) = match self.maps.members.get(key) {
                None => (State::Missing, "its UDP flows and affinity do not last"),
                Some(found) if found != wanted => (State::Different, "it is in other sets"),
                Some(_) => continue,
            };
            self.add(name, member(key), state, detail.into());
        }
    }

    fn compare_frontends(
        &self,
        found: &Frontend,
        wanted: &Frontend,
        target: &Target,
    ) -> Vec<String> {
        if found.service != wanted.service {
            let owner = self.maps.name_of(found.service);
            return vec![format!("it belongs to {}", owner.as_deref().unwrap_or("no Service"))];
        }
        let set = |id, count: u32| {
            let set = target.sets.iter().find(|set| set.id == id);
            set.map_or(&[][..], |set| &set.backends[..count as usize])
        };
        let (is, should) = (found.balancing(), wanted.balancing());
        let list = target.lists.iter().find(|list| list.id == wanted.source_ranges);
        let guard = Some(found.source_ranges).filter(|id| *id != 0);
        let seconds = |frontend: &Frontend| tick::to_duration(frontend.affinity_timeout).as_secs();
        let cluster = self.maps.set(found.cluster_set, found.cluster_count);
        let local = self.maps.set(found.local_set, found.local_count);
        let mut details: Vec<_> = [
            compare_sets("backends", cluster, set(wanted.cluster_set, wanted.cluster_count)),
            compare_sets("local backends", local, set(wanted.local_set, wanted.local_count)),
            compare_ranges(
                "source ranges",
                guard.map_or(&[], |id| self.maps.list(id)),
                list.map_or(&[], |list| &list.keys),
            ),
            compare("policy Local", found.local_policy == 1, wanted.local_policy == 1),
            compare("algorithm", is.algorithm.name(), should.algorithm.name()),
            compare("external traffic", is.external_traffic.name(), should.external_traffic.name()),
            compare("failover", is.failover, should.failover),
            compare("affinity seconds", seconds(found), seconds(wanted)),
            compare("endpoints somewhere", found.has_endpoints == 1, wanted.has_endpoints == 1),
            (!self.maps.flags_port(wanted)).then(|| "weir_ports hides its port".into()),
        ]
        .into_iter()
        .flatten()
        .collect();
        // The traffic slot is the agent's to choose.
        if details.is_empty() && (Frontend { traffic_slot: 0, ..*found }) != *wanted {
            details.push("its weights, its kind or one of its IDs differs".into());
        }
        details
    }

    fn leftovers(&mut self) {
        let maps = self.maps;
        let mut ports = std::collections::HashMap::new();
        for (key, frontend) in &maps.frontends {
            ports.insert(frontend.service_port, frontend.service);
            if !self.frontends.contains(key) {
                let entry = entry_of(&Frontend { key: *key, ..*frontend });
                let owner = maps.name_of(frontend.service);
                self.add(owner.as_deref(), entry, State::Unexpected, String::new());
            }
        }
        for id in maps.services.keys() {
            if !self.records.contains(id) {
                self.add(maps.name_of(*id).as_deref(), "Service", State::Unexpected, String::new());
            }
        }
        for key in maps.members.keys() {
            if !self.members.contains(key) {
                let owner = ports.get(&key.service_port).and_then(|id| maps.name_of(*id));
                let detail = "its UDP flows do not move".into();
                self.add(owner.as_deref(), member(key), State::Unexpected, detail);
            }
        }
    }
}

fn entry_of(frontend: &Frontend) -> String {
    let key = frontend.key;
    let key = if key.is_range() { key_of_range(key, &frontend.ports()) } else { key };
    format!("frontend {}", describe_frontend(&key))
}

fn member(key: &MemberKey) -> String {
    format!("member {}", socket(key.address, key.port))
}

fn socket(address: Address, port: u16) -> SocketAddr {
    SocketAddr::new(IpAddr::from(address), port)
}

fn compare<T: Display + PartialEq + Copy>(what: &str, found: T, wanted: T) -> Option<String> {
    (found != wanted).then(|| format!("{what}: {found}, should be {wanted}"))
}

fn compare_records(found: &Service, wanted: &Service) -> Vec<String> {
    let [here, there] = [found.local_endpoints, wanted.local_endpoints];
    let details = [
        compare("health-check port", found.health_check_node_port, wanted.health_check_node_port),
        compare("local IPv4 endpoints", here[0], there[0]),
        compare("local IPv6 endpoints", here[1], there[1]),
    ];
    let mut details: Vec<_> = details.into_iter().flatten().collect();
    if details.is_empty() && found != wanted {
        details.push("its name or families differ".into());
    }
    details
}

/// `found` is the set's first empty slot if it has one.
fn compare_sets(
    what: &str,
    found: Result<Vec<Backend>, u32>,
    wanted: &[Backend],
) -> Option<String> {
    let found = match found {
        Ok(found) => found,
        Err(slot) => return Some(format!("{what}: slot {slot} of the set is empty")),
    };
    let unplaced = |set: &[Backend]| {
        let mut set = set.to_vec();
        for backend in &mut set {
            backend.set_node(0);
        }
        set
    };
    let describe = |backend: &Backend| {
        let place = if backend.local == 1 { " (local)" } else { "" };
        format!("{}{place}", socket(backend.address, backend.port))
    };
    compare_lists(what, &unplaced(&found), &unplaced(wanted), describe)
        .or_else(|| (found != wanted).then(|| format!("{what}: their nodes differ")))
}

fn compare_ranges(what: &str, found: &[RangeKey], wanted: &[RangeKey]) -> Option<String> {
    let cidrs = |keys: &[RangeKey]| keys.iter().map(RangeKey::cidr).collect::<Vec<_>>();
    compare_lists(what, &cidrs(found), &cidrs(wanted), |(ip, length)| format!("{ip}/{length}"))
}

fn compare_lists<T: Ord>(
    what: &str,
    found: &[T],
    wanted: &[T],
    describe: impl Fn(&T) -> String,
) -> Option<String> {
    const MOST_SHOWN: usize = 4;
    if found == wanted {
        return None;
    }
    let (found, wanted) = (BTreeSet::from_iter(found), BTreeSet::from_iter(wanted));
    let part = |label: &str, items: Vec<&&T>| {
        let shown: Vec<_> = items.iter().take(MOST_SHOWN).map(|item| describe(item)).collect();
        match items.len() - shown.len() {
            _ if items.is_empty() => None,
            0 => Some(format!("{label} {}", shown.join(", "))),
            more => Some(format!("{label} {} and {more} more", shown.join(", "))),
        }
    };
    let missing = part("missing", wanted.difference(&found).collect());
    let unexpected = part("unexpected", found.difference(&wanted).collect());
    let parts: Vec<_> = missing.into_iter().chain(unexpected).collect();
    let text = if parts.is_empty() { "repeated or out of order".into() } else { parts.join("; ") };
    Some(format!("{what}: {text}"))
}
