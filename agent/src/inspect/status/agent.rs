//! Whether an agent runs, and what only a running one knows.

use serde::Serialize;
use weir_abi::diagnosis::AgentState;

/// The agent beats twice a second.
const LONGEST_SILENCE: u64 = 3;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Agent {
    pub running: bool,
    /// `None` if no agent has hooked the node yet.
    pub heartbeat_age_seconds: Option<u64>,
    /// `None` unless it runs.
    pub reports: Option<Gauges>,
}

#[derive(Debug, Default, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gauges {
    pub stale_seconds: u64,
    pub unprogrammed_services: u64,
    pub lost_claims: u64,
    pub unbound_ports: u64,
    pub refusing_devices: u64,
}

impl Agent {
    pub(super) fn new(heartbeat_age_seconds: Option<u64>, state: &AgentState) -> Self {
        let running = heartbeat_age_seconds.is_some_and(|age| age < LONGEST_SILENCE);
        let reports = running.then_some(Gauges {
            stale_seconds: state.stale_seconds,
            unprogrammed_services: state.unprogrammed_services,
            lost_claims: state.lost_claims,
            unbound_ports: state.unbound_ports,
            refusing_devices: state.refusing_devices,
        });
        Self { running, heartbeat_age_seconds, reports }
    }
}
