use prost::Message;
use serde::Deserialize;
use weir_abi::family;

use super::intern::{self, Pools};
use super::{Faults, Meta, Object, address, annotations, nullable, number};
use crate::model::{self, Event, ObjectName, Resource, SliceDetails, Update};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
const TRIGGER_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase")]
pub struct Slice {
    #[prost(message, optional, tag = "1")]
    pub metadata: Option<Meta>,
    #[prost(message, repeated, tag = "2")]
    #[serde(deserialize_with = "nullable")]
    pub endpoints: Vec<Endpoint>,
    #[prost(message, repeated, tag = "3")]
    #[serde(deserialize_with = "nullable")]
    pub ports: Vec<SlicePort>,
    #[prost(string, tag = "4")]
    pub address_type: String,
}

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase", expecting = "an endpoint")]
pub struct Endpoint {
    #[prost(string, repeated, tag = "1")]
    #[serde(deserialize_with = "nullable")]
    addresses: Vec<String>,
    #[prost(message, optional, tag = "2")]
    conditions: Option<Conditions>,
    #[prost(message, optional, tag = "4")]
    target_ref: Option<Reference>,
    #[prost(string, optional, tag = "6")]
    node_name: Option<String>,
    #[prost(message, optional, tag = "8")]
    hints: Option<Hints>,
}

#[derive(Deserialize, Message)]
#[serde(default)]
struct Reference {
    #[prost(string, tag = "3")]
    #[serde(deserialize_with = "nullable")]
    name: String,
}

#[derive(Deserialize, Message)]
struct Conditions {
    #[prost(bool, optional, tag = "1")]
    ready: Option<bool>,
    #[prost(bool, optional, tag = "2")]
    serving: Option<bool>,
    #[prost(bool, optional, tag = "3")]
    terminating: Option<bool>,
}

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase")]
struct Hints {
    #[prost(message, repeated, tag = "1")]
    #[serde(deserialize_with = "nullable")]
    for_zones: Vec<Named>,
    #[prost(message, repeated, tag = "2")]
    #[serde(deserialize_with = "nullable")]
    for_nodes: Vec<Named>,
}

#[derive(Deserialize, Message)]
#[serde(default)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(Deserialize, Message)]
#[serde(default, expecting = "a port")]
pub struct SlicePort {
    #[prost(string, optional, tag = "1")]
    pub name: Option<String>,
    #[prost(string, tag = "2")]
    #[serde(deserialize_with = "nullable")]
    protocol: String,
    #[prost(int32, optional, tag = "3")]
    #[serde(deserialize_with = "number")]
    port: Option<i32>,
}

impl Object for Slice {
    const RESOURCE: Resource = Resource::Slices;

    fn meta(&self) -> Option<&Meta> {
        self.metadata.as_ref()
    }

    fn into_update(self) -> Update {
        let meta = self.metadata.unwrap_or_default();
        let family = match self.address_type.as_str() {
            "IPv4" => Some(family::IPV4),
            "IPv6" => Some(family::IPV6),
            _ => None,
        };
        let service = meta.label(SERVICE_LABEL).filter(|name| !name.is_empty());
        let (Some(family), Some(service), None) = (family, service, meta.label(HEADLESS_LABEL))
        else {
            return Event::Deleted(Resource::Slices, meta.key()).into();
        };

        let (mut faults, pools) = (Faults::default(), &mut *intern::pools());
        let ports = self.ports.iter().filter_map(|port| port.convert(&mut faults, pools)).collect();
        let mut endpoints = Vec::with_capacity(self.endpoints.len());
        let mut pods = String::new();
        for mut listed in self.endpoints {
            let pod = listed.target_ref.take().unwrap_or_default().name;
            if let Some(endpoint) = listed.convert(family, &mut faults, pools) {
                endpoints.push(endpoint);
                pods.extend([pod.lines().next().unwrap_or_default(), "\n"]);
            }
        }
        let weight = annotations::weight_of_slice(&meta, &mut faults);
        let details = SliceDetails { weight, pods: pods.trim_end().into() };
        let triggered = meta.annotation(TRIGGER_ANNOTATION).and_then(|text| text.parse().ok());
        let event = Event::Slice(model::Slice {
            key: meta.key(),
            service: ObjectName::new(&meta.namespace, service),
            family,
            ports,
            endpoints: endpoints.into(),
            triggered: triggered.map(|time: jiff::Timestamp| time.into()),
            invalid: faults.0.into(),
        });
        Update { details, ..event.into() }
    }
}

impl SlicePort {
    fn convert(&self, faults: &mut Faults, pools: &mut Pools) -> Option<model::SlicePort> {
        Some(model::SlicePort {
            name: pools.names.share(self.name.as_deref()?),
            protocol: faults.protocol("ports[].protocol", &self.protocol)?,
            port: faults.port("ports[].port", self.port)?,
        })
    }
}

impl Endpoint {
    fn convert(
        self,
        wanted: u8,
        faults: &mut Faults,
        pools: &mut Pools,
    ) -> Option<model::Endpoint> {
        let address = faults.check("endpoints[].addresses", self.addresses.first()?, |text| {
            let ip = address::unicast(text)?;
            if family::of(ip) == wanted { Ok(ip) } else { Err("is not of the slice's addressType") }
        })?;
        let conditions = self.conditions.unwrap_or_default();
        let hints = self.hints.map(|hints| {
            let zones = hints.for_zones.iter().map(|zone| pools.names.share(&*zone.name)).collect();
            let nodes = hints.for_nodes.iter().map(|node| pools.nodes.share(&*node.name)).collect();
            pools.hints.share(model::Hints { zones, nodes })
        });
        Some(model::Endpoint {
            address,
            conditions: model::Conditions {
                ready: conditions.ready.unwrap_or(true),
                serving: conditions.serving.unwrap_or(true),
                terminating: conditions.terminating.unwrap_or(false),
            },
            node: self.node_name.as_deref().map(|name| pools.nodes.share(name)),
            hints,
        })
    }
}
