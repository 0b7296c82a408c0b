//! What must be the same after a soak as before it.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use bytemuck::Pod;
use weir::dataplane::{self, Access, Map, Maps};
use weir_abi::{protocol, state, tick};
use weir_lab::usage::Usage;
use weir_lab::{ApiServer, Node};

/// Three watches and the Events. Each may have raced a new connection against an idle one, and left both.
const MOST_API_CONNECTIONS: usize = 8;

/// What a node holds that does not depend on its traffic.
#[derive(Debug, Eq, PartialEq)]
pub struct Holdings {
    /// Without the connections to the API server, of which a varying number stand idle.
    pub descriptors: usize,
    hooked_devices: usize,
    devices: usize,
    addresses: usize,
}

impl Holdings {
    pub fn of(node: &Node) -> Result<Self> {
        let maps = open(node)?;
        // A descriptor that is open for a moment is no leak.
        let (descriptors, to_api) = (0..5).map(|_| descriptors(node)).min().unwrap_or_default();
        ensure!((1..=MOST_API_CONNECTIONS).contains(&to_api), "{to_api} API connections");
        Ok(Self {
            descriptors,
            hooked_devices: fs::read_dir(node.pins().join("hooks"))?.count(),
            devices: maps.devices.count()?,
            addresses: maps.addresses.count()?,
        })
    }

    pub fn check_against(&self, before: &Self) -> Result<()> {
        let fewer = Self { descriptors: self.descriptors.max(before.descriptors), ..*self };
        ensure!(fewer == *before, "it began with {before:?}, and ends with {self:?}");
        Ok(())
    }
}

/// How many are not connections to the API server, and how many are.
fn descriptors(node: &Node) -> (usize, usize) {
    let all = usage(node).descriptors();
    let connections = node.sh(&format!("ss -Htne dport = {}", ApiServer::PORT));
    let inodes = connections.split_whitespace().filter_map(|word| word.strip_prefix("ino:"));
    let to_api = inodes.filter(|inode| all.contains(&format!("socket:[{inode}]"))).count();
    (all.len() - to_api, to_api)
}

pub fn usage(node: &Node) -> Usage {
    Usage(node.pid().expect("the agent runs"))
}

fn open(node: &Node) -> Result<Maps> {
    Maps::open(&node.pins(), Access::ReadOnly)
}

/// Compares the Services' maps with those of an agent that has only just started.
pub fn check_service_maps(soaked: &Node, clean: &Node) -> Result<()> {
    fn same<K: Pod + Ord + std::fmt::Debug, V: Pod>(
        soaked: &Map<K, V>,
        clean: &Map<K, V>,
    ) -> Result<()> {
        let keys = |map: &Map<K, V>| -> Result<BTreeSet<K>> {
            map.entries().map(|entry| Ok(entry?.0)).collect()
        };
        let (soaked, clean) = (keys(soaked)?, keys(clean)?);
        let odd: Vec<_> = soaked.symmetric_difference(&clean).take(3).collect();
        let (soaked, clean) = (soaked.len(), clean.len());
        ensure!(odd.is_empty(), "{soaked} entries, where a clean start has {clean}: {odd:?}");
        Ok(())
    }
    let (soaked, clean) = (open(soaked)?, open(clean)?);
    same(&soaked.frontends, &clean.frontends)?;
    same(&soaked.backends, &clean.backends)?;
    same(&soaked.members, &clean.members)?;
    same(&soaked.ranges, &clean.ranges)?;
    same(&soaked.services, &clean.services)
}

/// With the load stopped, no connection may count as open, and no flow may be past its time.
pub fn check_flows(node: &Node) -> Result<()> {
    /// The garbage collector comes every ten seconds, and may need two passes.
    const LATENESS: u32 = 20 * tick::SECOND;
    let maps = open(node)?;
    let timeouts = maps.config.only()?.timeouts;
    for entry in maps.flows.entries() {
        let (key, flow) = entry?;
        let peer = maps.flows.get(&flow.peer_key(&key))?;
        let is_over = |flow: &weir_abi::Flow| {
            tick::since(flow.seen, dataplane::now())
                > timeouts.of(key.protocol, flow.state) + LATENESS
        };
        ensure!(
            !(is_over(&flow) && peer.is_none_or(|it| is_over(&it))),
            "never collected: {key:?}"
        );
        let is_open = key.protocol == protocol::TCP
            && matches!(flow.state, state::ESTABLISHED | state::HALF_CLOSED);
        ensure!(!is_open, "a closed connection counts as open: {key:?} {flow:?}");
    }
    Ok(())
}

/// The heap may grow while it warms up, in the first half of the samples, and little after that.
pub fn check_memory(samples: &[u64]) -> Result<(u64, u64)> {
    const SLACK_KIB: u64 = 1024;
    let (early, late) = samples.split_at(samples.len() / 2);
    let [early, late] = [early, late].map(|half| half.iter().copied().max().unwrap_or_default());
    ensure!(late <= early + early / 10 + SLACK_KIB, "the heap grew from {early} to {late} KiB");
    Ok((early, late))
}
