//! Derives what is wanted for one Service.

use std::collections::HashMap;
use std::net::IpAddr;

use bytemuck::Zeroable;
use ipnet::IpNet;
use weir_abi::balancing::{Balancing, ExternalTraffic};
use weir_abi::{Backend, FrontendKey, Member, MemberKey, family};

use super::claims::{self, Claims};
use super::digest::digest;
use super::select::{Place, Selection, select};
use super::tunnel::{RemoteNode, node_id, remote_nodes};
use super::weights::Weights;
use super::{
    Annotations, Basis, Candidate, Endpoint, FrontendKind, Invalid, LostClaim, Mode, NodeIps,
    ObjectName, Policy, Problem, Protocol, Service, ServicePort, ServiceType, Slice, SliceDetails,
    WantedFrontend, WantedPort, WantedService,
};

/// One Service in its cluster. Each method costs only what it returns, so a large Service can be
/// evaluated one port at a time.
#[derive(Clone, Copy)]
pub struct ServiceView<'a> {
    pub service: &'a Service,
    pub slices: &'a [Slice],
    pub(crate) annotations: &'a Annotations,
    pub(super) slice_details: &'a HashMap<ObjectName, SliceDetails>,
    pub(super) defaults: Balancing,
    pub(super) policy: &'a Policy,
    pub(super) claims: &'a Claims,
    pub(super) place: Place<'a>,
    pub(super) node_ips: NodeIps,
}

impl<'a> ServiceView<'a> {
    pub fn wanted(&self) -> Option<WantedService> {
        self.is_served().then(|| WantedService {
            key: self.service.key.clone(),
            id: self.id(),
            record: self.record(),
            markers: self.markers(),
            ports: self.ports().collect(),
            problems: self.problems(),
        })
    }

    /// It is not skipped, and has a ClusterIP in a family that this node runs.
    pub fn is_served(&self) -> bool {
        self.cluster_ips().next().is_some()
    }

    /// Follows the UID, so a Service that reuses a name inherits nothing. The name counts too,
    /// since a manifest that was copied and renamed still has the original's UID.
    pub fn id(&self) -> u64 {
        digest(&[self.service.uid.as_bytes(), self.service.key.as_str().as_bytes()])
    }

    pub fn record(&self) -> weir_abi::Service {
        let mut record = weir_abi::Service::zeroed();
        pad(&mut record.namespace, self.service.key.namespace());
        pad(&mut record.name, self.service.key.name());
        let health_port = self.service.health_check_port();
        let health_port = health_port.filter(|_| self.lost_health_check().is_none());
        record.health_check_node_port = health_port.unwrap_or(0);
        for family in self.cluster_ips().map(family::of) {
            record.families[family::index(family)] = 1;
            if health_port.is_some() {
                record.local_endpoints[family::index(family)] = self.ready_here(family);
            }
        }
        record
    }

    pub fn markers(&self) -> Vec<FrontendKey> {
        let keys = self.cluster_ips().filter(|_| self.policy.mode == Mode::Nftables);
        keys.map(claims::marker).filter(|key| self.holds(*key, FrontendKind::ClusterIp)).collect()
    }

    /// The number of ports times the number of families. The ranges of one protocol count as a port.
    pub fn port_count(&self) -> usize {
        (self.service.ports.len() + self.range_ports().count()) * self.cluster_ips().count()
    }

    /// Roughly the work of evaluating all ports: an upper bound on their endpoints.
    pub fn size(&self) -> usize {
        let endpoints: usize = self.slices.iter().map(|slice| slice.endpoints.len()).sum();
        (self.service.ports.len() + self.range_ports().count()) * endpoints.max(1)
    }

    /// The port at `index`, which counts to [`Self::port_count`].
    pub fn port(&self, index: usize) -> Option<WantedPort> {
        let ports = &self.service.ports;
        // The ranges come last, so that a change of theirs moves no other port's index.
        if let Some(index) = index.checked_sub(ports.len() * self.cluster_ips().count()) {
            let mut all =
                self.cluster_ips().flat_map(|ip| self.range_ports().map(move |it| (it, ip)));
            return all.nth(index).map(|(port, cluster_ip)| self.evaluate(&port, cluster_ip));
        }
        let cluster_ip = self.cluster_ips().nth(index / ports.len())?;
        Some(self.evaluate(&ports[index % ports.len()], cluster_ip))
    }

