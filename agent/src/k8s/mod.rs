//! Reads the cluster, from an API server or from manifests, as a stream of the model's events.

mod client;
mod credentials;
mod error;
mod framing;
mod keepalive;
mod manifests;
mod proxy;
mod recorder;
mod reflector;
mod request;
mod rollout;
mod snapshot;
mod source;
mod status;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

pub use client::{Client, Observer};
pub use error::Error;
#[cfg(test)]
pub(crate) use manifests::parse::parse as parse_updates;
pub use recorder::{Recorder, Severity};
pub use rollout::Rollout;
pub use snapshot::{snapshot, snapshot_of_manifests};
pub use source::Source;
pub use status::Status;

#[cfg(test)]
pub(crate) fn parse_manifest(text: &str) -> Result<Vec<crate::model::Event>, String> {
    Ok(parse_updates(text)?.into_iter().map(|update| update.event).collect())
}
