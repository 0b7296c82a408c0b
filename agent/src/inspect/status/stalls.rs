//! The backends that accept connections, and then stop acknowledging.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use weir_abi::health::Stall;
use weir_abi::{Flow, FlowKey, Forwarding, names, tick};

use crate::dataplane::{Maps, now};
use crate::inspect::finding::first_few;
use crate::inspect::{Finding, Level, Names};
use crate::units::plural;

/// The agent removes an entry once its connection goes on, so only a running one's can be believed.
pub(super) fn findings(
    pin_dir: &Path,
    maps: &Maps,
    is_named: impl Fn(&str, IpAddr) -> bool,
) -> Result<Vec<Finding>> {
    let mut counts = BTreeMap::<_, u64>::new();
    for entry in Maps::open_other::<FlowKey, Stall>(pin_dir, names::STALLS)?.entries() {
        let (key, stall) = entry.context("cannot read weir_stalls")?;
        // By then the agent has looked at it.
        if tick::since(stall.since, now()) >= Stall::PATIENCE + tick::SECOND
            && maps.flows.get(&key)?.is_some_and(|request| still_waits(&request))
        {
            *counts.entry(stall.backend).or_default() += 1;
        }
    }
    let mut names = Names::default();
    Ok(first_few(counts.into_iter().filter_map(|(backend, count)| {
        let at = SocketAddr::new(backend.address.into(), backend.port);
        let service = names.learn(maps, backend.service).filter(|it| !is_named(it, at.ip()))?;
        let message = format!(
            "{service}: {at} has stopped acknowledging {}.",
            plural(count, "open connection")
        );
        Some(Level::Warning.of("backends", message).remedy(
            "If small requests still work, large packets are lost on the way: compare the pods' MTU \
             with the network's. Otherwise its pod or node has died, or a new firewall rule drops \
             the traffic.",
        ))
    })))
}

/// A client that waits sends its segment again at least every two minutes. An entry node sees no
/// acknowledgements, so there an idle connection can look like a stalled one.
fn still_waits(request: &Flow) -> bool {
    request.forwarding() != Forwarding::IntoTunnel
        && tick::since(request.seen, now()) < 120 * tick::SECOND
}
