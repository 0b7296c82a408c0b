//! Turns a generated Service into Kubernetes objects.

use serde_json::{Value, json};
use weir_lab::addresses::{self, CLIENT_RANGES, POD_CIDRS};
use weir_lab::{Addresses, Endpoint, Family, Lab, Protocol, Service};

use super::case::{Backend, Flag, Hints, Ingress, Kind, Ranges, SERVICES, Slice, Spec, State};
use super::prober::BACKEND_PORTS;

/// Where one Service of a batch lives: its name, addresses and ports follow from this.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Place {
    pub case: usize,
    pub service: usize,
    /// A Service with affinity has a twin without, which shows among which backends it may choose.
    pub is_twin: bool,
}

impl Place {
    pub fn twin(self) -> Self {
        Self { is_twin: true, ..self }
    }

    pub fn blank(self) -> Service {
        let index = 2 * self.service + usize::from(self.is_twin);
        let number = u32::try_from(1 + 2 * SERVICES * self.case + index).expect("a batch is small");
        Service::numbered(number).on_port(80 + u16::try_from(index).expect("a case is small"))
    }

    pub fn balancer(self) -> Addresses {
        self.routed_to_n1(1)
    }

    pub fn moved_balancer(self) -> Addresses {
        self.routed_to_n1(2)
    }

    pub fn external_ip(self) -> Addresses {
        self.routed_to_n1(3)
    }

    fn routed_to_n1(self, offset: u32) -> Addresses {
        let case = u32::try_from(self.case).expect("a batch is small");
        addresses::balancer_network(1).plus(4 * case + offset)
    }

    /// `None` if the Service does not exist.
    pub fn service(self, spec: &Spec, lab: &Lab) -> Option<Service> {
        if spec.has(Flag::Deleted) || self.is_twin && !spec.has(Flag::Affinity) {
            return None;
        }
        let protocols = spec.protocol.map_or(Protocol::COMMON.to_vec(), |only| vec![only]);
        let mut service = self.blank().protocols(&protocols);
        service.families = spec.family.map_or(Family::ALL.to_vec(), |only| vec![only]);
        service.slices = slices(spec, lab);
        service = match spec.kind {
            Kind::ClusterIp => service,
            Kind::NodePort => service.with_node_ports(),
            Kind::LoadBalancer => self.as_balancer(service, spec),
        };
        let has_external_ip = spec.has(Flag::ExternalIp);
        if has_external_ip {
            service = service.with("externalIPs", json!(self.external_ip().both()));
        }
        if spec.has(Flag::ExternalLocal) && (has_external_ip || spec.kind != Kind::ClusterIp) {
            service = service.local();
        }
        if spec.has(Flag::InternalLocal) {
            service = service.with("internalTrafficPolicy", "Local");
        }
        if spec.has(Flag::Affinity) && !self.is_twin {
            service = service.affinity(600);
        }
        if spec.has(Flag::OtherProxy) {
            service.metadata["labels"] =
                json!({"service.kubernetes.io/service-proxy-name": "other"});
        }
        Some(service)
    }

    fn as_balancer(self, service: Service, spec: &Spec) -> Service {
        let service = service.balancer(self.balancer());
        let mut service = match spec.ingress {
            Ingress::NoMode => service,
            Ingress::VipMode => service.ip_mode("VIP"),
            Ingress::ProxyMode => service.ip_mode("Proxy"),
            Ingress::Moved => service.balancer(self.moved_balancer()),
            Ingress::Hostname => {
                Service { ingress: vec![json!({"hostname": "balancer.example"})], ..service }
            }
            Ingress::Pending => Service { ingress: Vec::new(), ..service },
        };
        if spec.has(Flag::NoNodePorts) {
            service.ports.iter_mut().for_each(|port| port.node_port = 0);
            service = service.with("allocateLoadBalancerNodePorts", false);
        }
        let [client_v4, client_v6] = CLIENT_RANGES;
        let ranges = match spec.ranges {
            Ranges::Unset => return service,
            Ranges::Client => vec![client_v4, client_v6],
            Ranges::ClientInIpv4Only => vec![client_v4],
            Ranges::Pods => POD_CIDRS.split(',').collect(),
            Ranges::NodesAndClient => vec!["192.0.2.0/24", "2001:db8::/64", client_v4, client_v6],
            Ranges::Everyone => vec![client_v4, "0.0.0.0/0", "::/0"],
        };
        service.with("loadBalancerSourceRanges", ranges)
    }
}

fn slices(spec: &Spec, lab: &Lab) -> Vec<weir_lab::Slice> {
    let slice = |which| weir_lab::Slice {
        weight: None,
        port: BACKEND_PORTS[usize::from(which == Slice::OtherPort)],
        endpoints: spec
            .endpoints
            .iter()
            .filter(|((slice, _), _)| *slice == which)
            .map(|(&(_, backend), &state)| endpoint(backend, state, spec.hints, lab))
            .collect(),
    };
    let mut slices = Vec::from([Slice::First, Slice::Second, Slice::OtherPort].map(slice));
    slices.retain(|slice| !slice.endpoints.is_empty());
    slices
}

fn endpoint(backend: Backend, state: State, hints: Hints, lab: &Lab) -> Endpoint {
    let (host, node) = match backend {
        Backend::A1 => (&lab.a1, 1),
        Backend::A2 => (&lab.a2, 1),
        Backend::B1 => (&lab.b1, 2),
        Backend::B2 => (&lab.b2, 2),
        Backend::N1 => (&*lab.n1, 1),
        Backend::N2 => (&*lab.n2, 2),
    };
    let ready = host.endpoint();
    let endpoint = match state {
        State::Ready => ready,
        State::Unplaced => Endpoint { node: None, ..ready },
        State::Unready => ready.unready(),
        State::Serving => Endpoint { ready: false, ..ready },
        State::Terminating => ready.terminating(),
        State::Published => Endpoint { terminating: true, ..ready },
        State::Stopped => ready.terminating().unready(),
    };
    let (own_zone, other_zone) = (format!("zone-{node}"), format!("zone-{}", 3 - node));
    match hints {
        Hints::OwnZone => endpoint.for_zone(&own_zone),
        Hints::OtherZone => endpoint.for_zone(&other_zone),
        Hints::OwnNode => endpoint.for_node(&format!("n{node}")),
        Hints::OwnNodeAndOtherZone => endpoint.for_node(&format!("n{node}")).for_zone(&other_zone),
        Hints::Incomplete if node == 1 => endpoint.for_zone(&own_zone),
        Hints::None | Hints::Incomplete => endpoint,
    }
}

/// The first Node, in `zone`.
pub fn node(lab: &Lab, zone: Option<&str>) -> Value {
    let mut node = lab.n1.object();
    node["metadata"]["labels"] =
        zone.map_or(json!({}), |zone| json!({"topology.kubernetes.io/zone": zone}));
    node
}
