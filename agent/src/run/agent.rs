//! The loop that carries changes from the model to the maps.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval, sleep_until};
use tracing::{info, warn};

use super::cluster::Cluster;
use super::node::Node;
use super::notices::Notices;
use super::remembered::Remembered;
use super::telemetry::Telemetry;
use crate::config::{Additions, Settings};
use crate::conntrack::{GarbageCollector, Permits};
use crate::dataplane::{self, Dataplane, KernelServiceMaps};
use crate::failover::Failover;
use crate::http::Servers;
use crate::metrics::Metrics;
use crate::migrate::{self, StaleFlows};
use crate::model::{Mode, ServiceKey};
use crate::plan::{Planner, Report};
use crate::tunnel::Tunnel;

const TICK: Duration = Duration::from_secs(1);
const UNREADABLE: &str = "cannot read the Service maps";

#[derive(Clone, Copy, Eq, PartialEq)]
enum Phase {
    /// The maps stay as they were found, since absence from a partial list means nothing.
    Listing,
    FirstSync {
        since: Instant,
    },
    Following,
}

pub(super) struct Agent {
    phase: Phase,
    /// The Services whose health checks are answered from the last agent's maps.
    remembered_checks: Vec<u64>,
    cluster: Cluster,
    planner: Planner<KernelServiceMaps>,
    /// The Services whose changes the planner has yet to hear of, for the tunnel's sake.
    held: BTreeSet<ServiceKey>,
    tunnel: Tunnel,
    /// Whether a Service has begun to tunnel since conntrack's connections were last imported.
    needs_import: bool,
    failover: Failover,
    import: Option<JoinHandle<()>>,
    node: Node,
    dataplane: Arc<Dataplane>,
    gc: GarbageCollector,
    _permits: Permits,
    /// `None` until the first sync.
    stale_flows: Option<StaleFlows>,
    http: Servers,
    notices: Notices,
    telemetry: Telemetry,
}

impl Agent {
    /// Takes over from the last agent, if there was one, without waiting for the cluster.
    pub fn adopt(
        settings: Settings,
        additions: Additions,
        cluster: Cluster,
        dataplane: Arc<Dataplane>,
        remembered: Option<Remembered>,
        http: Servers,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Self> {
        let (slots, audit_period) = (settings.service_metrics, settings.sync_period);
        let telemetry = Telemetry::new(metrics, dataplane.clone(), &settings, &additions)?;
        http.serve_metrics_also_on(additions.extra_metrics_bind_address);
        let key_file = additions.tunnel_key_file.clone();
        let tunnel = Tunnel::adopt(&dataplane, key_file, cluster.model.policy())?;
        let node =
            Node::adopt(settings, additions, dataplane.clone(), remembered.as_ref(), http.clone())?;
        let planner = Planner::adopt(dataplane.service_maps(), slots, audit_period, Instant::now())
            .context(UNREADABLE)?;

        http.release_ports(dataplane.runtime().ports_released().load(Relaxed) != 0);
        http.open_ports()?;
        Ok(Self {
            phase: Phase::Listing,
            remembered_checks: remembered
                .into_iter()
                .flat_map(|it| it.checks)
                .map(|(id, _)| id)
                .collect(),
            gc: GarbageCollector::start(dataplane.clone())?,
            _permits: Permits::start(&dataplane)?,
            stale_flows: None,
            notices: Notices::new(cluster.recorder.clone()),
            telemetry,
            cluster,
            planner,
            held: BTreeSet::new(),
            tunnel,
            needs_import: false,
            failover: Failover::adopt(dataplane.clone())?,
            import: None,
            node,
            dataplane,
            http,
        })
    }

    /// Returns when a drain has ended.
    pub async fn serve(mut self) -> anyhow::Result<()> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.dataplane.runtime().draining().load(Relaxed) != migrate::RETIRED {
            self.take_changes()?;
            if self.phase != Phase::Listing {
                self.step()?;
            }
            let now = Instant::now();
            let due = (self.phase != Phase::Listing).then(|| self.planner.due(now));
            tokio::select! {
                biased;
                _ = ticks.tick() => self.tick(),
                outcome = self.node.follow_host() => outcome?,
                () = self.cluster.follow() => {}
                () = self.tunnel.advance() => {}
                () = self.failover.wait(), if self.phase == Phase::Following => self.look_at_backends(),
                () = wait_until(due, now) => {}
            }
        }
        Ok(())
    }

    /// Hands on what has changed in the model.
    fn take_changes(&mut self) -> anyhow::Result<()> {
        let model = &mut self.cluster.model;
        if let Some(addresses) = self.node.take_node_port_addresses() {
            model.set_node_port_addresses(addresses);
        }
        if mem::take(&mut self.cluster.node_changed) {
            self.node.follow(model)?;
        }
        if !model.is_complete() {
            return Ok(());
        }
        let now = Instant::now();
        if mem::take(&mut self.cluster.ranges_changed) {
            let guarded = model.policy().mode == Mode::Nftables;
            let ranges = if guarded { model.service_cidrs() } else { Vec::new() };
            self.planner.set_service_ranges(&ranges, now);
        }
        if model.has_dirty() {
            self.http.queued();
            let mut changed = model.take_dirty();
            for key in &changed {
                self.needs_import |= self.tunnel.follow(model, key, now);
            }
            self.held.append(&mut changed);
        }
        for key in self.held.extract_if(.., |key| !self.tunnel.holds(key)) {
            self.planner.changed(key, now);
        }
        if self.phase == Phase::Listing && self.held.is_empty() {
            self.tunnel.prune();
            self.planner.prune(now);
            self.phase = Phase::FirstSync { since: now };
        }
        Ok(())
    }

