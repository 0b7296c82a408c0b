//! Draws the findings from a status's facts.

use weir_abi::Reason;

use super::drops::is_routine;
use super::{Circumstances, Count, Device, Gauges, Hooks, MapUse, Status};
use crate::inspect::{Finding, Level};
use crate::units::{age, list, plural};

/// The agent notes every second or so that the maps are current.
const SYNC_PATIENCE: u64 = 10;
const CROWDED_PERCENT: usize = 90;
const READ_THE_LOG: &str = "The agent's log says why.";

impl Status {
    pub(super) fn judge(&mut self, circumstances: &Circumstances) {
        let mut findings = std::mem::take(&mut self.findings);
        findings.retain(|finding| finding.level != Level::Ok);
        findings.extend(self.liveness());
        findings.extend(self.agent.reports.iter().flat_map(|it| reported(it, circumstances)));
        findings.extend(self.modes(circumstances));
        match &self.hooks {
            // Nothing is hooked before the first sync, which has a finding of its own.
            Some(_) if self.agent.heartbeat_age_seconds.is_none() => {}
            Some(hooks) => findings.extend(missing_hooks(hooks, self.agent.running)),
            None => findings.push(
                Level::Unknown
                    .of("hooks", "Outside the node's network namespace, hooks cannot be checked.")
                    .remedy("Run this on the node, or in a pod with hostNetwork."),
            ),
        }
        findings.extend(self.maps.iter().filter_map(crowding));
        let counts = self.dropped.iter().chain(&self.flow_events);
        findings.extend(counts.filter_map(|count| trouble(count, &circumstances.named_drops)));
        findings.sort_by_key(|finding| finding.level);
        self.healthy = !findings.iter().any(Finding::is_error);
        self.findings = findings;
    }

    fn liveness(&self) -> Option<Finding> {
        let (Some(silence), Some(since)) =
            (self.agent.heartbeat_age_seconds, self.sync_age_seconds)
        else {
            let message = "No agent has brought the maps into line with the cluster yet.";
            return Some(Level::Error.of("sync", message).remedy(
                "The agent's log says why; most often it cannot reach the API server, whose own \
                 address it needs.",
            ));
        };
        if !self.agent.running {
            let message = format!(
                "The agent has been down for {}. Services work as they last were, but no change \
                 is applied and no flow expires.",
                age(silence)
            );
            let remedy = "Start it; if it crashes, `kubectl logs --previous` on its pod says why.";
            return Some(Level::Error.of("agent", message).remedy(remedy));
        }
        // A running agent's reports name the cause.
        let explained = |it: &Gauges| it.stale_seconds > 0 || it.unprogrammed_services > 0;
        if since >= SYNC_PATIENCE && !self.agent.reports.as_ref().is_some_and(explained) {
            let message = format!("The maps were last known to be current {} ago.", age(since));
            let remedy = "The agent's log says why, and `weir verify` lists what differs.";
            return Some(Level::Error.of("sync", message).remedy(remedy));
        }
        None
    }

    fn modes(&self, circumstances: &Circumstances) -> impl Iterator<Item = Finding> {
        let draining = (self.draining || circumstances.drain_has_begun).then(|| {
            let message = if self.draining {
                "weir is draining: new flows are left to kube-proxy."
            } else {
                "weir is draining: it has left its ports to kube-proxy, and waits for that to sync."
            };
            Level::Warning
                .of("draining", message)
                .remedy("`weir cleanup --cancel-drain` ends the drain.")
        });
        let leaving = (!self.node_eligible).then(|| {
            Level::Warning
                .of("node", "The Node is unknown or being removed, so /healthz fails.")
                .remedy("If it is to stay, compare --hostname-override with `kubectl get nodes`.")
        });
        draining.into_iter().chain(leaving)
    }
}

