//! A generated case: Services that start empty, and the edits that are made to them step by step.

use std::collections::BTreeMap;
use std::fmt;

use fastrand::Rng;
use weir_lab::{Family, Protocol};

pub const SERVICES: usize = 2;
pub const STEPS: usize = 3;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Kind {
    #[default]
    ClusterIp,
    NodePort,
    LoadBalancer,
}

/// What the balancer's controller has written into the status.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Ingress {
    #[default]
    NoMode,
    VipMode,
    ProxyMode,
    /// An address other than the first one.
    Moved,
    Hostname,
    Pending,
}

/// Whom `loadBalancerSourceRanges` admits.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Ranges {
    #[default]
    Unset,
    Client,
    ClientInIpv4Only,
    Pods,
    NodesAndClient,
    Everyone,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Backend {
    A1,
    A2,
    B1,
    B2,
    /// On the first node's own network.
    N1,
    N2,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Slice {
    First,
    Second,
    /// Names another backend port than the others.
    OtherPort,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum State {
    Ready,
    /// Ready, with no `nodeName`.
    Unplaced,
    Unready,
    /// Serving, but neither ready nor terminating.
    Serving,
    Terminating,
    /// Terminating and ready, as `publishNotReadyAddresses` makes it.
    Published,
    /// Terminating, and no longer serving.
    Stopped,
}

/// What the endpoints' hints name.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Hints {
    #[default]
    None,
    OwnZone,
    OtherZone,
    OwnNode,
    OwnNodeAndOtherZone,
    /// The second node's endpoints have none.
    Incomplete,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Flag {
    ExternalLocal,
    InternalLocal,
    ExternalIp,
    Affinity,
    /// `allocateLoadBalancerNodePorts: false`.
    NoNodePorts,
    /// Has the label `service-proxy-name`.
    OtherProxy,
    Deleted,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Edit {
    Type(Kind),
    /// `None` is dual stack.
    Family(Option<Family>),
    /// `None` is TCP and UDP.
    Protocol(Option<Protocol>),
    Ingress(Ingress),
    Ranges(Ranges),
    Hints(Hints),
    Toggle(Flag),
    Endpoint(Slice, Backend, State),
    Remove(Backend),
}

/// One Service after some edits. What does not suit its type is kept, but has no effect.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    pub kind: Kind,
    pub family: Option<Family>,
    pub protocol: Option<Protocol>,
    pub ingress: Ingress,
    pub ranges: Ranges,
    pub hints: Hints,
    flags: Vec<Flag>,
    pub endpoints: BTreeMap<(Slice, Backend), State>,
}

impl Spec {
    pub fn has(&self, flag: Flag) -> bool {
        self.flags.contains(&flag)
    }

    fn apply(&mut self, edit: Edit) {
        match edit {
            Edit::Type(kind) => self.kind = kind,
            Edit::Family(family) => self.family = family,
            Edit::Protocol(protocol) => self.protocol = protocol,
            Edit::Ingress(ingress) => self.ingress = ingress,
            Edit::Ranges(ranges) => self.ranges = ranges,
            Edit::Hints(hints) => self.hints = hints,
            Edit::Toggle(flag) if self.has(flag) => self.flags.retain(|&set| set != flag),
            Edit::Toggle(flag) => self.flags.push(flag),
            Edit::Endpoint(slice, backend, state) => {
                // kube-proxy leaves undefined which of two entries for one address and port wins.
                if slice != Slice::OtherPort {
                    self.endpoints.remove(&(Slice::First, backend));
                    self.endpoints.remove(&(Slice::Second, backend));
                }
                self.endpoints.insert((slice, backend), state);
            }
            Edit::Remove(backend) => self.endpoints.retain(|key, _| key.1 != backend),
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Change {
    pub step: usize,
    pub service: usize,
    pub edit: Edit,
}

/// Its Services share their balancer and external addresses, on different ports.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Case {
    /// In the order of their steps.
    pub changes: Vec<Change>,
}

impl Case {
    pub fn generate(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let services = if rng.u8(..4) == 0 { SERVICES } else { 1 };
        let mut changes = Vec::new();
        for step in 0..STEPS {
            for service in 0..services {
                let edits = if step == 0 { opening(rng) } else { later(rng) };
                changes.extend(edits.into_iter().map(|edit| Change { step, service, edit }));
            }
        }
        Self { changes }
    }

    /// A Service as it is after `step`; `None` before its first edit.
    pub fn spec(&self, service: usize, step: usize) -> Option<Spec> {
        let mut spec = None::<Spec>;
        for change in self.changes.iter().filter(|it| it.service == service && it.step <= step) {
            spec.get_or_insert_default().apply(change.edit);
        }
        spec
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.changes.iter().try_for_each(|Change { step, service, edit }| {
            writeln!(formatter, "  step {step}, Service {service}: {edit:?}")
        })
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn opening(rng: &mut Rng) -> Vec<Edit> {
    let mut edits = vec![kind(rng)];
    edits.extend((0..rng.u8(1..=4)).map(|_| endpoint(rng)));
    if rng.bool() {
        edits.push(Edit::Toggle(Flag::ExternalLocal));
    }
    edits.extend((0..rng.u8(..=3)).map(|_| field(rng)));
    edits
}

fn later(rng: &mut Rng) -> Vec<Edit> {
    let edit = |rng: &mut Rng| match rng.u8(..20) {
        0 => Edit::Toggle(pick(rng, &[Flag::Deleted, Flag::OtherProxy])),
        1 | 2 => kind(rng),
        3..=6 => Edit::Remove(backend(rng)),
        7..=12 => endpoint(rng),
        _ => field(rng),
    };
    (0..rng.u8(1..=4)).map(|_| edit(rng)).collect()
}

fn kind(rng: &mut Rng) -> Edit {
    use Kind::{ClusterIp, LoadBalancer, NodePort};
    Edit::Type(pick(rng, &[ClusterIp, NodePort, LoadBalancer, LoadBalancer]))
}

fn backend(rng: &mut Rng) -> Backend {
    use Backend::{A1, A2, B1, B2, N1, N2};
    pick(rng, &[A1, A1, A2, B1, B1, B2, N1, N2])
}

fn endpoint(rng: &mut Rng) -> Edit {
    use State::{Published, Ready, Serving, Stopped, Terminating, Unplaced, Unready};
    let backend = backend(rng);
    let slice = match rng.u8(..6) {
        0 if backend < Backend::N1 => Slice::OtherPort,
        1 => Slice::Second,
        _ => Slice::First,
    };
    let odd =
        [Terminating, Terminating, Terminating, Unready, Serving, Published, Stopped, Unplaced];
    Edit::Endpoint(slice, backend, if rng.bool() { Ready } else { pick(rng, &odd) })
}

fn field(rng: &mut Rng) -> Edit {
    match rng.u8(..16) {
        0 => Edit::Family(pick(rng, &[Some(Family::V4), Some(Family::V6), None])),
        1 => Edit::Protocol(pick(rng, &[Some(Protocol::Tcp), Some(Protocol::Udp), None])),
        2 | 3 => {
            use Ingress::{Hostname, Moved, Pending, ProxyMode, VipMode};
            Edit::Ingress(pick(rng, &[VipMode, ProxyMode, ProxyMode, Moved, Hostname, Pending]))
        }
        4 | 5 => {
            use Ranges::{Client, ClientInIpv4Only, Everyone, NodesAndClient, Pods, Unset};
            let choices = [Client, ClientInIpv4Only, Pods, NodesAndClient, Everyone, Unset];
            Edit::Ranges(pick(rng, &choices))
        }
        6..=8 => {
            use Hints::{Incomplete, OtherZone, OwnNode, OwnNodeAndOtherZone, OwnZone};
            Edit::Hints(pick(rng, &[OwnZone, OtherZone, OwnNode, OwnNodeAndOtherZone, Incomplete]))
        }
        _ => {
            use Flag::{Affinity, ExternalIp, ExternalLocal, InternalLocal, NoNodePorts};
            let often = pick(rng, &[ExternalIp, InternalLocal]);
            let choices = [often, ExternalIp, ExternalLocal, InternalLocal, Affinity, NoNodePorts];
            Edit::Toggle(pick(rng, &choices))
        }
    }
}
