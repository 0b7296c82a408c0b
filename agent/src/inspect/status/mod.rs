//! Whether weir is well on this node.

mod agent;
mod drops;
mod hooks;
mod judge;
mod neighbours;
mod offload;
mod stalls;
#[cfg(test)]
pub(crate) mod tests;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use bytemuck::Pod;
use serde::Serialize;
use weir_abi::{Config, Counter, LAYOUT_VERSION, Reason, Runtime, names, tick};

pub use agent::{Agent, Gauges};
pub use hooks::{Device, Hooks, Sockets};

pub(crate) use self::drops::ServiceDrops;
pub(crate) use self::offload::Offload;
use super::backends::{self, Failing};
use super::stack::{self, Stack};
use super::{Finding, routes, sysctl};
use crate::config::SocketMode;
use crate::dataplane::{Access, Map, Maps, agent_state, flag_for, now};
use crate::host::{Snapshot, netns_cookie, plain};
use crate::http;
use crate::node_config::socket_lb_of;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts of the JSON")]
pub struct Status {
    /// No finding is an error.
    pub healthy: bool,
    /// The gravest first.
    pub findings: Vec<Finding>,
    pub agent: Agent,
    pub layout_version: u32,
    /// Since the maps were last known to match the cluster; `None` for never.
    pub sync_age_seconds: Option<u64>,
    pub draining: bool,
    pub node_eligible: bool,
    pub tracing: bool,
    pub settings: Settings,
    /// `None` outside the node's network namespace.
    pub hooks: Option<Hooks>,
    pub maps: Vec<MapUse>,
    /// By path.
    pub forwarded: Vec<Count>,
    /// By reason.
    pub dropped: Vec<Count>,
    pub flow_events: Vec<Count>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub forward: &'static str,
    pub socket_lb: &'static str,
    pub masquerade_all: bool,
    pub snat_ports: [u16; 2],
}

#[derive(Debug, Serialize)]
pub struct MapUse {
    pub name: &'static str,
    pub entries: usize,
    pub capacity: usize,
    pub flag: Option<&'static str>,
    /// Whether it makes room by itself, so that being full is no fault.
    pub evicts: bool,
}

impl MapUse {
    pub fn percent(&self) -> usize {
        self.entries * 100 / self.capacity.max(1)
    }
}

#[derive(Debug, Serialize)]
pub struct Count {
    /// The nearest of layout 1; `name` is exact.
    #[serde(skip)]
    pub counter: Counter,
    pub name: &'static str,
    /// Since the maps were made.
    pub total: u64,
    /// While the command was sampling.
    pub recent: u64,
}

/// What `weir status` prints. [`Status`] is public, so it cannot gain a field.
#[derive(Debug, Serialize)]
pub(crate) struct Report {
    /// `None` if no agent has run yet.
    pub node: Option<String>,
    #[serde(flatten)]
    pub status: Status,
    pub stack: Stack,
    pub offload: Offload,
    /// Those that fail, or have just returned.
    pub backends: Vec<Failing>,
    #[serde(rename = "droppedByService")]
    pub drops: Vec<ServiceDrops>,
}

/// The facts that a status has no field for.
#[derive(Default)]
struct Circumstances {
    drain_has_begun: bool,
    /// On the metrics port.
    kube_proxy_answers: bool,
    /// The reasons for which a finding names a Service.
    named_drops: Vec<Reason>,
}

/// Watches the counters for `sample`, to tell present faults from past ones.
pub fn read(pin_dir: &Path, metrics: Option<SocketAddr>, sample: Duration) -> Result<Status> {
    report(pin_dir, metrics, sample).map(|report| report.status)
}

