use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use prost::Message;
use serde::Deserialize;
use weir_abi::family;

use super::{Faults, Meta, Object, address, annotations, intern, nullable, number};
use crate::model::{self, Event, IpMode, RequestedAddress, Resource, ServiceType, Skip, Update};

const PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
/// How MetalLB and kube-vip are asked for addresses.
const ADDRESS_ANNOTATIONS: [&str; 3] = [
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
    "kube-vip.io/loadbalancerIPs",
];
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

#[derive(Deserialize, Message)]
pub struct Service {
    #[prost(message, optional, tag = "1")]
    pub metadata: Option<Meta>,
    #[prost(message, optional, tag = "2")]
    pub spec: Option<Spec>,
    #[prost(message, optional, tag = "3")]
    pub status: Option<Status>,
}

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase", expecting = "a Service's spec")]
pub struct Spec {
    #[prost(message, repeated, tag = "1")]
    #[serde(deserialize_with = "nullable")]
    ports: Vec<Port>,
    #[prost(string, tag = "3")]
    #[serde(rename = "clusterIP", deserialize_with = "nullable")]
    cluster_ip: String,
    #[prost(string, tag = "4")]
    #[serde(rename = "type", deserialize_with = "nullable")]
    kind: String,
    #[prost(string, repeated, tag = "5")]
    #[serde(rename = "externalIPs", deserialize_with = "nullable")]
    external_ips: Vec<String>,
    #[prost(string, tag = "7")]
    #[serde(deserialize_with = "nullable")]
    session_affinity: String,
    #[prost(string, tag = "8")]
    #[serde(rename = "loadBalancerIP", deserialize_with = "nullable")]
    load_balancer_ip: String,
    #[prost(string, repeated, tag = "9")]
    #[serde(deserialize_with = "nullable")]
    load_balancer_source_ranges: Vec<String>,
    #[prost(string, tag = "10")]
    #[serde(deserialize_with = "nullable")]
    external_name: String,
    #[prost(string, tag = "11")]
    #[serde(deserialize_with = "nullable")]
    external_traffic_policy: String,
    #[prost(int32, optional, tag = "12")]
    #[serde(deserialize_with = "number")]
    health_check_node_port: Option<i32>,
    #[prost(message, optional, tag = "14")]
    session_affinity_config: Option<AffinityConfig>,
    #[prost(string, repeated, tag = "18")]
    #[serde(rename = "clusterIPs", deserialize_with = "nullable")]
    cluster_ips: Vec<String>,
    #[prost(string, optional, tag = "21")]
    load_balancer_class: Option<String>,
    #[prost(string, tag = "22")]
    #[serde(deserialize_with = "nullable")]
    internal_traffic_policy: String,
}

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase", expecting = "a port")]
struct Port {
    #[prost(string, tag = "1")]
    #[serde(deserialize_with = "nullable")]
    name: String,
    #[prost(string, tag = "2")]
    #[serde(deserialize_with = "nullable")]
    protocol: String,
    #[prost(int32, optional, tag = "3")]
    #[serde(rename = "port", deserialize_with = "number")]
    number: Option<i32>,
    #[prost(int32, optional, tag = "5")]
    #[serde(rename = "nodePort", deserialize_with = "number")]
    node_number: Option<i32>,
}

#[derive(Deserialize, Message)]
struct AffinityConfig {
    #[prost(message, optional, tag = "1")]
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIpConfig>,
}

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase")]
struct ClientIpConfig {
    #[prost(int32, optional, tag = "1")]
    #[serde(deserialize_with = "number")]
    timeout_seconds: Option<i32>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a Service's status")]
pub struct Status {
    #[prost(message, optional, tag = "1")]
    load_balancer: Option<BalancerStatus>,
}

#[derive(Deserialize, Message)]
#[serde(default)]
struct BalancerStatus {
    #[prost(message, repeated, tag = "1")]
    #[serde(deserialize_with = "nullable")]
    ingress: Vec<Ingress>,
}

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase", expecting = "an ingress entry")]
struct Ingress {
    #[prost(string, tag = "1")]
    #[serde(deserialize_with = "nullable")]
    ip: String,
    #[prost(string, tag = "2")]
    #[serde(deserialize_with = "nullable")]
    hostname: String,
    #[prost(string, tag = "3")]
    #[serde(deserialize_with = "nullable")]
    ip_mode: String,
}

impl Object for Service {
    const RESOURCE: Resource = Resource::Services;

