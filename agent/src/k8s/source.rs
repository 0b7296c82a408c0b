use std::path::Path;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::manifests::{self, Manifests};
use super::reflector::{Reflector, Timing};
use super::wire::{self, Object};
use super::{Client, Status};
use crate::model::{Event, Mode, Policy, Update};

/// Batches in flight. A full queue holds the API server back through TCP.
const QUEUE: usize = 32;

/// The cluster's history, from an API server or from files. Its tasks run on the current Tokio
/// runtime, and end when it is dropped.
pub struct Source {
    events: mpsc::Receiver<Vec<Update>>,
    status: Status,
    tasks: JoinSet<()>,
}

impl Source {
    pub fn watch(client: &Client, policy: &Policy) -> Self {
        Self::watch_with(client, policy, Timing::default())
    }

    pub(super) fn watch_with(client: &Client, policy: &Policy, timing: Timing) -> Self {
        let (sender, mut source) = Self::new();
        let node = &policy.node_name;
        source.reflect::<wire::Node>(client, node, timing, &sender);
        source.reflect::<wire::Service>(client, node, timing, &sender);
        source.reflect::<wire::Slice>(client, node, timing, &sender);
        if policy.mode == Mode::Nftables {
            source.reflect::<wire::ServiceCidr>(client, node, timing, &sender);
        }
        source
    }

    /// Fails if a file cannot be read now. One that breaks later keeps its last good objects.
    pub fn manifests(path: &Path, policy: &Policy) -> anyhow::Result<Self> {
        let (sender, mut source) = Self::new();
        let writers = manifests::Writers::new(path);
        let (files, events) = Manifests::load(path, &policy.node_name)?;
        sender.try_send(events)?;
        source.tasks.spawn(manifests::follow(files, writers, sender, source.status.clone()));
        Ok(source)
    }

    /// All that has happened since the last call, waiting until something has. Cancel-safe.
    pub async fn next(&mut self) -> Vec<Event> {
        self.next_updates().await.into_iter().map(|update| update.event).collect()
    }

    pub(crate) async fn next_updates(&mut self) -> Vec<Update> {
        let mut events = tokio::select! {
            biased;
            Some(events) = self.events.recv() => events,
            // The tasks end only by a panic. Going on without one would hide every later change.
            Some(Err(error)) = self.tasks.join_next() => std::panic::resume_unwind(error.into_panic()),
        };
        for _ in 0..self.events.len() {
            events.extend(self.events.try_recv().into_iter().flatten());
        }
        events
    }

    pub fn status(&self) -> Status {
        self.status.clone()
    }

    fn new() -> (mpsc::Sender<Vec<Update>>, Self) {
        let (sender, events) = mpsc::channel(QUEUE);
        (sender, Self { events, status: Status::default(), tasks: JoinSet::new() })
    }

    fn reflect<T: Object>(
        &mut self,
        client: &Client,
        node_name: &str,
        timing: Timing,
        sender: &mpsc::Sender<Vec<Update>>,
    ) {
        self.tasks
            .spawn(Reflector::<T>::new(client, node_name, timing, sender, &self.status).run());
    }
}
