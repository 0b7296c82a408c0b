use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use serde::{Deserialize, Deserializer};

use super::nullable;
use crate::model::ObjectName;

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    #[prost(string, tag = "1")]
    #[serde(deserialize_with = "nullable")]
    pub name: String,
    #[prost(string, tag = "3")]
    #[serde(deserialize_with = "nullable")]
    pub namespace: String,
    #[prost(string, tag = "5")]
    #[serde(deserialize_with = "nullable")]
    pub uid: String,
    #[prost(string, tag = "6")]
    #[serde(deserialize_with = "nullable")]
    pub resource_version: String,
    #[prost(message, optional, tag = "8")]
    pub creation_timestamp: Option<Time>,
    #[prost(message, optional, tag = "9")]
    pub deletion_timestamp: Option<Time>,
    #[prost(message, repeated, tag = "11")]
    #[serde(deserialize_with = "entries")]
    labels: Vec<Entry>,
    #[prost(message, repeated, tag = "12")]
    #[serde(deserialize_with = "entries")]
    annotations: Vec<Entry>,
}

impl Meta {
    pub fn key(&self) -> ObjectName {
        ObjectName::new(&self.namespace, &self.name)
    }

    pub(super) fn label(&self, key: &str) -> Option<&str> {
        find(&self.labels, key)
    }

    pub(super) fn annotation(&self, key: &str) -> Option<&str> {
        find(&self.annotations, key)
    }

    pub(super) fn annotation_keys(&self) -> impl Iterator<Item = &str> {
        self.annotations.iter().filter_map(|entry| str::from_utf8(&entry.key).ok())
    }
}

/// Bytes rather than strings: they are not copied, and an annotation need not be UTF-8.
#[derive(Message)]
struct Entry {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

fn find<'a>(entries: &'a [Entry], key: &str) -> Option<&'a str> {
    let entry = entries.iter().find(|entry| entry.key == key)?;
    Some(str::from_utf8(&entry.value).unwrap_or_default())
}

fn entries<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Entry>, D::Error> {
    let map: BTreeMap<String, Option<String>> = nullable(deserializer)?;
    let entry = |(key, value): (String, Option<String>)| Entry {
        key: key.into(),
        value: value.unwrap_or_default().into(),
    };
    Ok(map.into_iter().map(entry).collect())
}

#[derive(Message)]
pub struct Time {
    #[prost(int64, optional, tag = "1")]
    pub seconds: Option<i64>,
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let time: jiff::Timestamp = text.parse().map_err(|_| {
            serde::de::Error::custom(format!("{text:?} is not a time such as 2025-01-31T12:00:00Z"))
        })?;
        Ok(Self { seconds: Some(time.as_second()) })
    }
}

/// Any object, read no further than its metadata.
#[derive(Deserialize, Message)]
pub struct Identity {
    #[prost(message, optional, tag = "1")]
    pub metadata: Option<Meta>,
}

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMeta {
    #[prost(string, tag = "2")]
    pub resource_version: String,
}

/// The API server's account of a failure.
#[derive(Deserialize, Message)]
#[serde(default)]
pub struct Status {
    #[prost(string, tag = "3")]
    pub message: String,
    #[prost(int32, tag = "6")]
    pub code: i32,
}