    fn meta(&self) -> Option<&Meta> {
        self.metadata.as_ref()
    }

    fn into_update(self) -> Update {
        let (meta, spec) = (self.metadata.unwrap_or_default(), self.spec.unwrap_or_default());
        let status = self.status.and_then(|status| status.load_balancer).unwrap_or_default();
        let mut faults = Faults::default();
        let kind = faults.check("spec.type", &spec.kind, service_type);
        let kind = kind.unwrap_or(ServiceType::ClusterIp);
        let cluster_ips = spec.cluster_ips(&mut faults);
        let external_ips = spec.external_ips.iter();
        let annotations = annotations::of_service(&meta, &mut faults);
        let mut is_local = |field, text| faults.check(field, text, local_policy) == Some(true);
        let event = Event::Service(Box::new(model::Service {
            key: meta.key(),
            uid: meta.uid.as_str().into(),
            created: meta.creation_timestamp.as_ref().and_then(|time| time.seconds),
            kind,
            skip: spec.skip(&meta, kind, cluster_ips),
            cluster_ips,
            external_local: is_local("spec.externalTrafficPolicy", &spec.external_traffic_policy),
            internal_local: is_local("spec.internalTrafficPolicy", &spec.internal_traffic_policy),
            ports: spec.ports(&mut faults),
            external_ips: external_ips
                .filter_map(|text| faults.check("spec.externalIPs", text, address::unicast))
                .collect(),
            balancer: spec.balancer(&meta, &status, &mut faults),
            affinity: spec.affinity(&mut faults),
            health_check_node_port: faults
                .port("spec.healthCheckNodePort", spec.health_check_node_port),
            invalid: faults.0.into(),
        }));
        Update { annotations, ..event.into() }
    }
}

impl Spec {
    fn listed_cluster_ips(&self) -> impl Iterator<Item = &String> {
        let single = self.cluster_ips.is_empty().then_some(&self.cluster_ip);
        self.cluster_ips.iter().chain(single).filter(|text| !text.is_empty())
    }

    /// The API server keeps `ipFamilies` in step with these, so their own families do as well.
    fn cluster_ips(&self, faults: &mut Faults) -> [Option<IpAddr>; 2] {
        let mut by_family = [None; 2];
        for text in self.listed_cluster_ips().filter(|text| *text != "None") {
            let Some(ip) = faults.check("spec.clusterIPs", text, address::unicast) else {
                continue;
            };
            if *by_family[family::index(family::of(ip))].get_or_insert(ip) != ip {
                faults.add("spec.clusterIPs", text, "is the second of its family");
            }
        }
        by_family
    }

    fn skip(&self, meta: &Meta, kind: ServiceType, ips: [Option<IpAddr>; 2]) -> Option<Skip> {
        if let Some(proxy) = meta.label(PROXY_LABEL) {
            Some(Skip::OtherProxy(proxy.into()))
        } else if kind == ServiceType::ExternalName {
            Some(Skip::ExternalName(self.external_name.as_str().into()))
        } else if self.cluster_ip == "None" || self.listed_cluster_ips().any(|ip| ip == "None") {
            Some(Skip::Headless)
        } else {
            (ips == [None; 2]).then_some(Skip::NoClusterIp)
        }
    }

    fn ports(&self, faults: &mut Faults) -> Box<[model::ServicePort]> {
        const REPEATED: &str = "repeats that of an earlier port";
        let names = &mut intern::pools().names;
        let (mut labelled, mut numbered, mut on_node) =
            (HashSet::new(), HashSet::new(), HashSet::new());
        let mut ports = Vec::with_capacity(self.ports.len());
        for listed in &self.ports {
            if listed.number.unwrap_or(0) == 0 {
                faults.add("spec.ports[]", &listed.name, "has no port number");
            }
            let protocol = faults.protocol("spec.ports[].protocol", &listed.protocol);
            let port = faults.port("spec.ports[].port", listed.number);
            let Some((protocol, port)) = protocol.zip(port) else { continue };
            let mut node_port = faults.port("spec.ports[].nodePort", listed.node_number);
            if !numbered.insert((port, protocol)) {
                faults.add("spec.ports[].port", port, REPEATED);
            } else if !labelled.insert((&listed.name, protocol)) {
                faults.add("spec.ports[].port", port, "has the name of an earlier port");
            } else {
                if let Some(number) = node_port.take_if(|one| !on_node.insert((*one, protocol))) {
                    faults.add("spec.ports[].nodePort", number, REPEATED);
                }
                let name = names.share(&*listed.name);
                ports.push(model::ServicePort { name, protocol, port, node_port });
            }
        }
        ports.into()
    }

