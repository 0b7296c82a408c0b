//! Moves the UDP flows that conntrack still translates, once their backend has left.
//!
//! kube-proxy did that while it ran. A client that never pauses would otherwise send to a dead
//! address for ever.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use weir_abi::{FlowKey, MemberKey, protocol, side};

use super::flow_filter::FlowFilter;
use super::frontends::Frontends;
use super::import::passes_datagrams;
use crate::conntrack::kernel::{self as conntrack, Tracked};
use crate::dataplane::Maps;

/// How often imported flows are checked for having timed out of conntrack.
const PERIOD: Duration = Duration::from_secs(5);
/// A pass reads conntrack's whole table, so the thread rests this many times as long as it took.
const REST: u32 = 50;
/// The rest after a pass that found no flow of kube-proxy's, as on any node that has long switched.
const IDLE_REST: Duration = Duration::from_mins(1);

/// The thread ends when this is dropped.
pub struct StaleFlows(SyncSender<()>);

impl StaleFlows {
    /// The maps must match the cluster.
    pub fn start(maps: Maps) -> io::Result<Self> {
        let (wake, woken) = mpsc::sync_channel(1);
        thread::Builder::new().name("weir-conntrack".into()).spawn(move || work(&maps, &woken))?;
        Ok(Self(wake))
    }

    /// Call after a UDP backend has left. Does not wait.
    pub fn look(&self) {
        // A request that is already queued covers this one.
        let _ = self.0.try_send(());
    }
}

fn work(maps: &Maps, woken: &Receiver<()>) {
    // When to look for imported flows that conntrack has forgotten; `None` once there are none.
    let any = maps.flows.entries().flatten().any(|(key, flow)| passes_datagrams(&key, &flow));
    let mut pruning = any.then(Instant::now);
    loop {
        let started = Instant::now();
        let surveyed = survey(maps);
        let rest = started.elapsed() * REST;
        let found = surveyed.and_then(|(found, holding)| {
            let started = Instant::now();
            if pruning.is_some_and(|due| due <= started || !found) {
                let left = prune(maps, &holding)?;
                pruning = left.then(|| started + started.elapsed() * REST);
            }
            Ok(found)
        });
        let found = found.unwrap_or_else(|error| {
            tracing::warn!("cannot clear conntrack's stale UDP flows: {error}");
            true
        });
        thread::sleep(if found { rest } else { rest.max(IDLE_REST) });
        let period = if pruning.is_some() { PERIOD } else { Duration::MAX };
        if woken.recv_timeout(period) == Err(RecvTimeoutError::Disconnected) {
            return;
        }
    }
}

/// Ends the stale flows. Returns whether conntrack had a UDP flow to a frontend, and those it keeps.
fn survey(maps: &Maps) -> io::Result<(bool, FlowFilter)> {
    let (mut found, mut holding) = (false, FlowFilter::new());
    each_udp_flow(maps, |flow, stale| {
        let key = FlowKey { side: side::INGRESS, ..flow.original };
        found = true;
        if stale {
            return forget(maps, &key).and_then(|()| flow.deletion().execute());
        }
        holding.add(&key);
        Ok(())
    })?;
    Ok((found, holding))
}

/// Forgets the imported flows that conntrack no longer has, and says whether any is left. One that
/// the filter claims in error waits for the next.
fn prune(maps: &Maps, holding: &FlowFilter) -> io::Result<bool> {
    let mut left = false;
    for entry in maps.flows.entries() {
        let (key, flow) = entry?;
        if passes_datagrams(&key, &flow) {
            if holding.may_hold(&key) {
                left = true;
            } else {
                forget(maps, &key)?;
            }
        }
    }
    Ok(left)
}

/// Without its entries, an imported flow's next datagram is given a backend by the programs.
fn forget(maps: &Maps, key: &FlowKey) -> io::Result<()> {
    match maps.flows.get(key)?.filter(|flow| passes_datagrams(key, flow)) {
        Some(flow) => maps.flows.delete_all(&[*key, flow.peer_key(key)]),
        None => Ok(()),
    }
}

/// Shows `visit` each of conntrack's UDP flows to a frontend, and whether its backend has left.
pub(super) fn each_udp_flow(
    maps: &Maps,
    mut visit: impl FnMut(&Tracked, bool) -> io::Result<()>,
) -> io::Result<()> {
    let (frontends, mut outcome) = (Frontends::new(maps)?, Ok(()));
    conntrack::each_flow(Some(protocol::UDP), |flow| {
        if outcome.is_ok()
            && flow.has_new_destination()
            && let Some(frontend) = frontends.of(&flow.original)
        {
            let FlowKey { destination, destination_port, .. } = flow.translated;
            let backend = MemberKey::new(frontend.service_port, destination, destination_port);
            outcome = visit(flow, maps.members.get(&backend).is_ok_and(|member| member.is_none()));
        }
    })?;
    outcome
}