fn reported(gauges: &Gauges, circumstances: &Circumstances) -> impl Iterator<Item = Finding> {
    let stale = (gauges.stale_seconds > 0).then(|| {
        let level =
            if gauges.stale_seconds < SYNC_PATIENCE { Level::Warning } else { Level::Error };
        let message = format!(
            "The agent has had no word of the cluster for {}, and serves the last state it saw.",
            age(gauges.stale_seconds)
        );
        level.of("source", message).remedy("Its log names the request or the manifest that fails.")
    });
    let unprogrammed = (gauges.unprogrammed_services > 0).then(|| {
        let services = plural(gauges.unprogrammed_services, "Service");
        Level::Error
            .of("unprogrammed", format!("The latest change to {services} could not be written."))
            .remedy("`weir verify` names them; their Events and the log name the flag to raise.")
    });
    let claims = (gauges.lost_claims > 0).then(|| {
        let claims = plural(gauges.lost_claims, "claim");
        Level::Warning
            .of("claims", format!("Services ask for the same address and port: {claims} lost."))
            .remedy("`weir explain IP:PORT` names the winner; the loser has an Event.")
    });
    let ports = (gauges.unbound_ports > 0).then(|| {
        let ports = plural(gauges.unbound_ports, "health or metrics port");
        if circumstances.kube_proxy_answers {
            let message = format!("kube-proxy runs too, and the agent waits for {ports}.");
            let remedy = "--extra-metrics-bind-address serves weir's metrics meanwhile.";
            return Level::Note.of("ports", message).remedy(remedy);
        }
        Level::Warning
            .of("ports", format!("The agent cannot listen on {ports}."))
            .remedy("Its log names them, and `ss -ltnp` their holder.")
    });
    // Only the agent knows where `--xdp` asks for a program that was never attached.
    let devices = (gauges.refusing_devices > 0).then(|| {
        let devices = plural(gauges.refusing_devices, "device");
        Level::Warning
            .of("hooks", format!("The agent cannot attach a program on {devices}."))
            .remedy("Its log names them, and `weir preflight` the programs that are in the way.")
    });
    [stale, unprogrammed, claims, ports, devices].into_iter().flatten()
}

fn missing_hooks(hooks: &Hooks, agent_runs: bool) -> impl Iterator<Item = Finding> {
    let remedy = if agent_runs {
        format!("The agent puts a hook back by itself, unless it cannot. {READ_THE_LOG}")
    } else {
        "Start the agent, which attaches what is missing.".to_owned()
    };
    let about = |level: Level, lacks: &dyn Fn(&Device) -> bool, what: &str| {
        let lacking = hooks.devices.iter().filter(|it| !it.missing.is_empty() && lacks(it));
        let names: Vec<_> = lacking.map(|device| &device.name).collect();
        (!names.is_empty())
            .then(|| level.of("hooks", format!("{}: {what}.", list(names, 5))).remedy(&remedy))
    };
    let is_covered = |device: &Device| {
        device.is_pod_link() && !device.known && !agent_runs && hooks.sockets.expected > 0
    };
    let lacks_tc = |device: &Device| device.missing != ["xdp"];
    let sockets = (hooks.sockets.attached < hooks.sockets.expected).then(|| {
        let message = "Socket programs are detached, so the node's own connections may fail.";
        Level::Error.of("hooks", message).remedy(&remedy)
    });
    [
        sockets,
        about(
            Level::Error,
            &|device| lacks_tc(device) && !is_covered(device),
            "a tc hook is missing, so Service traffic there is not translated",
        ),
        about(Level::Warning, &|device| !lacks_tc(device), "XDP is detached, and tc does its work"),
        about(Level::Note, &is_covered, "new while the agent is down, so served in the socket"),
    ]
    .into_iter()
    .flatten()
}

fn crowding(map: &MapUse) -> Option<Finding> {
    let MapUse { name, entries, capacity, .. } = map;
    let level = match map.percent() {
        _ if map.evicts => return None,
        100.. => Level::Error,
        CROWDED_PERCENT.. => Level::Warning,
        _ => return None,
    };
    let message = format!("{name} is {}% full ({entries} of {capacity}).", map.percent());
    Some(level.of("maps", message).remedy(format!("Raise {}.", map.flag?)))
}

/// A counter that is rising now. It is an error if the fault is the node's, not a Service's or a
/// client's.
fn trouble(count: &Count, named: &[Reason]) -> Option<Finding> {
    let reason = *Reason::ALL.iter().find(|reason| reason.name() == count.name)?;
    let level = match reason {
        _ if count.recent == 0 => return None,
        Reason::NoRoute
        | Reason::NoSourceAddress
        | Reason::PortsExhausted
        | Reason::BackendMissing
        | Reason::FlowNotStored
        | Reason::Unencrypted
        | Reason::TunnelBlocked
        | Reason::RewriteFailed => Level::Error,
        Reason::FlowTableFull | Reason::AffinityFull | Reason::TunnelUnavailable => Level::Warning,
        _ if named.contains(&reason) => return None,
        _ if is_routine(reason) => Level::Note,
        _ if reason.is_failure() => Level::Warning,
        _ => return None,
    };
    let (name, meaning) = (count.name, reason.meaning());
    let message = format!("{} just now: {name}. {meaning}", plural(count.recent, "packet"));
    let finding = level.of("drops", message);
    Some(if reason.is_failure() {
        finding.remedy("`weir trace --drops` shows whose they are.")
    } else {
        finding
    })
}