    fn affinity(&self, faults: &mut Faults) -> Option<Duration> {
        faults.check("spec.sessionAffinity", &self.session_affinity, |text| match text {
            "ClientIP" => Ok(Some(())),
            "" | "None" => Ok(None),
            _ => Err("is not ClientIP or None"),
        })??;
        let config = self.session_affinity_config.as_ref().and_then(|all| all.client_ip.as_ref());
        let seconds = match config.and_then(|config| config.timeout_seconds) {
            Some(seconds @ 1..) => seconds.unsigned_abs(),
            None => DEFAULT_AFFINITY_SECONDS,
            Some(seconds) => {
                let field = "spec.sessionAffinityConfig.clientIP.timeoutSeconds";
                faults.add(field, seconds.max(0), "is not a positive number");
                DEFAULT_AFFINITY_SECONDS
            }
        };
        Some(Duration::from_secs(seconds.into()))
    }

    fn balancer(
        &self,
        meta: &Meta,
        status: &BalancerStatus,
        faults: &mut Faults,
    ) -> Option<Box<model::Balancer>> {
        let ranges = self.load_balancer_source_ranges.iter();
        let annotated = ADDRESS_ANNOTATIONS.map(|source| (source, meta.annotation(source)));
        let requests = [("spec.loadBalancerIP", Some(&*self.load_balancer_ip))].into_iter();
        let requested = requests.chain(annotated).flat_map(|(source, list)| {
            let addresses = list.unwrap_or_default().split(',').flat_map(address::unicast);
            addresses.map(move |address| RequestedAddress { address, source })
        });
        let balancer = model::Balancer {
            ingress: status.ingress.iter().filter_map(|entry| entry.convert(faults)).collect(),
            source_ranges: ranges
                .filter_map(|text| {
                    faults.check("spec.loadBalancerSourceRanges", text, address::cidr)
                })
                .collect(),
            class: self.load_balancer_class.as_deref().map(Into::into),
            requested: requested.collect(),
        };
        (balancer != model::Balancer::default()).then(|| Box::new(balancer))
    }
}

impl Ingress {
    fn convert(&self, faults: &mut Faults) -> Option<model::Ingress> {
        let field = "status.loadBalancer.ingress[].ipMode";
        let mode = faults.check(field, &self.ip_mode, |text| match text {
            "" | "VIP" => Ok(IpMode::Vip),
            "Proxy" => Ok(IpMode::Proxy),
            _ => Err("is not VIP or Proxy, so its address is not served"),
        })?;
        let ip = Some(&self.ip).filter(|text| !text.is_empty()).and_then(|text| {
            faults.check("status.loadBalancer.ingress[].ip", text, address::unicast)
        });
        let hostname = Some(&*self.hostname).filter(|text| !text.is_empty()).map(Into::into);
        (ip.is_some() || hostname.is_some()).then_some(model::Ingress { ip, hostname, mode })
    }
}

fn service_type(text: &str) -> Result<ServiceType, &'static str> {
    match text {
        "" | "ClusterIP" => Ok(ServiceType::ClusterIp),
        "NodePort" => Ok(ServiceType::NodePort),
        "LoadBalancer" => Ok(ServiceType::LoadBalancer),
        "ExternalName" => Ok(ServiceType::ExternalName),
        _ => Err("is not ClusterIP, NodePort, LoadBalancer or ExternalName"),
    }
}

fn local_policy(text: &str) -> Result<bool, &'static str> {
    match text {
        "" | "Cluster" => Ok(false),
        "Local" => Ok(true),
        _ => Err("is not Cluster or Local"),
    }
}
