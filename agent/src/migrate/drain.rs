//! Gives a node back to kube-proxy, through words in the pinned state that the agent follows.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use weir_abi::{Flow, FlowKey, Timeouts, flow_kind, state};

use super::kube_proxy;
use super::progress::{count_of, say, wait};
use crate::dataplane::{self, Access, Maps, PinDir, RuntimeWords};

/// In [`Runtime::draining`](weir_abi::Runtime::draining): the agent must let go of the node.
pub const RETIRED: u32 = 2;

/// How long the agent may take to let go.
const RETIREMENT: Duration = Duration::from_secs(30);

pub struct Drain<'a> {
    pub pin_dir: &'a Path,
    /// Where kube-proxy will answer.
    pub metrics_address: Option<SocketAddr>,
    pub timeout: Duration,
    /// Whether to go on even if kube-proxy never syncs.
    pub force: bool,
}

impl Drain<'_> {
    /// Returns once the node can do without weir, and no agent holds the pin directory.
    pub fn run(&self) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        if dataplane::pinned_hooks(self.pin_dir)?.is_empty() {
            return Ok(());
        }
        // The maps are opened for each look, since a restarted agent may replace them.
        let maps = || Maps::open(self.pin_dir, Access::ReadWrite);
        let words = || Ok::<_, anyhow::Error>(RuntimeWords::map(&maps()?)?);

        words()?.ports_released().store(1, SeqCst);
        say("Leaving the health and metrics ports to kube-proxy.");
        if let Some(awaited) = self.wait_for_kube_proxy(&maps()?, deadline)? {
            if !self.force {
                cancel_drain(self.pin_dir)?;
                bail!(
                    "gave up waiting for {awaited}, so weir serves on; --force removes it anyway"
                );
            }
            say(&format!("Gave up waiting for {awaited}."));
        }

        ensure!(words()?.ports_released().load(SeqCst) != 0, "the drain was cancelled");
        let _ = words()?.draining().try_update(SeqCst, SeqCst, |now| (now != RETIRED).then_some(1));
        say("weir takes no new flows.");
        let outlasting = wait(deadline, || {
            ensure!(words()?.draining().load(SeqCst) != 0, "the drain was cancelled");
            let open = open_flows(&maps()?)?;
            Ok((open != 0).then(|| count_of(open, "open flow")))
        })?;
        if let Some(flows) = outlasting {
            say(&format!("The timeout has passed; cutting {flows}."));
        }

        words()?.draining().store(RETIRED, SeqCst);
        let pins = PinDir::check(self.pin_dir)?;
        let held = || Ok(pins.try_lock()?.is_none().then(|| "the agent to let go".to_owned()));
        wait(Instant::now() + RETIREMENT, held).map(drop)
    }

    /// Returns what it was still waiting for at the deadline.
    fn wait_for_kube_proxy(&self, maps: &Maps, deadline: Instant) -> Result<Option<String>> {
        let Some(address) = self.metrics_address else {
            return Ok(Some(
                "kube-proxy, whose sync shows only on a --metrics-bind-address".into(),
            ));
        };
        let (mut families, mut check_ports) = (BTreeSet::new(), BTreeSet::new());
        for entry in maps.services.entries() {
            let (_, service) = entry?;
            families.extend((0..2).filter(|&family| service.families[family] != 0));
            check_ports.extend(Some(service.health_check_node_port).filter(|&port| port != 0));
        }
        let families = [0, 1].map(|family| families.contains(&family));
        let awaited = wait(deadline, || {
            let synced = kube_proxy::has_synced(address, families);
            Ok((!synced).then(|| format!("kube-proxy to report a sync on {address}")))
        })?;
        let closed = check_ports.difference(&kube_proxy::listening_ports()).count();
        if awaited.is_none() && closed != 0 {
            say(&format!(
                "kube-proxy has yet to take {}, and balancers see this node as down. It tries again \
                 at its next sync: change any Service, or restart it.",
                count_of(closed, "health-check port")
            ));
        }
        Ok(awaited)
    }
}

/// Has weir take new flows and its ports again.
pub fn cancel_drain(pin_dir: &Path) -> Result<()> {
    let words = RuntimeWords::map(&Maps::open(pin_dir, Access::ReadWrite)?)?;
    let undone = words.draining().try_update(SeqCst, SeqCst, |now| (now != RETIRED).then_some(0));
    ensure!(undone.is_ok(), "the agent has let go already: run `weir cleanup`, then restart it");
    words.ports_released().store(0, SeqCst);
    Ok(())
}

/// Counts the flows that would break without the programs.
fn open_flows(maps: &Maps) -> Result<usize> {
    let (timeouts, now): (Timeouts, _) = (maps.config.only()?.timeouts, dataplane::now());
    let is_live = |key: &FlowKey, flow: &Flow| {
        !matches!(flow.state, state::CLOSED | state::RESET)
            && timeouts.keeps_alive(key.protocol, flow, now)
            // Its address has most likely moved away.
            && !weir_abi::eviction::is_idle_in_tunnel(flow, now)
    };
    let mut open = 0;
    // In this order, a flow that the agent moves meanwhile is not missed.
    for table in [&maps.pending, &maps.flows] {
        for entry in table.entries() {
            let (key, flow) = entry?;
            let translated = flow.kind != flow_kind::MASQUERADE && flow.to.applied_to(&key) != key;
            if translated && flow.reply == 0 {
                let peer = || table.get(&flow.peer_key(&key)).ok().flatten();
                let live = is_live(&key, &flow) || peer().is_some_and(|peer| is_live(&key, &peer));
                open += usize::from(live);
            }
        }
    }
    Ok(open)
}
