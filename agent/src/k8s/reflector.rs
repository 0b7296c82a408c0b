//! Keeps one resource listed and watched, through every kind of failure.

use std::marker::PhantomData;
use std::time::Duration;

use http::StatusCode;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::client::Client;
use super::error::Error;
use super::request::{Freshness, Objects, Query};
use super::status::Status;
use super::wire::Object;
use crate::model::{Event, Resource, Update};

#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// Pauses double from the first to the longest, and each is stretched at random to up to twice.
    pub first_pause: Duration,
    pub longest_pause: Duration,
    /// A response with nothing to say for this long is given up. Bookmarks come every minute.
    pub patience: Duration,
    /// A watch that lasted this long worked, however it ended.
    pub steady: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            first_pause: Duration::from_millis(400),
            longest_pause: Duration::from_secs(15),
            patience: Duration::from_secs(90),
            steady: Duration::from_secs(10),
        }
    }
}

impl Timing {
    /// The pause after `failures` earlier failures in a row.
    pub fn pause(&self, failures: u32, asked: Option<Duration>) -> Duration {
        let doubled = self.first_pause.saturating_mul(2_u32.saturating_pow(failures));
        let asked = asked.unwrap_or_default().min(Duration::from_mins(5));
        doubled.min(self.longest_pause).max(asked).mul_f64(1.0 + fastrand::f64())
    }
}

enum Step {
    List(Freshness),
    Watch(String),
}

pub(super) struct Reflector<T> {
    client: Client,
    query: Query,
    timing: Timing,
    events: mpsc::Sender<Vec<Update>>,
    status: Status,
    listed: bool,
    failures: u32,
    object: PhantomData<T>,
}

impl<T: Object> Reflector<T> {
    pub fn new(
        client: &Client,
        node_name: &str,
        timing: Timing,
        events: &mpsc::Sender<Vec<Update>>,
        status: &Status,
    ) -> Self {
        status.start(T::RESOURCE);
        Self {
            client: client.clone(),
            query: Query::served(T::RESOURCE, node_name),
            timing,
            events: events.clone(),
            status: status.clone(),
            listed: false,
            failures: 0,
            object: PhantomData,
        }
    }

    pub async fn run(mut self) {
        let mut step = Step::List(Freshness::Any);
        loop {
            step = match step {
                Step::List(freshness) => self.list_step(freshness).await,
                Step::Watch(version) => self.watch_step(version).await,
            };
        }
    }

    async fn list_step(&mut self, freshness: Freshness) -> Step {
        let error = match self.list(&freshness).await {
            Ok(version) => return Step::Watch(version),
            Err(error) => error,
        };
        if !self.listed && is_optional(T::RESOURCE, &error) {
            self.do_without(&error).await;
        } else {
            self.fail("list", &error).await;
        }
        let unreachable =
            matches!(freshness, Freshness::NotOlderThan(_)) && is_out_of_range(&error);
        Step::List(if unreachable { Freshness::Latest } else { freshness })
    }

    async fn list(&mut self, freshness: &Freshness) -> Result<String, Error> {
        let patience = self.timing.patience;
        let mut list = Objects::<T>::list(&self.client, &self.query, freshness, patience).await?;
        self.send(vec![Event::ListStarted(T::RESOURCE).into()]).await;
        while list.receive().await? {
            self.send(list.take_items()?).await;
        }
        let version = list.finish_list()?;
        self.listed = true;
        self.status.succeed(T::RESOURCE);
        self.send(vec![Event::ListFinished(T::RESOURCE).into()]).await;
        Ok(version)
    }

    async fn watch_step(&mut self, mut version: String) -> Step {
        let mut opened = None;
        let result = self.watch(&mut version, &mut opened).await;
        let steady = opened.is_some_and(|opened| opened.elapsed() >= self.timing.steady);
        if steady {
            self.failures = 0;
        }
        match result {
            Ok(()) if steady => {}
            Ok(()) => self.pause(None).await,
            // The connection may be dead or the resource quiet; a new watch tells which.
            Err(Error::Silent(silence)) if opened.is_some() => {
                self.status.doubt(T::RESOURCE, silence);
            }
            Err(error) => {
                self.fail("watch", &error).await;
                let from_stream = opened.is_some() && !matches!(error, Error::Transport(_));
                let throttled = error.code() == Some(StatusCode::TOO_MANY_REQUESTS);
                if is_out_of_range(&error) || (from_stream && !throttled) {
                    return Step::List(Freshness::NotOlderThan(version));
                }
            }
        }
        Step::Watch(version)
    }

    async fn watch(&self, version: &mut String, opened: &mut Option<Instant>) -> Result<(), Error> {
        let patience = self.timing.patience.mul_f64(1.0 + fastrand::f64() / 3.0);
        let mut watch = Objects::<T>::watch(&self.client, &self.query, version, patience).await?;
        *opened = Some(Instant::now());
        self.status.succeed(T::RESOURCE);
        while watch.receive().await? {
            let mut events = Vec::new();
            let result = watch.take_changes(&mut events, version);
            self.send(events).await;
            result?;
        }
        Ok(())
    }

    async fn send(&self, events: Vec<Update>) {
        if !events.is_empty() {
            // The receiver goes only together with this task.
            let _ = self.events.send(events).await;
        }
    }

    async fn fail(&mut self, verb: &str, error: &Error) {
        let (resource, host) = (T::RESOURCE.plural(), self.client.host());
        let message = format!("cannot {verb} {resource} at {host}: {error}");
        if error.code() == Some(StatusCode::GONE) {
            tracing::info!("the watch of {resource} has expired; listing them again");
        } else {
            tracing::warn!("{message}");
        }
        self.status.fail(T::RESOURCE, message);
        self.pause(error.retry_after()).await;
    }

    async fn pause(&mut self, asked: Option<Duration>) {
        sleep(self.timing.pause(self.failures, asked)).await;
        self.failures = self.failures.saturating_add(1);
    }

    /// Counts the resource as empty, and looks again now and then: the cluster may be upgraded.
    async fn do_without(&mut self, error: &Error) {
        if self.status.succeed(T::RESOURCE) {
            tracing::info!("doing without {}: {error}", T::RESOURCE.plural());
            self.send(vec![Event::ListFinished(T::RESOURCE).into()]).await;
        }
        // The first looks come soon, in case the role was only being set up.
        let slow = Timing { longest_pause: self.timing.longest_pause * 20, ..self.timing };
        sleep(slow.pause(self.failures, None)).await;
        self.failures = self.failures.saturating_add(1);
    }
}

/// Clusters before 1.33 have no ServiceCIDRs, and their roles do not allow them.
pub(super) fn is_optional(resource: Resource, error: &Error) -> bool {
    resource == Resource::ServiceCidrs
        && matches!(error.code(), Some(StatusCode::NOT_FOUND | StatusCode::FORBIDDEN))
}

/// The resource version has expired, or lies ahead of a server that was restored from a backup.
fn is_out_of_range(error: &Error) -> bool {
    matches!(error.code(), Some(StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT))
}
