//! A Service and its EndpointSlices, as Kubernetes's controllers would write them.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::addresses::{ECHO_PORT, SERVICE_NETWORK};
use crate::{Addresses, Family, Host, Protocol, Target};

/// Plain data: change it, then [`Lab::apply`](crate::Lab::apply) it.
#[derive(Clone, Debug)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    /// `ClusterIP`, `NodePort` or `LoadBalancer`. The first ignores `node_port`.
    pub kind: &'static str,
    pub families: Vec<Family>,
    pub cluster_ips: Addresses,
    pub ports: Vec<Port>,
    /// Used with the type `LoadBalancer` and the external policy `Local`.
    pub health_port: u16,
    /// `status.loadBalancer.ingress`.
    pub ingress: Vec<Value>,
    pub slices: Vec<Slice>,
    /// Fields to add to `metadata` and `spec`; a null removes one.
    pub metadata: Value,
    pub spec: Value,
}

#[derive(Clone, Debug)]
pub struct Port {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    /// Zero for none.
    pub node_port: u16,
}

/// One EndpointSlice for each of the Service's families.
#[derive(Clone, Debug)]
pub struct Slice {
    /// The backend port, for all of the Service's ports.
    pub port: u16,
    pub endpoints: Vec<Endpoint>,
    /// The annotation `weir/weight`.
    pub weight: Option<u16>,
}

impl Slice {
    /// Of these hosts' echo servers.
    pub fn of(hosts: &[&Host]) -> Self {
        Self {
            port: ECHO_PORT,
            endpoints: hosts.iter().map(|host| host.endpoint()).collect(),
            weight: None,
        }
    }

    pub fn weighing(self, weight: u16) -> Self {
        Self { weight: Some(weight), ..self }
    }

    pub fn on_port(self, port: u16) -> Self {
        Self { port, ..self }
    }
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub addresses: Addresses,
    pub node: Option<String>,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub hints: Value,
    /// The name in its `targetRef`.
    pub pod: Option<String>,
}

impl Host {
    /// This pod or node, as a ready endpoint.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint {
            addresses: self.addresses,
            node: self.node_name().map(str::to_owned),
            ready: true,
            serving: true,
            terminating: false,
            hints: Value::Null,
            pod: Some(self.name.clone()),
        }
    }
}

impl Endpoint {
    pub fn unready(self) -> Self {
        Self { ready: false, serving: false, ..self }
    }

    /// Shutting down, but still serving.
    pub fn terminating(self) -> Self {
        Self { ready: false, terminating: true, ..self }
    }

    pub fn for_zone(mut self, zone: &str) -> Self {
        self.hints["forZones"] = json!([{"name": zone}]);
        self
    }

    pub fn for_node(mut self, node: &str) -> Self {
        self.hints["forNodes"] = json!([{"name": node}]);
        self
    }

    fn object(&self, family: Family) -> Value {
        without_nulls(json!({
            "addresses": [self.addresses.ip(family)],
            "nodeName": self.node,
            "conditions": {"ready": self.ready, "serving": self.serving, "terminating": self.terminating},
            "hints": self.hints,
            "targetRef": self.pod.as_ref().map(|name| json!({"kind": "Pod", "name": name})),
        }))
    }
}

impl Service {
    /// A dual-stack ClusterIP Service on TCP and UDP port 80, with no endpoints. Its name, addresses
    /// and node ports follow from `number`; the ports repeat after 1,380.
    pub fn numbered(number: u32) -> Self {
        let node_port = 30_000 + 2 * u16::try_from(number % 1380).expect("it is small");
        let service = Self {
            namespace: "default".to_owned(),
            name: format!("s{number}"),
            kind: "ClusterIP",
            families: Family::ALL.to_vec(),
            cluster_ips: SERVICE_NETWORK.plus(256 + number),
            ports: vec![Port { name: String::new(), protocol: Protocol::Tcp, port: 80, node_port }],
            health_port: node_port + 1,
            ingress: Vec::new(),
            slices: Vec::new(),
            metadata: json!({}),
            spec: json!({}),
        };
        service.protocols(&Protocol::COMMON)
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// Serves the first port's numbers with these protocols, and nothing else.
    pub fn protocols(self, protocols: &[Protocol]) -> Self {
        let port = |&protocol: &Protocol| Port {
            name: protocol.name().to_lowercase(),
            protocol,
            ..self.ports[0]
        };
        Self { ports: protocols.iter().map(port).collect(), ..self }
    }

    pub fn on_port(mut self, number: u16) -> Self {
        for port in &mut self.ports {
            port.port = number;
        }
        self
    }

    /// Makes these hosts' echo servers the only endpoints.
    pub fn backends(self, hosts: &[&Host]) -> Self {
        self.endpoints(hosts.iter().map(|host| host.endpoint()))
    }

    pub fn endpoints(self, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        self.slices([Slice { endpoints: endpoints.into_iter().collect(), ..Slice::of(&[]) }])
    }

    pub fn slices(self, slices: impl Into<Vec<Slice>>) -> Self {
        Self { slices: slices.into(), ..self }
    }

    pub fn with_node_ports(self) -> Self {
        Self { kind: "NodePort", ..self }
    }

    /// Makes it a LoadBalancer at these addresses, with no `ipMode`.
    pub fn balancer(self, addresses: Addresses) -> Self {
        let ingress =
            self.families.iter().map(|&family| json!({"ip": addresses.ip(family)})).collect();
        Self { kind: "LoadBalancer", ingress, ..self }
    }

    /// Sets the `ipMode` of every ingress entry.
    pub fn ip_mode(mut self, mode: &str) -> Self {
        for entry in &mut self.ingress {
            entry["ipMode"] = mode.into();
        }
        self
    }

    /// Sets `externalTrafficPolicy: Local`.
    pub fn local(self) -> Self {
        self.with("externalTrafficPolicy", "Local")
    }

    /// Sets `sessionAffinity: ClientIP`.
    pub fn affinity(self, seconds: u32) -> Self {
        self.with("sessionAffinity", "ClientIP")
            .with("sessionAffinityConfig", json!({"clientIP": {"timeoutSeconds": seconds}}))
    }

    /// Sets the annotation `weir/NAME`.
    pub fn annotated(mut self, name: &str, value: &str) -> Self {
        self.metadata["annotations"][format!("weir/{name}")] = value.into();
        self
    }

    /// Sets any field of the spec.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.spec[field] = value.into();
        self
    }