    fn step(&mut self) -> anyhow::Result<()> {
        let started = Instant::now();
        let had_changes = self.planner.oldest_waiting().is_some();
        let report = self.planner.step(&self.cluster.model, started).context(UNREADABLE)?;
        self.publish(&report);
        let waiting = self.planner.oldest_waiting();
        if had_changes {
            self.http.synced(waiting);
        }
        if waiting.is_none() {
            self.telemetry.nothing_pending();
        }
        match self.phase {
            Phase::FirstSync { since } if waiting.is_none_or(|oldest| oldest > since) => {
                self.finish_first_sync(since)?;
            }
            Phase::Following if !report.applied.is_empty() => {
                self.telemetry.metrics.sync_finished(started.elapsed(), false);
            }
            _ => {}
        }
        Ok(())
    }

    fn publish(&mut self, report: &Report) {
        if report.udp_backends_left {
            self.gc.close_stale_sockets();
            self.stale_flows.iter().for_each(StaleFlows::look);
        }
        for (id, record) in &report.health_checks {
            match record {
                Some(record) => self.http.set_service(*id, record),
                None => self.http.remove_service(*id),
            }
        }
        for key in &report.applied {
            self.cluster.applied(key);
        }
        self.notices.report(&self.cluster.model, report);
        self.telemetry.report(report);
    }

    fn finish_first_sync(&mut self, since: Instant) -> anyhow::Result<()> {
        self.telemetry.metrics.sync_finished(since.elapsed(), true);
        let first_start = self.dataplane.runtime().synced().load(Relaxed) == 0;
        if first_start {
            self.import_flows();
        }
        self.node.serve()?;
        // If the maps had to be made anew, the planner never knew the Services that have gone.
        for id in mem::take(&mut self.remembered_checks) {
            if self.planner.record(id).is_none() {
                self.http.remove_service(id);
            }
        }
        if first_start {
            // Those that began while the hooks were being attached.
            self.import_flows();
        }
        self.stale_flows = Some(StaleFlows::start(self.dataplane.maps().clone())?);
        self.phase = Phase::Following;
        self.tick();
        self.http.set_ready();
        self.notices.starting();
        info!(services = self.planner.served(), "serving");
        Ok(())
    }

    fn import_flows(&self) {
        match migrate::import_flows(&self.dataplane) {
            Ok(flows) => drop(self.telemetry.metrics.imported_flows.inc_by(flows)),
            Err(error) => warn!("cannot import conntrack's flows, so UDP flows may move: {error}"),
        }
    }

    /// A frontend that tunnels would seek their flows on other nodes. Conntrack may hold a million
    /// entries, so they are read on another thread.
    fn spare_the_stacks_connections(&mut self) {
        let is_written = self.held.is_empty() && self.planner.oldest_waiting().is_none();
        let is_free = self.import.as_ref().is_none_or(JoinHandle::is_finished);
        if self.phase == Phase::Following
            && is_written
            && is_free
            && mem::take(&mut self.needs_import)
        {
            let dataplane = self.dataplane.clone();
            self.import = Some(spawn_blocking(move || {
                if let Err(error) = migrate::import_connections(&dataplane) {
                    warn!("cannot import conntrack's connections, so idle ones may break: {error}");
                }
            }));
        }
    }

    fn look_at_backends(&mut self) {
        let (planner, model) = (&self.planner, &self.cluster.model);
        let service = |id| model.service(&ServiceKey::of_record(planner.record(id)?));
        let changes = self.failover.look(service).unwrap_or_else(|error| {
            warn!("cannot follow the backends' health: {error}");
            Vec::new()
        });
        for change in &changes {
            self.telemetry.count_turn(change);
            if let Some(view) = service(change.subject.service) {
                self.notices.backend_turned(view.service, change);
            }
        }
        self.telemetry.metrics.set_ejected_backends(self.failover.ejected());
    }

    fn tick(&mut self) {
        let runtime = self.dataplane.runtime();
        let is_draining = runtime.ports_released().load(Relaxed) != 0;
        self.http.release_ports(is_draining);
        self.telemetry.metrics.set_draining(is_draining);
        let staleness = self.cluster.source.status().staleness();
        let current = staleness.is_zero() && self.planner.obstructed() == 0;
        if self.phase == Phase::Following && current {
            runtime.synced().store(dataplane::now().max(1), Relaxed);
        }
        for failure in self.http.take_bind_failures() {
            self.notices.bind_failure(&self.cluster.model, &failure);
        }
        self.tunnel.refresh().unwrap_or_else(|error| warn!("{error:#}"));
        self.tunnel.obstacle().inspect(|obstacle| self.notices.tunnel_unusable(obstacle));
        self.telemetry.metrics.set_tunnel_nodes(self.tunnel.node_counts());
        self.spare_the_stacks_connections();
        self.notices.remind(&self.cluster.model);
        self.notices.shortages(self.dataplane.maps());
        self.telemetry.sample_cluster(staleness, self.notices.lost_claims());
        self.telemetry.sample_planner(&mut self.planner);
        self.telemetry.sample_gc(self.gc.stats(), self.gc.affinities());
        if let Some(status) = self.node.status() {
            self.telemetry.sample_hooks(&status);
        }
        if let Err(error) = self.telemetry.publish(staleness) {
            warn!("cannot update weir_agent and weir_faults: {error}");
        }
    }
}

/// Even when `due` has come, the watches get their turn first.
async fn wait_until(due: Option<Instant>, now: Instant) {
    match due {
        Some(due) if due <= now => tokio::task::yield_now().await,
        Some(due) => sleep_until(due.into()).await,
        None => std::future::pending().await,
    }
}
