//! API objects as they are sent or saved, with only the fields that weir reads.
//!
//! One declaration serves protobuf, JSON and YAML. The tags are those of `generated.proto` in
//! `k8s.io/api` and `k8s.io/apimachinery`. Each object turns into the model's at once.

mod address;
mod annotations;
mod intern;
mod meta;
mod node;
mod null;
mod service;
mod slice;

use serde::{Deserialize, Deserializer};

pub(super) use intern::known_nodes;
pub(super) use meta::{Identity, ListMeta, Meta, Status};
pub(super) use node::{Node, ServiceCidr};
pub(super) use null::nullable;
pub(super) use service::Service;
pub(super) use slice::{Endpoint, Slice, SlicePort};

use crate::model::{Invalid, Protocol, Resource, Update};

pub(super) trait Object:
    prost::Message + Default + serde::de::DeserializeOwned + 'static
{
    const RESOURCE: Resource;

    fn meta(&self) -> Option<&Meta>;

    /// An object that weir has no use for counts as deleted, since it may once have had one.
    fn into_update(self) -> Update;
}

/// Stands for a value that is no 32-bit number, so that it spoils only its own entry.
const NOT_A_NUMBER: i32 = i32::MIN;

fn number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i32>, D::Error> {
    let number = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::Null => return Ok(None),
        serde_json::Value::String(text) => text.trim().parse().ok(),
        other => other.to_string().trim_end_matches(".0").parse().ok(),
    };
    Ok(Some(number.unwrap_or(NOT_A_NUMBER)))
}

/// Collects the entries of one object that had to be left out.
#[derive(Default)]
struct Faults(Vec<Invalid>);

impl Faults {
    /// Each becomes an Event, so an object full of them reports only its first.
    const MOST: usize = 16;

    fn add(&mut self, field: &'static str, value: impl std::fmt::Display, fault: &'static str) {
        if self.0.len() < Self::MOST {
            self.0.push(Invalid::new(field, value, fault));
        }
    }

    fn check<T>(
        &mut self,
        field: &'static str,
        text: &str,
        parse: impl FnOnce(&str) -> Result<T, &'static str>,
    ) -> Option<T> {
        parse(text).map_err(|fault| self.add(field, text, fault)).ok()
    }

    /// Zero means none.
    fn port(&mut self, field: &'static str, number: Option<i32>) -> Option<u16> {
        let number = number.filter(|number| *number != 0)?;
        let port = u16::try_from(number).ok();
        if port.is_none() {
            let shown = if number == NOT_A_NUMBER { String::new() } else { number.to_string() };
            self.add(field, shown, "is not a number from 1 to 65535");
        }
        port
    }

    fn protocol(&mut self, field: &'static str, text: &str) -> Option<Protocol> {
        self.check(field, text, |text| match text {
            "" => Ok(Protocol::Tcp),
            _ => Protocol::ALL
                .into_iter()
                .find(|protocol| protocol.name() == text)
                .ok_or("is not TCP, UDP or SCTP"),
        })
    }
}
