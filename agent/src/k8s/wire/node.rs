use prost::Message;
use serde::Deserialize;

use super::{Meta, Object, address, nullable};
use crate::model::{self, Event, ObjectName, Resource, Update};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Deserialize, Message)]
pub struct Node {
    #[prost(message, optional, tag = "1")]
    pub metadata: Option<Meta>,
    #[prost(message, optional, tag = "2")]
    pub spec: Option<NodeSpec>,
    #[prost(message, optional, tag = "3")]
    pub status: Option<NodeStatus>,
}

#[derive(Deserialize, Message)]
#[serde(default)]
pub struct NodeSpec {
    #[prost(string, tag = "1")]
    #[serde(rename = "podCIDR", deserialize_with = "nullable")]
    pod_cidr: String,
    #[prost(message, repeated, tag = "5")]
    #[serde(deserialize_with = "nullable")]
    taints: Vec<Taint>,
    #[prost(string, repeated, tag = "7")]
    #[serde(rename = "podCIDRs", deserialize_with = "nullable")]
    pod_cidrs: Vec<String>,
}

#[derive(Deserialize, Message)]
#[serde(default)]
struct Taint {
    #[prost(string, tag = "1")]
    key: String,
}

#[derive(Deserialize, Message)]
#[serde(default)]
pub struct NodeStatus {
    #[prost(message, repeated, tag = "5")]
    #[serde(deserialize_with = "nullable")]
    addresses: Vec<NodeAddress>,
}

#[derive(Deserialize, Message)]
#[serde(default)]
struct NodeAddress {
    #[prost(string, tag = "1")]
    #[serde(rename = "type")]
    kind: String,
    #[prost(string, tag = "2")]
    address: String,
}

impl Object for Node {
    const RESOURCE: Resource = Resource::Node;

    fn meta(&self) -> Option<&Meta> {
        self.metadata.as_ref()
    }

    fn into_update(self) -> Update {
        let meta = self.metadata.unwrap_or_default();
        let mut spec = self.spec.unwrap_or_default();
        if spec.pod_cidrs.is_empty() {
            spec.pod_cidrs.push(spec.pod_cidr);
        }
        let listed = self.status.unwrap_or_default().addresses;
        let of_kind = |kind| listed.iter().filter(move |one| one.kind == kind);
        let addresses = of_kind("InternalIP").chain(of_kind("ExternalIP"));
        Event::Node(Box::new(model::Node {
            zone: meta.label(ZONE_LABEL).map(String::from),
            addresses: addresses.filter_map(|one| address::ip(&one.address).ok()).collect(),
            pod_cidrs: spec.pod_cidrs.iter().filter_map(|text| address::cidr(text).ok()).collect(),
            leaving: meta.deletion_timestamp.is_some()
                || spec.taints.iter().any(|taint| taint.key == AUTOSCALER_TAINT),
            name: meta.name,
        }))
        .into()
    }
}

#[derive(Deserialize, Message)]
pub struct ServiceCidr {
    #[prost(message, optional, tag = "1")]
    pub metadata: Option<Meta>,
    #[prost(message, optional, tag = "2")]
    pub spec: Option<ServiceCidrSpec>,
}

#[derive(Deserialize, Message)]
#[serde(default)]
pub struct ServiceCidrSpec {
    #[prost(string, repeated, tag = "1")]
    #[serde(deserialize_with = "nullable")]
    cidrs: Vec<String>,
}

impl Object for ServiceCidr {
    const RESOURCE: Resource = Resource::ServiceCidrs;

    fn meta(&self) -> Option<&Meta> {
        self.metadata.as_ref()
    }

    fn into_update(self) -> Update {
        let name = ObjectName::new("", &self.metadata.unwrap_or_default().name);
        let cidrs = self.spec.unwrap_or_default().cidrs;
        Event::ServiceCidr(name, cidrs.iter().filter_map(|text| address::cidr(text).ok()).collect())
            .into()
    }
}
