//! The cluster at one moment, for the commands.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::manifests::Manifests;
use super::reflector::is_optional;
use super::request::{Freshness, Objects, Query};
use super::wire::{self, Object};
use super::{Client, Error};
use crate::model::{Event, Model, Policy, Resource};

/// Someone is waiting at a terminal.
const PATIENCE: Duration = Duration::from_secs(20);

/// The API server's latest state. Unlike the agent's, it has other proxies' Services too.
pub async fn snapshot(client: &Client, policy: Policy) -> Result<Model> {
    let served = |resource| Query::served(resource, &policy.node_name);
    let mut model = Model::new(policy.clone());
    list::<wire::Node>(client, &served(Resource::Node), &mut model).await?;
    list::<wire::Service>(client, &Query::all_services(), &mut model).await?;
    list::<wire::Slice>(client, &served(Resource::Slices), &mut model).await?;
    list::<wire::ServiceCidr>(client, &served(Resource::ServiceCidrs), &mut model).await?;
    Ok(model)
}

pub fn snapshot_of_manifests(path: &Path, policy: Policy) -> Result<Model> {
    let (_, events) = Manifests::load(path, &policy.node_name)?;
    let mut model = Model::new(policy);
    for event in events {
        model.update(event);
    }
    Ok(model)
}

async fn list<T: Object>(client: &Client, query: &Query, model: &mut Model) -> Result<()> {
    let result: Result<_, Error> = async {
        let mut list = Objects::<T>::list(client, query, &Freshness::Latest, PATIENCE).await?;
        while list.receive().await? {
            for event in list.take_items()? {
                model.update(event);
            }
        }
        list.finish_list().map(drop)
    }
    .await;
    if !result.as_ref().is_err_and(|error| is_optional(T::RESOURCE, error)) {
        result.with_context(|| {
            format!("cannot list {} at {}", T::RESOURCE.plural(), client.host())
        })?;
    }
    model.apply(Event::ListFinished(T::RESOURCE));
    Ok(())
}
