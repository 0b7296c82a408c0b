//! Moves the UDP flows that conntrack still translates, once their backend has left.
//!
//! kube-proxy did that while it ran. A client that never pauses would otherwise send to a dead
//! address for ever.

use std::collections::HashSet;
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use weir_abi::{FlowKey, MemberKey, protocol, side};

use super::frontends::Frontends;
use super::import::passes_datagrams;
use crate::conntrack::kernel::{self as conntrack, Deletion};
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
    let entries = maps.flows.entries().map_while(Result::ok);
    let mut imported: Vec<_> =
        entries.filter(|(key, flow)| passes_datagrams(key, flow)).map(|(key, _)| key).collect();
    loop {
        let started = Instant::now();
        let found = pass(maps, &mut imported).unwrap_or_else(|error| {
            tracing::warn!("cannot clear conntrack's stale UDP flows: {error}");
            true
        });
        let least = if found { Duration::ZERO } else { IDLE_REST };
        thread::sleep(least.max(started.elapsed() * REST));
        let period = if imported.is_empty() { Duration::MAX } else { PERIOD };
        if woken.recv_timeout(period) == Err(RecvTimeoutError::Disconnected) {
            return;
        }
    }
}

/// Says whether conntrack had a UDP flow to a frontend.
fn pass(maps: &Maps, imported: &mut Vec<FlowKey>) -> io::Result<bool> {
    let survey = Survey::take(maps)?;
    // Without these entries the flow's next datagram is given a backend by the programs.
    for key in imported.extract_if(.., |key| !survey.holding.contains(key)) {
        if let Some(flow) = maps.flows.get(&key)?.filter(|flow| passes_datagrams(&key, flow)) {
            maps.flows.delete_all(&[key, flow.peer_key(&key)])?;
        }
    }
    let found = !(survey.holding.is_empty() && survey.stale.is_empty());
    survey.delete_stale().map(|()| found)
}

/// conntrack's UDP flows to frontends, by whether their backend still serves.
#[derive(Default)]
pub(super) struct Survey {
    holding: HashSet<FlowKey>,
    stale: Vec<Deletion>,
}

impl Survey {
    pub fn take(maps: &Maps) -> io::Result<Self> {
        let (frontends, mut survey) = (Frontends::new(maps)?, Self::default());
        conntrack::each_flow(Some(protocol::UDP), |flow| {
            if flow.has_new_destination()
                && let Some(frontend) = frontends.of(&flow.original)
            {
                let FlowKey { destination, destination_port, .. } = flow.translated;
                let backend = MemberKey::new(frontend.service_port, destination, destination_port);
                if maps.members.get(&backend).is_ok_and(|member| member.is_none()) {
                    survey.stale.push(flow.deletion());
                } else {
                    survey.holding.insert(FlowKey { side: side::INGRESS, ..flow.original });
                }
            }
        })?;
        Ok(survey)
    }

    pub fn delete_stale(self) -> io::Result<()> {
        self.stale.into_iter().try_for_each(Deletion::execute)
    }
}
