//! Which endpoints get the new connections of one port of a Service.

use std::sync::Arc;

use weir_abi::Backend;

use super::weights::Weights;
use super::{Conditions, Endpoint, Hints, ServicePort, Slice};

/// Why a backend set holds what it does.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Basis {
    Ready,
    /// The ready endpoints whose hints name this node.
    NodeHints,
    /// The ready endpoints whose hints name this node's zone.
    ZoneHints,
    /// None is ready, so those that still serve while they terminate.
    Terminating,
    Empty,
}

/// An endpoint of one port, after the slices were merged.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    pub endpoint: &'a Endpoint,
    pub backend: Backend,
    pub in_cluster_set: bool,
    pub in_local_set: bool,
}

impl Candidate<'_> {
    pub fn is_local(&self) -> bool {
        self.backend.local == 1
    }
}

/// Where the choice is made.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub node: &'a str,
    pub zone: Option<&'a str>,
    pub node_hints: bool,
}

pub(super) struct Selection<'a> {
    /// Sorted by address and port.
    pub candidates: Vec<Candidate<'a>>,
    pub cluster: Basis,
    pub local: Basis,
}

impl<'a> Selection<'a> {
    /// Takes the backends of weight 0 out of each set, unless it has no others.
    pub fn drain(&mut self, weights: &Weights<'_>) {
        let sets: [for<'b> fn(&'b mut Candidate<'a>) -> &'b mut bool; 2] =
            [|one| &mut one.in_cluster_set, |one| &mut one.in_local_set];
        for is_in in sets {
            let all = self.candidates.iter_mut();
            let mut set: Vec<_> = all.filter_map(|one| (*is_in(one)).then_some(one)).collect();
            let weights = weights.of(set.iter().map(|one| &one.backend));
            if weights.iter().any(|weight| *weight != 0) {
                for (one, weight) in set.iter_mut().zip(weights) {
                    *is_in(one) = weight != 0;
                }
            }
        }
    }
}

pub(super) fn select<'a>(
    slices: impl Iterator<Item = &'a Slice>,
    port: &ServicePort,
    place: Place<'_>,
    with_local_set: bool,
) -> Selection<'a> {
    let mut candidates = merge(slices, port, place.node);
    let cluster = match by_conditions(candidates.iter()) {
        Basis::Ready => by_hints(&candidates, place),
        other => other,
    };
    let local = by_conditions(candidates.iter().filter(|one| with_local_set && one.is_local()));
    for candidate in &mut candidates {
        candidate.in_cluster_set = admits(cluster, candidate.endpoint, place);
        candidate.in_local_set = candidate.is_local() && admits(local, candidate.endpoint, place);
    }
    Selection { candidates, cluster, local }
}

fn merge<'a>(
    slices: impl Iterator<Item = &'a Slice>,
    port: &ServicePort,
    node: &str,
) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    for slice in slices {
        for target in slice.targets(port) {
            candidates.extend(slice.endpoints.iter().map(|endpoint| Candidate {
                endpoint,
                backend: Backend {
                    address: endpoint.address.into(),
                    port: target,
                    local: u8::from(endpoint.node.as_deref() == Some(node)),
                    ..Backend::default()
                },
                in_cluster_set: false,
                in_local_set: false,
            }));
        }
    }
    // Of duplicates, the one that is not terminating stays; the rest only makes ties repeatable.
    candidates.sort_by_key(|one| {
        let Conditions { ready, serving, terminating } = one.endpoint.conditions;
        let address = u128::from_be_bytes(one.backend.address.octets);
        (address, one.backend.port, [terminating, !ready, !serving, !one.is_local()])
    });
    candidates.dedup_by_key(|one| (one.backend.address, one.backend.port));
    candidates
}

fn by_conditions<'a>(candidates: impl Iterator<Item = &'a Candidate<'a>>) -> Basis {
    let mut basis = Basis::Empty;
    for conditions in candidates.map(|one| one.endpoint.conditions) {
        if conditions.ready {
            return Basis::Ready;
        }
        if conditions.is_draining() {
            basis = Basis::Terminating;
        }
    }
    basis
}

/// A kind of hint counts if every ready endpoint has it and at least one names this place.
fn by_hints(candidates: &[Candidate<'_>], place: Place<'_>) -> Basis {
    let ready = || candidates.iter().map(|one| one.endpoint).filter(|one| one.conditions.ready);
    [Basis::NodeHints, Basis::ZoneHints]
        .into_iter()
        .filter(|&basis| place.node_hints || basis != Basis::NodeHints)
        .find(|&basis| {
            ready().all(|endpoint| !hinted(basis, endpoint).is_empty())
                && ready().any(|endpoint| admits(basis, endpoint, place))
        })
        .unwrap_or(Basis::Ready)
}

fn hinted(basis: Basis, endpoint: &Endpoint) -> &[Arc<str>] {
    match (basis, endpoint.hints.as_deref()) {
        (Basis::NodeHints, Some(Hints { nodes, .. })) => nodes,
        (Basis::ZoneHints, Some(Hints { zones, .. })) => zones,
        _ => &[],
    }
}

fn admits(basis: Basis, endpoint: &Endpoint, place: Place<'_>) -> bool {
    let names = |here| hinted(basis, endpoint).iter().any(|name| Some(&**name) == here);
    let conditions = endpoint.conditions;
    match basis {
        Basis::Ready => conditions.ready,
        Basis::NodeHints => conditions.ready && names(Some(place.node)),
        Basis::ZoneHints => conditions.ready && names(place.zone),
        Basis::Terminating => conditions.is_draining(),
        Basis::Empty => false,
    }
}