pub(crate) fn report(
    pin_dir: &Path,
    metrics: Option<SocketAddr>,
    sample: Duration,
) -> Result<Report> {
    const UNREADABLE: &str = "cannot read the maps";
    let maps = Maps::open(pin_dir, Access::ReadOnly)?;
    let before = maps.reasons().context(UNREADABLE)?;
    let first_look = Snapshot::read().context("cannot read the node's devices")?;
    // Read before the pause, in which the agent catches up with a change.
    let verdict = plain::read(&first_look);
    thread::sleep(sample);
    let counts = |wanted: fn(Reason) -> bool| {
        let count = |&(counter, before): &(Reason, u64)| {
            let total = maps.total(counter).context(UNREADABLE)?;
            Ok(Count {
                counter: counter.into(),
                name: counter.name(),
                total,
                recent: total.saturating_sub(before),
            })
        };
        before.iter().filter(|(counter, _)| wanted(*counter)).map(count).collect::<Result<_>>()
    };

    let config = maps.config.only().context(UNREADABLE)?;
    let runtime = maps.runtime.only().context(UNREADABLE)?;
    let now = now();
    let age = |then| (then != 0).then(|| tick::to_duration(tick::since(then, now)).as_secs());
    let is_on_node = config.host_netns == 0 || netns_cookie().ok() == Some(config.host_netns);
    let verdict = if is_on_node { verdict } else { plain::Verdict::default() };
    let stack = Stack::new(config.families.map(|family| family.stack_use()), &verdict);
    let offload = Offload::read(&maps, &config, &verdict, is_on_node.then_some(&first_look));
    let offload = offload.context(UNREADABLE)?;
    let mut findings = Vec::from_iter(offload.finding());
    let state = agent_state::read(pin_dir)?;
    let agent = Agent::new(age(runtime.heartbeat), &state);
    let backends = backends::read(pin_dir, &maps)?;
    let drops = drops::read(pin_dir, &maps)?;
    let is_named = |service: &str, ip| backends.iter().any(|one| one.warns_of(service, ip));
    findings.extend(backends::findings(&backends));
    findings.extend(drops::findings(&drops));
    if agent.running {
        findings.extend(stalls::findings(pin_dir, &maps, is_named)?);
    }
    if is_on_node {
        findings.extend(routes::findings(&maps, is_named)?);
        findings.extend(sysctl::conntrack_use());
        findings.extend(sysctl::forwarding(&first_look));
        findings.extend(stack.findings(&verdict));
        findings.extend(stack::conntrack_findings(&verdict));
    }
    let mut status = Status {
        healthy: true,
        findings,
        agent,
        layout_version: LAYOUT_VERSION,
        sync_age_seconds: age(runtime.synced),
        draining: runtime.draining != 0,
        node_eligible: runtime.node_ineligible == 0,
        tracing: is_tracing(&runtime, now),
        settings: Settings::from(&config),
        forwarded: counts(Reason::is_forward)?,
        dropped: counts(Reason::is_failure)?,
        flow_events: counts(|counter| !counter.is_forward() && !counter.is_failure())?,
        hooks: is_on_node.then(|| Hooks::read(pin_dir, &maps, &first_look)).transpose()?,
        maps: map_use(&maps).context(UNREADABLE)?,
    };
    if let Some(hooks) = &mut status.hooks {
        status.findings.extend(neighbours::findings(pin_dir, hooks)?);
    }
    status.judge(&Circumstances {
        drain_has_begun: runtime.ports_released != 0,
        kube_proxy_answers: is_on_node
            && state.unbound_ports > 0
            && metrics.and_then(http::kube_proxys_metrics).is_some(),
        named_drops: drops.iter().filter(|it| it.is_worth_telling()).map(|it| it.reason).collect(),
    });
    Ok(Report { node: agent_state::node(&state), status, stack, offload, backends, drops })
}

fn is_tracing(runtime: &Runtime, now: u32) -> bool {
    runtime.trace_until != 0 && tick::since(runtime.trace_until, now) == 0
}

impl From<&Config> for Settings {
    fn from(config: &Config) -> Self {
        let first = config.snat_first_port;
        Self {
            forward: if config.forward_direct == 0 { "stack" } else { "direct" },
            socket_lb: match socket_lb_of(config) {
                SocketMode::Host => "host",
                SocketMode::All => "all",
                SocketMode::Off => "off",
            },
            masquerade_all: config.masquerade_all != 0,
            snat_ports: [first, first.saturating_add(config.snat_port_count.saturating_sub(1))],
        }
    }
}

fn map_use(maps: &Maps) -> io::Result<Vec<MapUse>> {
    fn of<K: Pod, V: Pod>(
        name: &'static str,
        map: &Map<K, V>,
        counts: impl Fn(&V) -> bool,
    ) -> io::Result<MapUse> {
        let mut entries = 0;
        for entry in map.entries() {
            entries += usize::from(counts(&entry?.1));
        }
        let evicts = matches!(name, names::PENDING | names::SOCKETS);
        Ok(MapUse {
            name,
            entries,
            capacity: map.capacity() as usize,
            flag: flag_for(name),
            evicts,
        })
    }
    Ok(vec![
        of(names::SERVICES, &maps.services, |_| true)?,
        of(names::FRONTENDS, &maps.frontends, |_| true)?,
        of(names::BACKENDS, &maps.backends, |_| true)?,
        of(names::MEMBERS, &maps.members, |_| true)?,
        of(names::RANGES, &maps.ranges, |_| true)?,
        of(names::FLOWS, &maps.flows, |_| true)?,
        // The part of the flow table that a new flow may take.
        of(names::PENDING, &maps.flows, |flow| !flow.is_confirmed())?,
        of(names::AFFINITY, &maps.affinity, |_| true)?,
        of(names::SOCKETS, &maps.sockets, |_| true)?,
    ])
}