    pub fn ports(&self) -> impl Iterator<Item = WantedPort> {
        (0..).map_while(|index| self.port(index))
    }

    /// Every endpoint of one port, chosen or not.
    pub fn candidates(&self, port: &ServicePort, family: u8) -> Vec<Candidate<'a>> {
        self.select(port, family).candidates
    }

    /// What is in force. `external_traffic` applies only to outside traffic under the policy `Cluster`.
    pub(crate) fn balancing(&self) -> Balancing {
        let (service, mut balancing) = (self.service, self.annotations.over(self.defaults));
        let is_exposed = service.kind != ServiceType::ClusterIp
            || !service.external_ips.is_empty()
            || !service.ingress().is_empty();
        if !is_exposed || service.is_external_local() {
            balancing.external_traffic = ExternalTraffic::Snat;
        }
        balancing
    }

    /// The backends that get no new flow from this node, but whose nodes may hold open ones.
    pub(crate) fn spare_backends(&self, port: &WantedPort) -> Vec<Backend> {
        if !self.balancing().tunnels() {
            return Vec::new();
        }
        let candidates = self.candidates(&port.port, port.family).into_iter();
        let spare = candidates.filter(|one| !one.in_cluster_set && one.backend.node() != 0);
        spare.map(|one| one.backend).collect()
    }

    /// The weight of each backend of one of the port's sets; `None` if they are all alike.
    pub(crate) fn weights(&self, port: &WantedPort, set: &[Backend]) -> Option<Vec<u32>> {
        let weights = self.weigher(&port.port, port.family)?.of(set.iter());
        weights.iter().any(|weight| *weight != weights[0]).then_some(weights)
    }

    /// The endpoints that would be in the port's Cluster set, but for their weight.
    pub(crate) fn drained(&self, port: &WantedPort) -> Vec<IpAddr> {
        let unweighed =
            select(self.slices_of(port.family), &port.port, self.place, false).candidates;
        let pairs = unweighed.into_iter().zip(self.candidates(&port.port, port.family));
        let left_out =
            pairs.filter(|(before, after)| before.in_cluster_set && !after.in_cluster_set);
        left_out.map(|(one, _)| one.endpoint.address).collect()
    }

    pub(crate) fn is_here(&self, endpoint: &Endpoint) -> bool {
        endpoint.node.as_deref() == Some(self.place.node)
    }

    /// Whether an endpoint with this address is ready, or still serves.
    pub(crate) fn has_serving(&self, address: IpAddr) -> bool {
        let mut endpoints = self.slices.iter().flat_map(|slice| &slice.endpoints);
        endpoints.any(|it| it.address == address && (it.conditions.ready || it.conditions.serving))
    }

    /// Empty unless it tunnels.
    pub(crate) fn remote_nodes(&self) -> Vec<RemoteNode> {
        let tunnels = self.is_served() && self.balancing().tunnels();
        if tunnels { remote_nodes(self.slices, self.place.node) } else { Vec::new() }
    }

    pub fn problems(&self) -> Vec<Problem> {
        let mut problems: Vec<_> =
            self.service.invalid.iter().cloned().map(Problem::Invalid).collect();
        for slice in self.slices.iter().filter(|_| self.is_served()) {
            let invalid = slice.invalid.iter().cloned();
            problems.extend(invalid.map(|one| Problem::InvalidInSlice(slice.key.clone(), one)));
        }
        let addresses = self.service.external_ips.iter().copied();
        let addresses = addresses
            .chain([family::IPV4, family::IPV6].into_iter().flat_map(|it| self.service.vips(it)));
        for address in addresses.filter(|it| self.has_ranges() && self.claims.is_reported(*it)) {
            let fault = "is a node's own address, where no range applies";
            problems.push(Problem::Invalid(Invalid::new("for weir/port-ranges,", address, fault)));
        }
        problems.extend(self.lost_claims().into_iter().map(Problem::LostClaim));
        problems
    }

    pub fn lost_claims(&self) -> Vec<LostClaim> {
        let mut lost = Vec::from_iter(self.lost_health_check());
        for cluster_ip in self.cluster_ips() {
            for port in self.service.ports.iter().cloned().chain(self.range_ports()) {
                lost.extend(self.verdicts(&port, cluster_ip).into_iter().filter_map(Result::err));
            }
        }
        lost
    }

    fn has_ranges(&self) -> bool {
        !self.annotations.port_ranges.is_empty()
    }

    fn range_ports(&self) -> impl Iterator<Item = ServicePort> + use<'a> {
        let by_protocol = self.annotations.port_ranges.chunk_by(|a, b| a.protocol == b.protocol);
        by_protocol.map(|ranges| ServicePort::of_ranges(ranges[0].protocol))
    }

    /// Each frontend that the port asks for, if the Service holds it.
    fn verdicts(
        &self,
        port: &ServicePort,
        cluster_ip: IpAddr,
    ) -> Vec<Result<(FrontendKey, FrontendKind), LostClaim>> {
        let requests =
            claims::requests(self.service, port, cluster_ip, self.policy.mode).into_iter();
        if !port.is_of_ranges() {
            return requests
                .map(|(key, kind)| self.judge(key, kind).map(|()| (key, kind)))
                .collect();
        }
        let mut verdicts = Vec::new();
        for (key, kind) in requests.filter(|(key, _)| !self.claims.is_reported(key.address.into()))
        {
            let ranges = self.annotations.port_ranges.iter();
            for range in ranges.filter(|range| range.protocol == port.protocol) {
                let pieces = self.claims.judge_range(self.service, (key, kind), range);
                verdicts.extend(pieces.into_iter().map(|piece| piece.map(|key| (key, kind))));
            }
        }
        verdicts
    }

    fn weigher(&self, port: &ServicePort, family: u8) -> Option<Weights<'a>> {
        let slices =
            self.slices_of(family).map(|slice| (slice, self.slice_details.get(&slice.key)));
        Weights::new(&self.annotations.weights, slices, port)
    }

    fn cluster_ips(&self) -> impl Iterator<Item = IpAddr> {
        claims::served_ips(self.service, self.policy)
    }

    fn judge(&self, key: FrontendKey, kind: FrontendKind) -> Result<(), LostClaim> {
        self.claims.judge(self.service, key, kind)
    }

    fn holds(&self, key: FrontendKey, kind: FrontendKind) -> bool {
        self.judge(key, kind).is_ok()
    }

    fn lost_health_check(&self) -> Option<LostClaim> {
        let port = self.service.health_check_port()?;
        let mut keys = self.cluster_ips().map(|ip| claims::health_check_key(port, family::of(ip)));
        keys.find_map(|key| self.judge(key, FrontendKind::NodePort).err())
    }

    fn slices_of(&self, family: u8) -> impl Iterator<Item = &'a Slice> + Clone + use<'a> {
        self.slices.iter().filter(move |slice| slice.family == family)
    }

    fn ready_here(&self, family: u8) -> u32 {
        let slices = self.slices_of(family).filter(|slice| !slice.ports.is_empty());
        let mut addresses: Vec<_> = slices
            .flat_map(|slice| &slice.endpoints)
            .filter(|one| one.conditions.ready && self.is_here(one))
            .map(|one| one.address)
            .collect();
        addresses.sort_unstable();
        addresses.dedup();
        u32::try_from(addresses.len()).unwrap_or(u32::MAX)
    }

    fn select(&self, port: &ServicePort, family: u8) -> Selection<'a> {
        let with_local_set = self.service.internal_local || self.service.is_external_local();
        let mut selection = select(self.slices_of(family), port, self.place, with_local_set);
        if let Some(weights) = self.weigher(port, family) {
            selection.drain(&weights);
        }
        // Affinity keeps a copy of the backend, which may outlast a change to the tunnel.
        if self.balancing().tunnels() || self.service.affinity.is_some() {
            for one in &mut selection.candidates {
                one.backend.set_node(one.endpoint.node.as_deref().map_or(0, node_id));
            }
        }
        selection
    }

    fn evaluate(&self, port: &ServicePort, cluster_ip: IpAddr) -> WantedPort {
        let family = family::of(cluster_ip);
        // All ranges share their affinity, and so their members.
        let (number, protocol) = if port.is_of_ranges() {
            (0, Protocol::Udp)
        } else {
            (port.protocol.number(), port.protocol)
        };
        let kind = [number, family];
        let id = digest(&[&self.id().to_be_bytes(), port.name.as_bytes(), &kind]);
        let Selection { candidates, cluster, local } = self.select(port, family);
        let set = |chosen: fn(&&Candidate<'_>) -> bool| {
            candidates.iter().filter(chosen).map(|one| one.backend).collect()
        };
        let has_endpoints = cluster != Basis::Empty;
        WantedPort {
            id,
            port: port.clone(),
            family,
            cluster: set(|one| one.in_cluster_set),
            cluster_basis: cluster,
            local: set(|one| one.in_local_set),
            local_basis: local,
            members: self.members(id, protocol, &candidates),
            has_endpoints,
            affinity: self.service.affinity,
            frontends: self.frontends(port, cluster_ip, has_endpoints),
        }
    }

    fn members(
        &self,
        port_id: u64,
        protocol: Protocol,
        candidates: &[Candidate<'_>],
    ) -> Vec<(MemberKey, Member)> {
        let (udp, tunnels) = (protocol == Protocol::Udp, self.balancing().tunnels());
        let keeps_choices = udp || self.service.affinity.is_some();
        if !keeps_choices && !tunnels {
            return Vec::new();
        }
        // Another node's set may differ from this one's, so the tunnel may name any that serves.
        let may_be_named = |one: &Candidate<'_>| {
            let conditions = one.endpoint.conditions;
            tunnels && one.is_local() && (conditions.ready || conditions.serving)
        };
        candidates
            .iter()
            .filter(|one| {
                keeps_choices && (one.in_cluster_set || one.in_local_set)
                    || udp && one.endpoint.conditions.serving
                    || may_be_named(one)
            })
            .map(|one| {
                let member = Member {
                    in_cluster_set: one.in_cluster_set.into(),
                    in_local_set: one.in_local_set.into(),
                    ..Member::default()
                };
                (MemberKey::new(port_id, one.backend.address, one.backend.port), member)
            })
            .collect()
    }

    fn frontends(
        &self,
        port: &ServicePort,
        cluster_ip: IpAddr,
        has_endpoints: bool,
    ) -> Vec<WantedFrontend> {
        // With no endpoint, iptables mode refuses even the clients that it would drop otherwise.
        let guarded = has_endpoints || self.policy.mode == Mode::Nftables;
        self.verdicts(port, cluster_ip)
            .into_iter()
            .flatten()
            .map(|(key, kind)| WantedFrontend {
                key,
                kind,
                local_policy: match kind {
                    FrontendKind::ClusterIp => self.service.internal_local,
                    _ => self.service.is_external_local(),
                },
                source_ranges: match kind {
                    FrontendKind::LoadBalancer if guarded => self.admitted(key.family),
                    _ => Vec::new(),
                },
            })
            .collect()
    }

    /// The sources that may reach the balancer addresses of one family; empty for all.
    fn admitted(&self, wanted: u8) -> Vec<IpNet> {
        let listed = self.service.source_ranges().iter().copied();
        let mut ranges: Vec<_> =
            listed.filter(|range| family::of(range.addr()) == wanted).collect();
        if ranges.iter().any(|range| range.prefix_len() == 0) {
            return Vec::new();
        }
        // A node that holds a balancer address uses it as the source of its own connections.
        if ranges.iter().any(|range| range.contains(&self.node_ips.or_loopback(wanted))) {
            ranges.extend(self.service.vips(wanted).map(IpNet::from));
        }
        ranges.sort_unstable();
        ranges.dedup();
        ranges
    }
}

fn pad(field: &mut [u8], text: &str) {
    let length = text.floor_char_boundary(field.len());
    field[..length].copy_from_slice(&text.as_bytes()[..length]);
}
