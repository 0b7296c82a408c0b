//! Reads a manifest into events: objects and lists of them, with fields in any order.

use std::fmt;

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor,
};
use serde::{Deserialize, Deserializer};

use crate::k8s::wire::{self, Meta, Object};
use crate::model::{Resource, Update};

/// The objects of one YAML document or JSON value, each converted as soon as it ends; `None` if it
/// is plain text or a number. That is left to the caller, who alone can tell its line.
pub(super) struct Document(pub Option<Vec<Update>>);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut events = Vec::new();
        let shape = Reader { events: &mut events, listed: None }.deserialize(deserializer)?;
        Ok(Self((shape == Shape::Objects).then_some(events)))
    }
}

#[derive(PartialEq)]
enum Shape {
    Objects,
    Scalar,
}

/// What was found, and what was expected.
struct Fault(String, String);

impl Fault {
    fn new(found: impl Into<String>, expected: impl Into<String>) -> Self {
        Self(found.into(), expected.into())
    }

    /// Unlike a custom error, this kind is given a line by the YAML reader.
    fn raise<E: de::Error>(self) -> E {
        E::invalid_value(Unexpected::Other(&self.0), &self.1.as_str())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Object(Resource),
    /// With the kind of its items, which then need none of their own.
    List(Option<Resource>),
    Foreign,
}

impl Kind {
    fn of(kind: &str, api_version: Option<&str>) -> Self {
        let item = kind.strip_suffix("List");
        let (resource, group) = match item.unwrap_or(kind) {
            "" => return Self::List(None),
            "Service" => (Resource::Services, ""),
            "EndpointSlice" => (Resource::Slices, "discovery.k8s.io"),
            "Node" => (Resource::Node, ""),
            "ServiceCIDR" => (Resource::ServiceCidrs, "networking.k8s.io"),
            _ => return Self::Foreign,
        };
        // Knative, for one, has a Service of its own. The group of every extension has a dot.
        let given = api_version.and_then(|version| version.rsplit_once('/'));
        match item {
            _ if given.is_some_and(|(given, _)| given.contains('.') && given != group) => {
                Self::Foreign
            }
            Some(_) => Self::List(Some(resource)),
            None => Self::Object(resource),
        }
    }
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum Field {
    ApiVersion,
    Kind,
    Metadata,
    Items,
    Spec,
    Status,
    AddressType,
    Endpoints,
    Ports,
    #[serde(other)]
    Other,
}

/// The fields of every kind that weir reads.
#[derive(Default)]
struct Parts {
    api_version: Option<String>,
    kind: Option<String>,
    metadata: Option<Meta>,
    service: wire::Service,
    slice: wire::Slice,
    /// Kept as they are when the kind is not yet known, or is one that is rare and small.
    spec: serde_json::Value,
    status: serde_json::Value,
    is_empty: bool,
    has_items: bool,
}

struct Reader<'a> {
    events: &'a mut Vec<Update>,
    listed: Option<Resource>,
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Shape;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Shape, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Shape;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object or a list of them")
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::Objects)
    }

    fn visit_str<E>(self, _: &str) -> Result<Shape, E> {
        Ok(Shape::Scalar)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Shape, E> {
        Ok(Shape::Scalar)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Shape, E> {
        Ok(Shape::Scalar)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Shape, E> {
        Ok(Shape::Scalar)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Shape, E> {
        Ok(Shape::Scalar)
    }

    fn visit_none<E>(self) -> Result<Shape, E> {
        Ok(Shape::Objects)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Shape, A::Error> {
        let Self { events, listed } = self;
        while let Some(shape) = items.next_element_seed(Reader { events, listed })? {
            if shape == Shape::Scalar {
                return Ok(shape);
            }
        }
        Ok(Shape::Objects)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Shape, A::Error> {
        let mut parts = Parts { is_empty: true, ..Parts::default() };
        while let Some(field) = map.next_key()? {
            parts.is_empty = false;
            let kind = parts.kind(self.listed);
            let is_service = kind == Some(Kind::Object(Resource::Services));
            match field {
                Field::ApiVersion => parts.api_version = map.next_value()?,
                // Two objects with no `---` between them would otherwise read as one.
                Field::Kind if parts.kind.is_some() => {
                    return Err(de::Error::duplicate_field("kind"));
                }
                Field::Kind => parts.kind = map.next_value()?,
                _ if kind == Some(Kind::Foreign) => drop(map.next_value::<IgnoredAny>()?),
                Field::Items => {
                    parts.has_items = true;
                    let listed = if let Some(Kind::List(listed)) = kind { listed } else { None };
                    if map.next_value_seed(Reader { events: self.events, listed })? == Shape::Scalar
                    {
                        return Err(Fault::new("plain text in items", "objects").raise());
                    }
                }
                Field::Metadata => parts.metadata = map.next_value()?,
                Field::Spec if is_service => parts.service.spec = map.next_value()?,
                Field::Status if is_service => parts.service.status = map.next_value()?,
                Field::Spec => parts.spec = map.next_value()?,
                Field::Status => parts.status = map.next_value()?,
                Field::AddressType => parts.slice.address_type = map.next_value()?,
                Field::Endpoints => parts.slice.endpoints = list::<wire::Endpoint, _>(&mut map)?,
                Field::Ports => parts.slice.ports = list::<wire::SlicePort, _>(&mut map)?,
                Field::Other => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        match parts.kind(self.listed) {
            Some(Kind::Object(resource)) => {
                self.events.push(parts.into_update(resource).map_err(Fault::raise)?);
            }
            None if !parts.has_items && !parts.is_empty => {
                return Err(Fault::new("an object with no kind", "one such as Service").raise());
            }
            Some(Kind::Foreign) => parts.check_spelling().map_err(Fault::raise)?,
            _ => {}
        }
        Ok(Shape::Objects)
    }
}

fn list<'de, T: Deserialize<'de>, A: MapAccess<'de>>(map: &mut A) -> Result<Vec<T>, A::Error> {
    Ok(map.next_value::<Option<_>>()?.unwrap_or_default())
}

impl Parts {
    fn kind(&self, listed: Option<Resource>) -> Option<Kind> {
        let own = self.kind.as_deref().filter(|kind| !kind.is_empty());
        own.map(|kind| Kind::of(kind, self.api_version.as_deref())).or(listed.map(Kind::Object))
    }

    /// Other kinds are skipped in silence, which must not hide a typing error.
    fn check_spelling(&self) -> Result<(), Fault> {
        let kind = self.kind.as_deref().unwrap_or_default();
        let is_slip = |known: &&str| {
            *known != kind
                && strsim::osa_distance(&known.to_lowercase(), &kind.to_lowercase())
                    <= known.len() / 7
        };
        let known = ["Service", "EndpointSlice", "Node", "ServiceCIDR", "List"];
        let expected = match known.into_iter().find(is_slip) {
            Some(known) => known,
            None if kind.bytes().all(|byte| byte.is_ascii_alphanumeric()) => return Ok(()),
            None => "ASCII letters and digits",
        };
        Err(Fault::new(format!("the kind {kind:?}"), expected))
    }

    /// Fills in what the API server would, and refuses what it could not store.
    fn into_update(self, resource: Resource) -> Result<Update, Fault> {
        let mut meta = self.metadata.unwrap_or_default();
        if meta.name.is_empty() {
            return Err(Fault::new("an object with no name", "metadata.name"));
        }
        if meta.namespace.is_empty() {
            meta.namespace = "default".into();
        }
        let longest = if resource == Resource::Services { 63 } else { 253 };
        check_name("metadata.name", &meta.name, longest)?;
        check_name("metadata.namespace", &meta.namespace, 63)?;
        let metadata = Some(meta);
        Ok(match resource {
            Resource::Services => wire::Service {
                metadata,
                spec: self.service.spec.or(typed("spec", self.spec)?),
                status: self.service.status.or(typed("status", self.status)?),
            }
            .into_update(),
            Resource::Slices => {
                let mut slice = wire::Slice { metadata, ..self.slice };
                if !["IPv4", "IPv6", "FQDN"].contains(&slice.address_type.as_str()) {
                    let found = format!("the addressType {:?}", slice.address_type);
                    return Err(Fault::new(found, "IPv4 or IPv6"));
                }
                for port in &mut slice.ports {
                    port.name.get_or_insert_default();
                }
                slice.into_update()
            }
            Resource::Node => {
                let (spec, status) = (typed("spec", self.spec)?, typed("status", self.status)?);
                wire::Node { metadata, spec, status }.into_update()
            }
            Resource::ServiceCidrs => {
                wire::ServiceCidr { metadata, spec: typed("spec", self.spec)? }.into_update()
            }
        })
    }
}

fn typed<T: DeserializeOwned>(field: &str, value: serde_json::Value) -> Result<Option<T>, Fault> {
    serde_json::from_value(value)
        .map_err(|error| Fault::new(format!("{field} ({error})"), "what the API defines"))
}

fn check_name(field: &str, name: &str, longest: usize) -> Result<(), Fault> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    if name.len() <= longest && name.bytes().all(allowed) {
        return Ok(());
    }
    let expected = format!("at most {longest} letters, digits, dashes and dots");
    Err(Fault::new(format!("{field} {name:?}"), expected))
}
