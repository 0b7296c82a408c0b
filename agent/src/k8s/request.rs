//! One list or watch of one resource.

use std::fmt::Write;
use std::marker::PhantomData;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

use super::client::{Client, Response};
use super::error::Error;
use super::framing::{Encoding, Framer};
use super::wire::{Identity, Object, Status};
use crate::model::{Event, Resource, Update};

/// Which objects to ask for.
#[derive(Clone)]
pub(super) struct Query(String);

impl Query {
    /// With kube-proxy's selectors, but for `spec.clusterIP!=None`, which Kubernetes 1.30 refuses.
    pub fn served(resource: Resource, node_name: &str) -> Self {
        Self(match resource {
            Resource::Services => "/api/v1/services\
                                   ?labelSelector=%21service.kubernetes.io%2Fservice-proxy-name&"
                .into(),
            Resource::Slices => "/apis/discovery.k8s.io/v1/endpointslices\
                                 ?labelSelector=%21service.kubernetes.io%2Fheadless&"
                .into(),
            Resource::Node => {
                format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}&", escape(node_name))
            }
            Resource::ServiceCidrs => "/apis/networking.k8s.io/v1/servicecidrs?".into(),
        })
    }

    /// Those of other proxies too.
    pub fn all_services() -> Self {
        Self("/api/v1/services?".into())
    }
}

pub(super) fn escape(text: &str) -> String {
    text.bytes().fold(String::new(), |mut escaped, byte| {
        if byte.is_ascii_alphanumeric() || b"-._".contains(&byte) {
            escaped.push(byte.into());
        } else {
            let _ = write!(escaped, "%{byte:02X}");
        }
        escaped
    })
}

/// How new a list must be.
#[derive(Clone, Debug)]
pub(super) enum Freshness {
    /// Whatever the API server has cached, which costs etcd nothing.
    Any,
    /// From the cache too, but never a step back in time.
    NotOlderThan(String),
    Latest,
}

/// The objects of a response, as they arrive.
pub(super) struct Objects<T> {
    response: Response,
    framer: Framer,
    object: PhantomData<T>,
}

impl<T: Object> Objects<T> {
    pub async fn list(
        client: &Client,
        Query(query): &Query,
        freshness: &Freshness,
        patience: Duration,
    ) -> Result<Self, Error> {
        let path = match freshness {
            Freshness::Any => format!("{query}resourceVersion=0"),
            Freshness::NotOlderThan(version) => format!(
                "{query}resourceVersion={}&resourceVersionMatch=NotOlderThan",
                escape(version)
            ),
            Freshness::Latest => query.trim_end_matches(['?', '&']).to_owned(),
        };
        let response = client.get(&path, patience).await?;
        Ok(Self { framer: Framer::list(response.encoding), response, object: PhantomData })
    }

    pub async fn watch(
        client: &Client,
        Query(query): &Query,
        version: &str,
        patience: Duration,
    ) -> Result<Self, Error> {
        // Random, so that the nodes do not all come back at once.
        let seconds = fastrand::u32(300..600);
        let path = format!(
            "{query}watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}",
            escape(version)
        );
        let response = client.get(&path, patience).await?;
        Ok(Self { framer: Framer::watch(response.encoding), response, object: PhantomData })
    }

    /// Waits for more of the response; false at its end.
    pub async fn receive(&mut self) -> Result<bool, Error> {
        let chunk = self.response.chunk().await?;
        Ok(chunk.map(|bytes| self.framer.push(&bytes)).is_some())
    }

    /// The items of a list that have been received.
    pub fn take_items(&mut self) -> Result<Vec<Update>, Error> {
        let mut events = Vec::new();
        while let Some(item) = self.framer.pop()? {
            events.push(decode::<T>(self.response.encoding, item)?.0);
        }
        Ok(events)
    }

    pub fn finish_list(self) -> Result<String, Error> {
        self.framer.finish_list()
    }

    /// Adds the changes of a watch that have been received to `events`, and moves `version` past
    /// them. Both hold also when it then fails.
    pub fn take_changes(
        &mut self,
        events: &mut Vec<Update>,
        version: &mut String,
    ) -> Result<(), Error> {
        let encoding = self.response.encoding;
        while let Some(frame) = self.framer.pop()? {
            let (kind, object) = encoding.watch_event(frame)?;
            let reached = match kind.as_str() {
                "ADDED" | "MODIFIED" => {
                    let (event, reached) = decode::<T>(encoding, object)?;
                    events.push(event);
                    reached
                }
                "DELETED" => {
                    let (event, reached) = deletion::<T>(encoding, object)?;
                    events.push(event);
                    reached
                }
                "BOOKMARK" => {
                    let identity: Identity = encoding.decode(object)?;
                    identity.metadata.unwrap_or_default().resource_version
                }
                "ERROR" => return Err(refusal(encoding.decode(object)?)),
                other => return Err(Error::malformed(format!("a watch event of type {other:?}"))),
            };
            if !reached.is_empty() {
                *version = reached;
            }
        }
        Ok(())
    }
}

/// An object that cannot be read is left out, so that it does not hold up the others.
fn decode<T: Object>(encoding: Encoding, bytes: Bytes) -> Result<(Update, String), Error> {
    match encoding.decode::<T>(bytes.clone()) {
        Ok(object) => {
            let version = object.meta().map(|meta| meta.resource_version.clone());
            Ok((object.into_update(), version.unwrap_or_default()))
        }
        Err(error) => {
            let (event, version) = deletion::<T>(encoding, bytes)?;
            if let Event::Deleted(resource, name) = &event.event {
                tracing::warn!("ignoring {name} among the {}: {error}", resource.plural());
            }
            Ok((event, version))
        }
    }
}

fn deletion<T: Object>(encoding: Encoding, bytes: Bytes) -> Result<(Update, String), Error> {
    let meta = encoding.decode::<Identity>(bytes)?.metadata.unwrap_or_default();
    Ok((Event::Deleted(T::RESOURCE, meta.key()).into(), meta.resource_version))
}

fn refusal(Status { message, code }: Status) -> Error {
    let code = u16::try_from(code).ok().and_then(|code| StatusCode::from_u16(code).ok());
    let code = code.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    Error::Refused { code, message, retry_after: None }
}
