//! Carries the state of the agent's parts into its metrics, and into `weir_agent` for `weir status`.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use weir_abi::diagnosis::AgentState;
use weir_abi::{family, names};

use super::faults::Faults;
use crate::config::{Additions, Settings};
use crate::conntrack::GcStats;
use crate::dataplane::{Dataplane, KernelServiceMaps, Map, agent_state};
use crate::failover::{Change, Turn};
use crate::host::Role;
use crate::metrics::{Metrics, Reading, ServiceTraffic};
use crate::model::ServiceKey;
use crate::node::Status;
use crate::plan::{Planner, Report, ServiceMaps, table};

/// Each traffic slot, with the ID of its Service.
type TrafficSlots = Mutex<Arc<[(u16, u64)]>>;

pub(super) struct Telemetry {
    pub metrics: Arc<Metrics>,
    dataplane: Arc<Dataplane>,
    traffic_slots: Arc<TrafficSlots>,
    faults: Arc<Mutex<Faults>>,
    faults_read: Instant,
    state_map: Map<u32, AgentState>,
    state: Box<AgentState>,
    /// The last readings of counts that only rise.
    gc: GcStats,
    hook_repairs: u64,
}

impl Telemetry {
    pub fn new(
        metrics: Arc<Metrics>,
        dataplane: Arc<Dataplane>,
        settings: &Settings,
        additions: &Additions,
    ) -> anyhow::Result<Self> {
        let traffic_slots = Arc::<TrafficSlots>::default();
        let services = dataplane.maps().services.clone();
        let faults =
            Faults::new(dataplane.lasting(names::FAULTS)?, services, settings.service_metrics);
        let faults = Arc::new(Mutex::new(faults));
        let (maps, slots, scraped) = (dataplane.clone(), traffic_slots.clone(), faults.clone());
        metrics.read_with(move || {
            let slots = slots.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let faults = scraped.lock().unwrap_or_else(PoisonError::into_inner).read()?;
            Ok(Reading { faults, ..read_kernel(&maps, &slots)? })
        });
        let state = Box::new(agent_state::new(&settings.node_name, &additions.command_line));
        let state_map = dataplane.lasting(names::AGENT)?;
        state_map.put(&0, &*state).context("cannot write weir_agent")?;
        Ok(Self {
            metrics,
            dataplane,
            traffic_slots,
            faults,
            faults_read: Instant::now(),
            state_map,
            state,
            gc: GcStats::default(),
            hook_repairs: 0,
        })
    }

    /// Comes after the samples, whose gauges it copies.
    pub fn publish(&mut self, staleness: Duration) -> io::Result<()> {
        let (metrics, state) = (&self.metrics, &mut self.state);
        state.stale_seconds = staleness.as_secs();
        state.unprogrammed_services = metrics.unprogrammed_services.get().unsigned_abs();
        state.lost_claims = metrics.lost_claims.get().unsigned_abs();
        state.unbound_ports = metrics.unbound_ports.get().unsigned_abs();
        state.refusing_devices = metrics.refusing_devices.get().unsigned_abs();
        self.state_map.put(&0, state)?;
        // A reading removes what deleted Services have left, and nobody may be scraping.
        if self.faults_read.elapsed() >= Duration::from_mins(5)
            && let Ok(mut faults) = self.faults.try_lock()
        {
            self.faults_read = Instant::now();
            faults.read()?;
        }
        Ok(())
    }

    pub fn report(&self, report: &Report) {
        report.failed_writes.iter().for_each(|map| self.metrics.write_failed(map));
        for (_, entries) in &report.repairs {
            self.metrics.repaired("map", *entries as u64);
        }
    }

    pub fn count_turn(&self, change: &Change) {
        match change.turn {
            Turn::Ejected => self.metrics.backend_ejected(change.record.failure()),
            Turn::Returned => self.metrics.backend_returned(),
        }
    }

    pub fn nothing_pending(&self) {
        self.metrics.service_changes_pending.set(0);
        self.metrics.endpoint_changes_pending.set(0);
    }

    pub fn sample_cluster(&self, staleness: Duration, lost_claims: usize) {
        let since = Instant::now().checked_sub(staleness).filter(|_| !staleness.is_zero());
        self.metrics.set_stale_since(since);
        self.metrics.lost_claims.set(gauge(lost_claims));
    }

    pub fn sample_planner(&self, planner: &mut Planner<KernelServiceMaps>) {
        self.metrics.services.set(gauge(planner.served()));
        self.metrics.unprogrammed_services.set(gauge(planner.obstructed()));
        for it in planner.map_use() {
            self.metrics.set_map_use(it.map, it.entries as u64, it.capacity as u64);
        }
        for family in [family::IPV4, family::IPV6] {
            for external in [false, true] {
                let ports = planner.dropping().ports(family, external);
                self.metrics.set_no_local_endpoints(family, external, ports);
            }
        }
        if let Some(slots) = planner.take_traffic_slots() {
            *self.traffic_slots.lock().unwrap_or_else(PoisonError::into_inner) = slots.into();
        }
    }

    pub fn sample_gc(&mut self, stats: GcStats, affinities: u64) {
        let maps = self.dataplane.maps();
        let capacity = maps.flows.capacity().into();
        self.metrics.set_map_use(names::FLOWS, stats.entries(), capacity);
        self.metrics.set_map_use(names::PENDING, stats.pending, capacity);
        self.metrics.set_map_use(names::AFFINITY, affinities, maps.affinity.capacity().into());
        if stats.passes > self.gc.passes {
            self.metrics.collected_garbage(stats.last_pass, stats.expired - self.gc.expired);
            self.gc = stats;
        }
    }

    pub fn sample_hooks(&mut self, status: &Status) {
        let devices = || status.devices.iter();
        let with_role = |role| devices().filter(|device| device.role == role).count();
        self.metrics.set_hooks("uplink", with_role(Role::Uplink));
        self.metrics.set_hooks("pod_link", with_role(Role::PodLink));
        self.metrics.set_hooks("xdp", devices().filter(|device| device.xdp).count());
        let refusing = devices().filter(|device| !device.problems.is_empty()).count();
        self.metrics.refusing_devices.set(refusing.try_into().unwrap_or(i64::MAX));
        self.metrics.repaired("hook", status.repairs - self.hook_repairs);
        self.metrics.repaired("map", 0);
        self.hook_repairs = status.repairs;
    }
}

fn read_kernel(dataplane: &Dataplane, slots: &[(u16, u64)]) -> anyhow::Result<Reading> {
    let (maps, tables) = (dataplane.maps(), dataplane.service_maps());
    let mut services = Vec::with_capacity(slots.len());
    for (slot, id) in slots {
        if let Some(record) = tables.get::<table::Services>(id)? {
            let key = ServiceKey::of_record(&record);
            let (namespace, name) = (key.namespace().into(), key.name().into());
            services.push(ServiceTraffic { namespace, name, traffic: maps.traffic_of(*slot)? });
        }
    }
    Ok(Reading { counters: maps.reasons()?, services, faults: Vec::new() })
}

fn gauge(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