    pub fn cluster_ip(&self, family: Family) -> SocketAddr {
        self.cluster_ips.at(family, self.ports[0].port)
    }

    /// The first balancer address of this family.
    #[track_caller]
    pub fn vip(&self, family: Family) -> SocketAddr {
        let mut ips =
            self.ingress.iter().filter_map(|entry| entry["ip"].as_str()?.parse::<IpAddr>().ok());
        let ip =
            ips.find(|&ip| Family::of(ip) == family).expect("the Service has a balancer address");
        SocketAddr::new(ip, self.ports[0].port)
    }

    pub fn node_port(&self, node: &Host, family: Family) -> SocketAddr {
        node.at(family, self.ports[0].node_port)
    }

    /// The ClusterIPs.
    pub fn internal(&self) -> Target {
        self.cluster_ips.port(self.ports[0].port)
    }

    /// The first balancer address of each family.
    #[track_caller]
    pub fn external(&self) -> Target {
        let (SocketAddr::V4(v4), SocketAddr::V6(v6)) = (self.vip(Family::V4), self.vip(Family::V6))
        else {
            unreachable!("each address is of the family asked for");
        };
        Addresses { v4: *v4.ip(), v6: *v6.ip() }.port(v4.port())
    }

    /// The NodePort, on a node's addresses.
    pub fn on(&self, node: &Host) -> Target {
        node.addresses.port(self.ports[0].node_port)
    }

    /// The slices, then the Service, so that it never appears without its endpoints.
    pub fn objects(&self) -> Vec<Value> {
        let mut objects = Vec::new();
        for (index, slice) in self.slices.iter().enumerate() {
            objects.extend(
                self.families.iter().map(|&family| self.slice_object(index, slice, family)),
            );
        }
        objects.push(self.object());
        objects
    }

    pub fn object(&self) -> Value {
        let ports = self.ports.iter().map(|port| {
            let node_port =
                (self.kind != "ClusterIP" && port.node_port != 0).then_some(port.node_port);
            without_nulls(json!({
                "name": port.name,
                "protocol": port.protocol.name(),
                "port": port.port,
                "nodePort": node_port,
            }))
        });
        let cluster_ips: Vec<_> =
            self.families.iter().map(|&family| self.cluster_ips.ip(family)).collect();
        let is_checked =
            self.kind == "LoadBalancer" && self.spec["externalTrafficPolicy"] == "Local";
        let spec = json!({
            "type": self.kind,
            "ipFamilyPolicy": if self.families.len() == 2 { "RequireDualStack" } else { "SingleStack" },
            "ipFamilies": self.families.iter().map(|family| family.name()).collect::<Vec<_>>(),
            "clusterIP": cluster_ips[0],
            "clusterIPs": cluster_ips,
            "ports": ports.collect::<Vec<_>>(),
            "healthCheckNodePort": is_checked.then_some(self.health_port),
        });
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": merged(json!({"namespace": self.namespace, "name": self.name}), &self.metadata),
            "spec": merged(spec, &self.spec),
            "status": {"loadBalancer": {"ingress": self.ingress}},
        })
    }

    fn slice_object(&self, index: usize, slice: &Slice, family: Family) -> Value {
        let labels =
            merged(json!({"kubernetes.io/service-name": self.name}), &self.metadata["labels"]);
        let port = |port: &Port| json!({"name": port.name, "protocol": port.protocol.name(), "port": slice.port});
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": self.namespace,
                "name": format!("{}-{}-{index}", self.name, family.name().to_lowercase()),
                "labels": labels,
                "annotations": without_nulls(json!({"weir/weight": slice.weight.map(|it| it.to_string())})),
            },
            "addressType": family.name(),
            "ports": self.ports.iter().map(port).collect::<Vec<_>>(),
            "endpoints": slice.endpoints.iter().map(|endpoint| endpoint.object(family)).collect::<Vec<_>>(),
        })
    }
}

fn merged(mut base: Value, extra: &Value) -> Value {
    for (key, value) in extra.as_object().into_iter().flatten() {
        base[key] = value.clone();
    }
    without_nulls(base)
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
