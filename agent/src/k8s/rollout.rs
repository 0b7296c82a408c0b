//! How far a DaemonSet's pods have come.

use std::time::Duration;

use http::StatusCode;
use serde::Deserialize;

use super::{Client, Error};
use crate::config::ApiSettings;

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Rollout {
    client: Client,
    path: String,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    #[serde(default)]
    observed_generation: u64,
    #[serde(rename = "desiredNumberScheduled")]
    pub nodes: u32,
    #[serde(rename = "numberReady")]
    pub ready: u32,
}

impl Progress {
    /// Until its controller has seen it, a DaemonSet wants no pods.
    pub fn is_complete(self) -> bool {
        self.observed_generation > 0 && self.ready >= self.nodes
    }
}

impl Rollout {
    pub fn new(settings: &ApiSettings, namespace: &str, name: &str) -> anyhow::Result<Self> {
        Ok(Self {
            client: Client::new(&ApiSettings { protobuf: false, ..settings.clone() }, None)?,
            path: format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}"),
        })
    }

    pub(crate) async fn exists(&self) -> Result<bool, Error> {
        match self.client.get(&self.path, PATIENCE).await {
            Err(error) if error.code() == Some(StatusCode::NOT_FOUND) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    pub async fn progress(&self) -> anyhow::Result<Progress> {
        #[derive(Deserialize)]
        struct DaemonSet {
            status: Progress,
        }

        let mut response = self.client.get(&self.path, PATIENCE).await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
        }
        Ok(serde_json::from_slice::<DaemonSet>(&body)?.status)
    }
}
